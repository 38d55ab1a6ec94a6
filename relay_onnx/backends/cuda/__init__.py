"""Kernels for NVIDIA's GPUs, through nvcc. runtime/native/library/cuda.c launches them."""
