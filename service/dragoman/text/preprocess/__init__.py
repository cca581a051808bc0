"""Preprocessing: from a request's text to the segments that a model translates.

`preprocessor.Preprocessor` is the entry point. Offsets refer to one of three texts:

    source text      Click <b>Save</b> in  app.py.    as the request has it
    normalized text  Click Save in app.py.            `NormalizedBlock.normalized_text`
    model input      Click Save in <x0>.              `PreprocessedSegment.text`

A block's masked text has the offsets of its normalized text, and a mask character in place of
each character of a protected span.
"""
