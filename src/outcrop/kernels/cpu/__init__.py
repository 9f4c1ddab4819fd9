"""The kernels on the CPU: the worker pool, and how products are shared out over it."""
