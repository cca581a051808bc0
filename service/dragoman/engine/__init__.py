"""Runs decode requests with continuous batching.

A job passes `admission`, waits in a `scheduler`'s `fair_queue`, and joins a `worker`'s `batch`
between two decoder steps. `engine.Engine` is the entry point.
"""
