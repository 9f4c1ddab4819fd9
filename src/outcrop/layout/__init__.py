"""What a model declares that it needs, and the pools that hold it."""
