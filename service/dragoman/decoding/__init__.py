"""Decoding: selects output tokens from a model's log-probabilities.

The engine drives `batch_search.BatchSearch`, which keeps a batch's hypotheses in a
`prefix_tree.PrefixTree`, applies the logits processors in `constraints/`, and runs the strategies
in `search/`. `search/base.py` explains how to add a search strategy.
"""
