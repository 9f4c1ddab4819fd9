"""One file for each architecture, under the name that GGUF gives it."""
