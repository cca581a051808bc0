"""The JIT layer: decorators and SIMD intrinsics for kernels that Numba compiles (docs/jit.md)."""
