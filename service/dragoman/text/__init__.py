"""The text layer: converts a request's text to model inputs, and model outputs back to text.

    text -> markup -> preprocess -> (the model) -> postprocess -> quality -> translation

`markup` parses plain text and HTML into blocks, and `preprocess` splits those into sentences and
masks protected spans with placeholders. `postprocess` restores the spans and the tags, and
`quality` flags faulty output. `language_id` finds sentences that need no translation, and `facts`
localizes and verifies numbers. `patterns` and `linguistics` hold regular expressions and word
lists, `edit_buffer` maps offsets across edits, and `tokenization` converts to and from token ids.
"""
