"""Benchmarks of speed and memory, against CTranslate2 and other baselines."""
