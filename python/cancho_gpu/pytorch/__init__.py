"""PyTorch's autograd and compiler, for array programs and for kernels as operators."""
