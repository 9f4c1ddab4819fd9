"""The routes of llama.cpp's server that no other API has."""
