"""Chooses the model for a request, and loads it."""
