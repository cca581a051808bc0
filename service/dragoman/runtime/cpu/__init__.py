"""Runs compiled graphs on the CPU, with Numba kernels and ONNX Runtime matrix multiplication."""
