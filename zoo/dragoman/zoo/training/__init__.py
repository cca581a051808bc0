"""Training: from a recipe and parallel text to an exportable run directory.

The entry point is `run.train_model`.
"""
