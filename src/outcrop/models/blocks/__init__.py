"""The parts that architectures share. Each is given plain numbers, and reads no metadata."""
