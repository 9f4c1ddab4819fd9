"""One set of operations, recorded once and replayed on the CPU or the GPU."""
