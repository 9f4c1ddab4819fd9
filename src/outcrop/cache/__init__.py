"""The prompt cache: which prefixes are known, and their KV pages and checkpoints in RAM and on disk."""
