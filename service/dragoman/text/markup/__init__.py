"""Parses plain text and HTML into blocks of running text and their markup tokens.

The entry points are `plain_text.parse_plain_text_blocks` and `html.parse_html_blocks`.
"""
