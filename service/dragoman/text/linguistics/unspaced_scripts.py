"""Scripts that are written without spaces between words."""

import regex

# Character class contents. U+30FC and U+FF70 are the kana length marks, whose script is Common.
UNSPACED_SCRIPTS = (
    r"\p{Han}\p{Hiragana}\p{Katakana}\u30fc\uff70\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
)
FULL_WIDTH_PUNCTUATION = (
    r"\u3001-\u3003\u3008-\u3011\u3014-\u301f\u30fb\uff01-\uff0f\uff1a-\uff20\uff5b-\uff65"
)
# A character that needs no space beside a Latin word. Korean has spaces, but attaches particles to
# such a word.
SELF_DELIMITING_CHARACTER = regex.compile(
    rf"[{UNSPACED_SCRIPTS}\p{{Hangul}}{FULL_WIDTH_PUNCTUATION}]"
)
# These use full-width punctuation, and no space between sentences.
FULL_WIDTH_LANGUAGES = frozenset({"zh", "ja", "yue", "cmn", "zho", "jpn"})

# A run of self-delimiting characters, with any dash, ellipsis or single quote before it. Skips a
# directory or file name in a path, such as the "用户" of "/home/用户/a.txt".
_MASKABLE_RUN = regex.compile(
    rf"""(?<=[/\\]) [{UNSPACED_SCRIPTS}\p{{Hangul}}]{{1,20}}+ (?= [/\\] | \.[a-z] ) (*SKIP) (*FAIL)
    | […—\u2018\u2019]{{0,2}}+ {SELF_DELIMITING_CHARACTER.pattern}++""",
    regex.VERBOSE,
)


def mask_unspaced_text(text: str) -> str:
    """Replace each self-delimiting character with U+3000, a space, so that a URL ends there.

    A directory or file name inside a path is left as it is. Offsets do not change.
    """
    if text.isascii():
        return text
    return _MASKABLE_RUN.sub(lambda run: "\N{IDEOGRAPHIC SPACE}" * len(run[0]), text)
