"""Distinguishes the period of an abbreviation or an ordinal number from a sentence end."""

from enum import Enum, auto
from functools import lru_cache

import regex

from dragoman.text.linguistics.word_lists import (
    GENERAL_ABBREVIATIONS,
    GERMAN_ORDINAL_NOUNS,
    HOMOGRAPH_ABBREVIATIONS,
    PREFIX_ABBREVIATIONS,
    SENTENCE_STARTERS,
)

CONTEXT_LENGTH = 48  # Characters examined before a period.
MAX_UNLISTED_LENGTH = 8  # Characters of an abbreviation that is in no word list.
MAX_ORDINAL_DIGITS = 3  # A longer number is a year.
# These never end a sentence, even before a sentence starter: "e.g. The Hague".
NON_FINAL_ABBREVIATIONS = ("e.g", "i.e", "cf", "viz", "vs")
# After a number, these are units and not titles: "20 ms."
UNIT_HOMOGRAPHS = ("ms", "m", "mm")
# As the first word of a sentence, these label what follows: "Max. Temperature".
LABEL_HOMOGRAPHS = ("max", "min", "temp")
# Sentence starters that, in lowercase after a homograph, more likely continue the sentence.
CONTINUATION_WORDS = ("a", "is", "are", "in", "on", "at", "for", "and")
# Words that start a sentence in informal text, even in lowercase.
INFORMAL_STARTERS = ("i", "we", "you", "he", "she", "it", "they", "then", "please", "thanks")

# The word before the final period of the range, and the word before that. For "in the U.S.",
# `previous` is "the" and `word` is "U.S". Matches in reverse.
LAST_WORDS = regex.compile(r"(?r)(?:(?P<previous>\w++),? )?(?P<word>(?:\pL{1,2}\.)*+\w++)\.\Z")
# The next word, after any opening bracket or quote, and its period if it has one: " (B."
NEXT_WORD = regex.compile(r"""\s*+[(\["“„]?(?P<word>\w*+)(?P<period>\.?)""")
FIRST_LETTER = regex.compile(r"\W{0,4}+(\pL)")
# Groups of one or two letters, without the final period: "U.S", "Ph.D".
INITIALISM = regex.compile(r"(?:\pL{1,2}\.)++\pL{1,2}")
# Two to six consonants, such as "bldgs", except units that take no period ("kg") and "Hmm".
VOWELLESS_WORD = regex.compile(
    r"(?!(?:[kcm]m|[km]g|ml|[km]ph|pm|[Hh]m+)$)(?i:[b-df-hj-np-tv-xz])[b-df-hj-np-tv-xz]{1,5}"
)

MERIDIEM = regex.compile(r"(?i)[ap]\.m")
# A capitalized word that may follow a time in the same sentence: "5 p.m. Monday", "9 a.m. EST".
TIME_QUALIFIER = regex.compile(
    r"""(?:Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)days? | Mon | Tue | Wed | Thu | Fri | Sat | Sun
    | Jan(?:uary)? | Feb(?:ruary)? | March | April | May | June | July | Aug(?:ust)?
    | Sept(?:ember)? | Oct(?:ober)? | Nov(?:ember)? | Dec(?:ember)? | Christmas
    | [A-Z]{1,3}T | UTC | Eastern | Central | Mountain | Pacific | Atlantic | Greenwich""",
    regex.VERBOSE,
)
# The " New York time" of "9 a.m. New York time".
CITY_TIME = regex.compile(r"\s(?:\p{Lu}\pL{1,20}+ ){1,2}[Tt]ime\b")
# A leading adverbial, which is not a complete sentence: "At 5 p.m.", "Shortly after 11:30 p.m."
TIME_ADVERBIAL = regex.compile(
    r"""\W{0,2} (?: (?i: about | after | and | around | at | before | between | but | by | from | on
        | shortly | just | since | then | to | until | today | tomorrow | yesterday | [a-z]+day )
        ,?\ | [\d:.]++ \ ? (?: [ap]\.m\.\ )? )++ (?i: [ap]\.m\. )""",
    regex.VERBOSE,
)
# A word that precedes an ordinal: an article, a contraction with one, a preposition, or an
# inflected adjective or pronoun. Examples are "der 2.", "im 19." and "seinen 3.".
GERMAN_ORDINAL_CONTEXT = regex.compile(
    r"""(?i: de[mnrs] | die | das | [ai]m | [ai]ns | beim | vom | zu[mr] | ab | als | bis | seit
        | und | (?: [dkms]?ein | ihr | unser | dies | jed ) (?: e[mnrs]? )? )
    | (?! waren | wurden? | werden ) \p{Ll}{3,} e[mnrs]?""",
    regex.VERBOSE,
)
# Adjectives and street names, which German abbreviates freely: "wöchentl.", "Hauptstr."
GERMAN_ABBREVIATED_WORD = regex.compile(r"\p{Ll}+[bdfgmnrstz](?<!ker|kar)l|\pL+str")


class AbbreviationType(Enum):
    """What the period of an abbreviation implies about the end of the sentence."""

    PREFIX = auto()  # Modifies the next word: "Ms.", "incl."
    GENERAL = auto()  # May end a sentence: "etc.", "U.S."
    HOMOGRAPH = auto()  # May be an ordinary word: "no.", "max."


@lru_cache(maxsize=1 << 12)
def classify_abbreviation(word: str, language: str) -> AbbreviationType | None:
    """Classify `word`, given without its final period. Return None for an ordinary word."""
    lowercase_word = word.lower()
    is_acronym = len(word) > 1 and word.isalpha() and word.isupper()
    if lowercase_word in PREFIX_ABBREVIATIONS.get(language, ()):
        return AbbreviationType.HOMOGRAPH if is_acronym else AbbreviationType.PREFIX
    if lowercase_word in HOMOGRAPH_ABBREVIATIONS.get(language, ()):
        return AbbreviationType.HOMOGRAPH
    if lowercase_word in GENERAL_ABBREVIATIONS.get(language, ()) or INITIALISM.fullmatch(word):
        return AbbreviationType.GENERAL
    if VOWELLESS_WORD.fullmatch(word):
        return AbbreviationType.GENERAL
    if language == "de" and GERMAN_ABBREVIATED_WORD.fullmatch(word):
        return AbbreviationType.GENERAL
    return None


def ends_with_abbreviation(text: str, end: int, language: str) -> bool:
    """Return whether `text[:end]` ends with an unambiguous abbreviation and its period."""
    last_words = LAST_WORDS.match(text, max(0, end - CONTEXT_LENGTH), end)
    if not last_words:
        return False
    if last_words["word"].isalpha() and len(last_words["word"]) == 1:
        return text.endswith(". ", 0, last_words.start("word"))  # "z. B."
    abbreviation_type = classify_abbreviation(last_words["word"], language)
    return abbreviation_type in (AbbreviationType.PREFIX, AbbreviationType.GENERAL)


def is_sentence_internal_period(text: str, sentence_start: int, end: int, language: str) -> bool:
    """Return whether the sentence at `sentence_start` continues past the period before `end`."""
    if _is_plain_sentence_end(text, end, language):
        return False
    last_words = LAST_WORDS.match(text, max(sentence_start, end - CONTEXT_LENGTH), end)
    following = NEXT_WORD.match(text, end)
    if not last_words or not following:
        return False
    word = last_words["word"]
    next_word = following["word"]
    if MERIDIEM.fullmatch(word):
        return _continues_after_time(text, sentence_start, end, next_word)

    is_initial = len(next_word) == 1 and bool(following["period"])
    if is_initial and word.isalpha() and len(word) == 1:  # "d. h."
        return True
    is_starter = next_word.lower() in SENTENCE_STARTERS.get(language, ()) and not is_initial
    if is_starter and next_word.istitle():
        return word.lower() in NON_FINAL_ABBREVIATIONS
    if language == "de" and word.isdecimal() and len(word) <= MAX_ORDINAL_DIGITS:
        return _is_german_ordinal(last_words["previous"], next_word)

    is_capitalized = next_word[:1].isupper()
    match classify_abbreviation(word, language):
        case AbbreviationType.PREFIX:
            is_unit = (last_words["previous"] or "").isdecimal() and word in UNIT_HOMOGRAPHS
            return not (is_unit and is_capitalized)
        case AbbreviationType.GENERAL:
            # German capitalizes nouns, so only a sentence starter marks a new sentence.
            is_first_word = last_words.start("word") <= sentence_start + 1
            return not is_capitalized or is_first_word or language == "de"
        case AbbreviationType.HOMOGRAPH if not is_capitalized:
            return not is_starter or next_word in CONTINUATION_WORDS
        case AbbreviationType.HOMOGRAPH:
            return last_words.start("word") == sentence_start and word.lower() in LABEL_HOMOGRAPHS
    return _is_unlisted_abbreviation(text, sentence_start, word, next_word)


def _is_plain_sentence_end(text: str, end: int, language: str) -> bool:
    """Fast path for an ordinary word before `end` and a capital letter after the next space."""
    word = text[max(0, end - CONTEXT_LENGTH) : end - 1].rpartition(" ")[2]
    if len(word) < 2 or not word.isalpha() or not text[end + 1 : end + 2].isupper():
        return False
    return classify_abbreviation(word, language) is None


def _continues_after_time(text: str, start: int, end: int, next_word: str) -> bool:
    """Return whether the sentence continues after the "a.m." or "p.m." before `end`."""
    if not next_word[:1].isupper() or TIME_QUALIFIER.fullmatch(next_word):
        return True
    if CITY_TIME.match(text, end):
        return True
    return end - start <= CONTEXT_LENGTH and bool(TIME_ADVERBIAL.fullmatch(text, start, end))


def _is_german_ordinal(previous_word: str | None, next_word: str) -> bool:
    if next_word[:1].islower() or next_word in GERMAN_ORDINAL_NOUNS:
        return True
    return bool(previous_word and GERMAN_ORDINAL_CONTEXT.fullmatch(previous_word))


def _is_unlisted_abbreviation(text: str, start: int, word: str, next_word: str) -> bool:
    """Return whether `word` is an abbreviation because `next_word` is in lowercase.

    A writer who capitalized the sentence at `start` would also have capitalized the next one.
    """
    if len(word) > MAX_UNLISTED_LENGTH or not next_word.islower():
        return False
    if next_word in INFORMAL_STARTERS:
        return False
    first_letter = FIRST_LETTER.match(text, start)
    return bool(first_letter and first_letter[1].isupper())
