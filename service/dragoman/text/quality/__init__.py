"""Reference-free quality checks of a model's output, which set the flags of a translation."""
