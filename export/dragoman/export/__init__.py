"""Converts a PyTorch checkpoint into a bundle. Requires the `export` extra."""
