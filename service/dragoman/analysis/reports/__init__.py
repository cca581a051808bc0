"""Converts each analysis result to a list of blocks, and renders those as text or as HTML."""
