"""Model bundles: the on-disk format that every architecture shares, and its loader."""
