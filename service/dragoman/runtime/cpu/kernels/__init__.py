"""The CPU operators and their Numba kernels.

An operator takes a dispatcher and its operands, allocates its outputs and calls kernels through the
dispatcher, and returns a tuple. Kernels process one row at a time, which gives batch invariance: no
row's result depends on another row. An index cast to `np.uint64` skips Numba's handling of negative
indices, which would prevent vectorization.
"""
