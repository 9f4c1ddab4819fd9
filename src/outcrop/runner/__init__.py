"""Loads a model onto its devices, and runs work there. It knows nothing of requests."""
