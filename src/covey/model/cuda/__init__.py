"""Attention kernels for CUDA. All but the kernel calls themselves also run, and are tested, on a CPU."""
