"""The kernels that the layers call, in torch as the reference and in Triton. Runs in the workers."""
