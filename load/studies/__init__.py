"""Studies of translation quality and of the statistical tests. They produce results for docs/."""
