"""Sentence splitting at the periods of abbreviations and ordinal numbers."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.stub_translator import get_model_inputs, get_segments, translate_with_stub

ENGLISH_SENTENCES = [
    "Yesterday I met Ms. Lee at the station.",
    "Ask Mx. Smith or Supt. Jones.",
    "The price incl. VAT is high.",
    "The dog weighs approx. 20 kg.",
    "The box holds max. 5 kg.",
    "Max. Temperature is shown here.",
    "Add 2 tbsp. of oil and 8 oz. of flour.",
    "He is 5 ft. 6 in. tall.",
    "Read pp. 12-14 and vol. 2 first.",
    "The bldgs. 4 and 5 are closed.",
    "The recomm. dose is low.",
    "Visit a city, e.g. The Hague.",
    "We meet at 5 p.m. Monday in the hall.",
    "The show starts at 9 a.m. EST and ends soon.",
    "The show starts at 9 a.m. New York time.",
    "The shop opens at 9 A.M. on weekdays.",
    "At 5 p.m. I went home.",
    "Shortly after 11:30 p.m. Tom called.",
]
ENGLISH_SENTENCES_WITH_AMBIGUOUS_ENDS = [
    "We left at 5 p.m.",
    "We sell apples, pears, etc.",
    "He lives on Main St.",
    "She moved to the U.S.",
    "It took 20 ms.",
    "I met Max.",
    "He has MS.",
    "It happened in 2012.",
]
GERMAN_SENTENCES = [
    "Der 2. Weltkrieg war vorbei.",
    "Im 19. Jahrhundert wuchs die Stadt.",
    "Sie feiert heute 100. Geburtstag.",
    "Er gewann seinen 3. Titel.",
    "Wir kommen vom 3. bis 5. Mai.",
    "Der 1. FC Köln gewann.",
    "Das kostet 20 Euro inkl. Steuer zzgl. Versand.",
    "Die sog. Experten nannten 3 Mio. Euro.",
    "Die wöchentl. Arbeitszeit ist kurz.",
    "Wir kaufen z. B. Birnen bzw. Kirschen.",
    "Er wohnt in der Hauptstr. 5 in Bonn.",
]


def get_source_sentences(text, languages="en-de"):
    segments = get_segments(text, languages=languages)
    return [text[slice(*segment.source_span)] for segment in segments]


@pytest.mark.parametrize("sentence", ENGLISH_SENTENCES)
def test_english_abbreviation_does_not_end_sentence(sentence):
    assert get_source_sentences(sentence) == [sentence]


@pytest.mark.parametrize("sentence", [*GERMAN_SENTENCES, "3. Oktober ist ein Feiertag."])
def test_german_abbreviation_or_ordinal_does_not_end_sentence(sentence):
    assert get_source_sentences(sentence, "de-en") == [sentence]


@pytest.mark.parametrize(
    ("languages", "sentences"),
    [
        *[("en-de", [first, "Then it rained."]) for first in ENGLISH_SENTENCES_WITH_AMBIGUOUS_ENDS],
        ("en-de", ["We left at 5 p.m.", "Tom stayed."]),
        ("en-de", ["I met Max.", "Tom stayed."]),
        ("en-de", ["It weighs 20 kg.", "5 people carried it."]),
        ("en-de", ["it is good.", "nobody knows why."]),
        ("en-de", ["It is good.", "then it was bad."]),
        ("de-en", ["Er wurde 3.", "Dann ging er."]),
        ("de-en", ["Sie kommt am 3.", "Wir warten."]),
        ("de-en", ["Er ist 45.", "Peter ist 30."]),
        ("de-en", ["Das war im Jahr 1990.", "Peter kam."]),
        ("de-en", ["Es gab Birnen usw.", "Dann ging er."]),
        ("de-en", ["Das ist der Titel.", "Peter mag ihn."]),
        ("fr-en", ["M. Dupont est ici.", "Il pleut."]),
    ],
)
def test_splitter_ends_sentence_at_ambiguous_period(languages, sentences):
    assert get_source_sentences(" ".join(sentences), languages) == sentences


@given(st.lists(st.sampled_from(ENGLISH_SENTENCES), min_size=2, max_size=6))
def test_english_paragraph_splits_into_its_sentences(sentences):
    assert get_source_sentences(" ".join(sentences)) == sentences


@given(st.lists(st.sampled_from(GERMAN_SENTENCES), min_size=2, max_size=6))
def test_german_paragraph_splits_into_its_sentences(sentences):
    assert get_source_sentences(" ".join(sentences), "de-en") == sentences


def test_long_sentence_is_not_split_after_abbreviation():
    text = ", and ".join(["we saw Ms. Lee and Prof. Brown in the old park"] * 30) + "."
    clauses = get_source_sentences(text)

    assert len(clauses) > 1
    assert all(clause.rstrip(".").endswith("park") for clause in clauses)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("It takes approx. two hours.", "It takes approximately two hours."),
        ("Avg. price incl. tax", "Average price including tax"),
        ("Order min. 5 boxes.", "Order minimum 5 boxes."),
        ("Wait 5 min. before you go.", "Wait 5 min. before you go."),
        ("Ask the sales dept.", "Ask the sales dept."),
    ],
)
def test_abbreviation_is_expanded_for_model(text, expected):
    assert get_model_inputs(text) == [expected]


def test_tag_stays_around_expanded_abbreviation():
    assert translate_with_stub("It is <b>approx.</b> ten.") == "It is <b>approximately</b> ten."
