"""The baseline implementations that the benchmarks compare Dragoman with."""
