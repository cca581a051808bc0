"""Comparison, evaluation and diagnosis of models through a client, and reports of the results.

The result dataclasses define the output of `--json`, whose keys are public. A field's key is its
`serialization_alias` if it has one, and otherwise its name: to rename a field, give it its old name
as an alias.
"""
