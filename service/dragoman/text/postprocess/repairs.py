"""Rule-based repairs of a model's raw output: repetitions, unknown tokens and whitespace."""

import re
from collections.abc import Iterator

from dragoman.bundle.tokenizer import Tokenizer
from dragoman.text.edit_buffer import TextEdit
from dragoman.text.quality.repetition import count_max_source_repeats, find_repetitions

# The contents of a character class: control characters, line and paragraph separators, and the
# private-use characters, which are reserved for sentinels.
DISALLOWED_CHARACTERS = r"\0-\x1f\x7f-\x9f\u2028\u2029\ue000-\uf8ff"
_SPACE_OR_DISALLOWED = f"[ {DISALLOWED_CHARACTERS}]"
# Any run of spaces and disallowed characters, except a single space between two words.
IRREGULAR_WHITESPACE = re.compile(
    rf"^{_SPACE_OR_DISALLOWED}+"  # At the start: " Hund".
    rf"|{_SPACE_OR_DISALLOWED}(?:{_SPACE_OR_DISALLOWED}+|\Z)"  # Several, or at the end: "Hund ".
    rf"|[{DISALLOWED_CHARACTERS}]"  # One disallowed character: "der\nHund".
)
# T5's vocabulary has neither capital letter, so it outputs the unknown token for both. Each pattern
# matches the rest of a word that starts with its letter. They are tried in order.
UMLAUT_CONTINUATIONS = {
    # Öl (but not Älter), Österreich (but not Ästhetik), Öffnung, Öfen, Ökonomie, Örtlich, Özil.
    "Ö": re.compile("l(?![tl])|st(?!h)|ff|fen|fter|k[ou]|rtl|d[ein]|se|z|tz|res"),
    # Any other word: Ärzte, Änderung.
    "Ä": re.compile("[a-zß]"),
}


def remove_repetitions(
    output_tokens: list[int], source_tokens: list[int], tokenizer: Tokenizer
) -> Iterator[TextEdit]:
    """Yield deletions that cut each repeated n-gram to the source's maximum repeat count.

    The offsets are in the decoded text of `output_tokens`.
    """
    repetitions = find_repetitions(output_tokens, source_tokens, tokenizer)
    if not repetitions:
        return
    token_spans = tokenizer.compute_decoded_spans(output_tokens)
    max_repeat_count = count_max_source_repeats(source_tokens, tokenizer)
    for start, ngram_length, repeat_count in repetitions:
        end = start + ngram_length * repeat_count
        ngram = output_tokens[start : start + ngram_length]
        remaining_tokens = output_tokens[end:]
        if remaining_tokens == ngram[: len(remaining_tokens)]:
            end = len(output_tokens)  # The output was truncated in the middle of a repetition.
        retained_end = start + ngram_length * max_repeat_count
        yield TextEdit(token_spans[retained_end - 1][1], token_spans[end - 1][1], "")


def restore_umlauts(
    output_tokens: list[int], output_text: str, tokenizer: Tokenizer
) -> Iterator[TextEdit]:
    """Yield edits that replace an unknown token at the start of a German word with Ä or Ö.

    `output_text` must be the unedited decoded text of `output_tokens`.
    """
    if tokenizer.unk_id not in output_tokens:
        return
    token_spans = tokenizer.compute_decoded_spans(output_tokens)
    for token, (start, end) in zip(output_tokens, token_spans, strict=True):
        if token != tokenizer.unk_id or output_text[:start][-1:].isalpha():
            continue
        for letter, continuation in UMLAUT_CONTINUATIONS.items():
            if continuation.match(output_text, end):
                yield TextEdit(start, end, letter)
                break


def normalize_whitespace(text: str) -> Iterator[TextEdit]:
    """Yield edits that collapse IRREGULAR_WHITESPACE to one space, and strip it at both ends.

    A line break in a model's output would otherwise change the document's layout.
    """
    for match in IRREGULAR_WHITESPACE.finditer(text):
        start, end = match.span()
        is_at_edge = start == 0 or end == len(text)
        yield TextEdit(start, end, "" if is_at_edge else " ")
