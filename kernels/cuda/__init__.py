"""NVIDIA GPUs: Triton kernels on torch tensors."""
