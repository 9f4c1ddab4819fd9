"""Models on Hugging Face's hub. Its library is slow to import, so local models never load these modules."""
