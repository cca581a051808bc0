"""Code that the load tests, benchmarks and studies share."""
