"""Vision towers, which turn an image into embeddings. Each file is one family's, over the parts in `tower`."""
