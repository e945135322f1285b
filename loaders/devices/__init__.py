"""A machine's devices, read through NVML or described by the user. It creates no CUDA context."""
