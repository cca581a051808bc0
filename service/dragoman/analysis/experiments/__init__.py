"""Reads the counters of a live A/B experiment from Prometheus, and tests for significance."""
