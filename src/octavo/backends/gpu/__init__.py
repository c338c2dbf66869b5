"""The gpu back end: Triton kernels on torch tensors, from one source for NVIDIA's and AMD's cards."""
