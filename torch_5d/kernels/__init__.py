"""Fused kernels: each is one operator, with a form for the CPU and one for CUDA."""
