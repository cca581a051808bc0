"""Attributes a poor translation to the source representation, the decoder or the search.

`diagnose` runs five checks (`coverage`, `search_errors`, `prefix_recovery`, `slices` with
`split_source`, and `termination`), and `root_cause` combines their results.
"""
