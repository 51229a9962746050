"""Triton kernels for CUDA, and the checks that each must pass first. They also run in Triton's interpreter."""
