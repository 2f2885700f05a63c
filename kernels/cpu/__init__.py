"""The CPU back end: Numba kernels on a thread pool of our own."""
