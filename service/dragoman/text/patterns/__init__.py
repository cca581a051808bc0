"""Regular expressions for the spans that must not be translated.

They are written for the `regex` module in verbose mode, where an unescaped space is ignored. Most
are strings, which `protected_spans.PROTECTED_SPAN_PATTERN` combines. `++` and `*+` are possessive
quantifiers, and `(*SKIP) (*FAIL)` resumes the search after the text matched so far.
"""
