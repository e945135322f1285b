"""The Triton kernels and their launchers, for Ampere and later GPUs."""
