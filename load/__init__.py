"""Load tests, with benchmarks/ and studies/.

Run a module from the repository root, for example `python -m load.overload`.
"""
