"""Runs compiled graphs on CUDA, with the state cache in GPU memory. Tests also run it on a CPU."""
