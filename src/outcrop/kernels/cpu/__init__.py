"""The kernels on the CPU: the worker pool, and how matmuls are shared out over it."""
