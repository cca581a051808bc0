"""Expands English abbreviations, at whose periods models tend to stop or mistranslate."""

from collections.abc import Iterator

import regex

from dragoman.text.edit_buffer import TextEdit

# Only abbreviations with one meaning. Models translate titles, "e.g." and "etc." well as they are.
EXPANSIONS = {
    "abbr": "abbreviation",
    "abt": "about",
    "acct": "account",
    "addr": "address",
    "amt": "amount",
    "appr": "approximately",
    "approx": "approximately",
    "appt": "appointment",
    "assn": "association",
    "asst": "assistant",
    "avg": "average",
    "bldg": "building",
    "dept": "department",
    "diam": "diameter",
    "doz": "dozen",
    "esp": "especially",
    "excl": "without",
    "govt": "government",
    "incl": "including",
    "intl": "international",
    "max": "maximum",
    "mgmt": "management",
    "min": "minimum",
    "misc": "miscellaneous",
    "natl": "national",
    "pkg": "package",
    "qty": "quantity",
}
# The period of one of those in mid-sentence, as in "approx. two hours". The pattern starts at the
# period, which is fast to find, and captures the word in a lookbehind. It excludes "min." after a
# number, which is a unit, and "Max." or "Min." after the start of the sentence, which is a name.
ABBREVIATION_PERIOD = regex.compile(
    rf"""\. (?=\ \S) (?<= (?<![\w.-]) (?! (?<=[\d\ufffc]\ ) min | (?<=.) M(?:ax|in)\. )
        (?P<word> (?i: {"|".join(EXPANSIONS)} ) ) \. )""",
    regex.VERBOSE,
)


def expand_abbreviations(sentence: str) -> Iterator[TextEdit]:
    """Yield an edit for each abbreviation that is followed by more of `sentence`."""
    if ". " not in sentence:
        return
    for match in ABBREVIATION_PERIOD.finditer(sentence):
        word = match["word"]
        expansion = EXPANSIONS.get(word.lower())
        if expansion and not word.isupper():
            replacement = expansion.capitalize() if word[0].isupper() else expansion
            yield TextEdit(match.start("word"), match.end(), replacement)
