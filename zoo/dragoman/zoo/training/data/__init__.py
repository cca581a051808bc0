"""Corpora, tokenizers, batches and the lexicon."""
