"""Recipes: the configuration of a training run."""
