"""The built-in bundles, a directory each. Their weights are for non-commercial use only."""
