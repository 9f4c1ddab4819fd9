"""Where each expert lives, and who computes it."""
