"""Model files: GGUF, quant types, downloads and conversion."""
