"""Triton kernels for NVIDIA GPUs. Importing any module in here needs Triton."""
