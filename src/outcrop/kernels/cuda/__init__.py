"""The kernels on an NVIDIA card: the compiler, the driver, and the choice of kernel for each shape."""
