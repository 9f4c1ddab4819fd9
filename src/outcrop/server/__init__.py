"""The HTTP server: thin adapters onto `api`, behind one guard."""
