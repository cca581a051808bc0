"""Language-specific data and rules: abbreviations, word lists and scripts without spaces."""
