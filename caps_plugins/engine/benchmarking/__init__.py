"""`caps benchmark`: the checks and timings of the kernels and of training."""
