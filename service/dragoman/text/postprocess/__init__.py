"""Postprocessing: repairs a model's output, and restores the source's protected spans and markup.

`postprocessor` is the entry point, and runs the other modules in order.
"""
