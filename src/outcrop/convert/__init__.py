"""Converts a model that transformers saved to GGUF. What is particular to an architecture is in its own file."""
