"""The preprocessor's model inputs: masking, sentence splitting, glossaries and limits."""

import unicodedata

import pytest

from dragoman.errors import InvalidArgument
from support.stub_translator import (
    get_model_inputs,
    get_segments,
    load_transformer,
    preprocess_text,
    translate_with_stub,
)

PROTECTED_SPANS = [
    *["https://example.org/a_(b)?c=1&d=2#e", "www.example.org/x", "example.org", "@jo_1", "#day"],
    *["jo.o'neil+a@example.co.uk", "/usr/local/bin", "~/notes.txt", "../src/main.py", "a/main/b"],
    *["config.yaml", ".gitignore", r"C:\Program Files\App\run.exe", r"\\server\share"],
    *["v2.0", "1.2.3-rc1", "192.168.0.1", "1.2.x", "max_length", "print()", "--dry-run", "-v"],
    *["`make test`", "``a b``", "<code>x = 1</code>", "&amp;"],
    *["%,d", "%name%", ":count", ":smile:"],
    *["%s", "%1$s", "%(name)s", "%.2f", "%@", "%1", "%PATH%", "%{name}", "${HOME}", "$HOME"],
    *["{}", "{0}", "{name:>8}", "{{ user }}", "{n, plural, one {# file} other {# files}}"],
    *["<x0>", "</s>", "<unk>", "<extra_id_0>", "<|endoftext|>", "[UNK]", "\u2581"],
    *["👍🏽", "🇩🇪", "1️⃣", "❤️", ":-)", "Łódź", "東京", "Москва", "مصر"],
    *["+44 20 7946 0958", "(555) 123-4567", "48213-B", "2027-01-04", "3f9a0c1e", "x" * 90],
]


@pytest.mark.parametrize("span", PROTECTED_SPANS)
def test_protected_span_is_masked_and_restored(span):
    assert get_model_inputs(f"We like {span} a lot.") == ["We like <x0> a lot."]
    assert get_model_inputs(f"We like {span}. They do not.") == ["We like <x0>.", "They do not."]
    assert translate_with_stub(f"We like {span} a lot.", "Wir mögen <x0>.") == f"Wir mögen {span}."


@pytest.mark.parametrize(
    "prose",
    [
        "It rose by 3.5% to $4.2 million, or 50% of it.",
        "About 2.5 tonnes and/or 3 km/h, e.g. in the U.S. only.",
        "The X-ray [sic] of a well-known 20-year-old cost £9.",
        "NASA and the WHO met in the 1990s.",
        "Ask him/her/them.",
        "He said “yes” & left.",
    ],
)
def test_prose_reaches_model_unchanged(prose):
    assert get_model_inputs(prose) == [prose]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Dr. Lee runs. It rains!  Why? I see", ["Dr. Lee runs.", "It rains!", "Why?", "I see"]),
        ('"It rains. We go." He left.', ["It rains.", "We go.", "He left."]),
        ('"Why?" he asked.', ['"Why?" he asked.']),
        ("Wait... what is it?", ["Wait... what is it?"]),
        ("Use Python 3.10 now.", ["Use Python <x0> now."]),
        (
            "> > # Title\n  * [x] Done\n(a) One\n2.1. Two\n=== End ===",
            ["Title", "Done", "One", "Two", "End"],
        ),
        ("1.5 million came.", ["1.5 million came."]),
        ("Name\tAge\n| One | Two |", ["Name", "Age", "One", "Two"]),
        ("Run:\n```sh\nmake the test\n```\nDone.", ["Run:", "Done."]),
        ("```\nNever closed.", ["Never closed."]),
        ("1. ```sh\n   make it\n   ```\nYes\n````\n```\nNo\n```\n````", ["Yes"]),
        ("Intro\n~~~~~\nText\n\nUse\n~~~~~", ["Intro", "Text", "Use"]),
        ("---\ntitle: Dogs\n---\nText\n---\nMore", ["Text", "More"]),
        (
            "It is old.[1][2] It is big.<sup>3</sup> Yes!😊 Go.",
            ["It is old.", "It is big.", "Yes!", "Go."],
        ),
        ("Good morning.Have fun.", ["Good morning.", "Have fun."]),
        (r"Line one\nLine two", ["Line one", "Line two"]),
        ('Click <a href = "x" download>here</a> now <!-- a b -->', ["Click here now <x0>"]),
        ("It is __very good__, **so *very* good**.", ["It is very good, so very good."]),
        ("Set a = 5 on page 1%s", ["Set a <x0> 5 on page 1 <x1>"]),
        (
            "It doesn't. Tom told me. Anna said no. 5 won.",
            ["It doesn't.", "Tom told me.", "Anna said no. 5 won."],
        ),
        ("Storm hits town The roof is gone.", ["Storm hits town", "The roof is gone."]),
        ("We read On the Road and The Times.", ["We read On the Road and The Times."]),
        ("YES", ["Yes"]),
        ("One<br>Two", ["One", "Two"]),
        ("🎉 Hello 🎉", ["Hello"]),
        ("See **this** and [that](http://a.b/c).", ["See this and that."]),
        ("You have %d file%s.", ["You have <x0> file <x1>."]),
        ("The Man Takes A Train To London", ["The man takes a train to London"]),
        ("It is in the White House", ["It is in the White House"]),
        ("\x1b[1mGo home\x1b[0m", ["<x0> Go home <x1>"]),
        ("A MAN RIDES A BIKE.", ["A man rides a bike."]),
        ("Do NOT open it, it is VERY IMPORTANT.", ["Do not open it, it is very important."]),
        ("The\u00a0\ufb01rst  girl\u2019s um\u00adbrella", ["The first girl's umbrella"]),
        (unicodedata.normalize("NFD", "A café in Zürich"), ["A café in Zürich"]),
    ],
)
def test_preprocessor_splits_and_normalizes_sentences(text, expected):
    assert get_model_inputs(text) == expected


@pytest.mark.parametrize(
    "text", ["", " \n\t", "...", "42", "3.14 + 1", "🎉", "{a} %s", "東京", "<b></b>"]
)
def test_text_without_words_bypasses_model(text):
    assert "".join(preprocess_text(text)) == text


def test_wrapped_mode_joins_lines_and_restores_line_breaks():
    text = "# Title\n> The dog\r\n> runs home.\n\n- The cat\n  sleeps.\n- Done"
    expected = ["Title", "The dog runs home.", "The cat sleeps.", "Done"]

    assert get_model_inputs(text, splitting="wrapped") == expected
    assert translate_with_stub(text, splitting="wrapped") == text


def test_wrapped_mode_does_not_join_heading_underline():
    text = "Title\n=====\nSome\ntext."

    assert get_model_inputs(text, splitting="wrapped") == ["Title", "Some text."]


def test_glossary_term_can_end_sentence():
    text = "We sell to Acme Inc. They pay late."
    terms = {"Acme Inc.": ""}

    assert get_model_inputs(text, glossary=terms) == ["We sell to <x0>", "They pay late."]
    assert get_model_inputs("Acme Inc. is big.", glossary=terms) == ["<x0> is big."]


def test_splitting_none_yields_one_segment():
    assert get_model_inputs(" One. Two.\nThree. ", splitting="none") == ["One. Two. Three."]


def test_long_sentence_is_split_at_clause_boundaries():
    clauses = [
        f"the {count} old dogs that we saw in the park were running after a ball"
        for count in range(30)
    ]
    text = ", and ".join(clauses) + "."
    segments = get_segments(text)
    bundle, _ = load_transformer()

    assert all(segment.is_clause for segment in segments)
    assert all(segment.text.rstrip(".").endswith("ball") for segment in segments)
    assert max(len(segment.tokens) for segment in segments) <= bundle.manifest.trained_length
    assert translate_with_stub(text) == text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("A dog and a hot dog.", "A Köter and a Würstchen."),
        ("Dog, DOG, dogs, dogma", "Köter, Köter, dogs, dogma"),
        ("An Apple, an apple", "An Äpfelchen, an apple"),
        ("See dog.txt", "See dog.txt"),
        ("A cafe\u0301.", "A kleines Lokal."),
        ("Café", "Kleines Lokal"),
        ("A hot\u00a0dog", "A Würstchen"),
    ],
)
def test_glossary_matches_longest_whole_term(text, expected):
    terms = {"dog": "Köter", "hot dog": "Würstchen", "Apple": "Äpfelchen", "café": "kleines Lokal"}
    assert translate_with_stub(text, glossary=terms) == expected


def test_glossary_term_without_target_is_copied_verbatim():
    actual = translate_with_stub("Buy BIG cat now", "Kauf <x0> jetzt", glossary={"big cat": ""})

    assert actual == "Kauf BIG cat jetzt"


@pytest.mark.parametrize(
    ("text", "options", "expected_field", "expected_fragment"),
    [
        ("a" * 2_000_001, {}, "text", "limit is 2000000"),
        ("a" * 16_385, {"is_raw": True}, "text", "has 16385 characters"),
        ("dog " * 600, {"is_raw": True}, "text", "tokens, and the limit is 512"),
        ("<div>" * 257, {"is_html": True}, "text", "256 deep"),
        ("a " + "<b>" * 257 + "b" + "</b>" * 257, {}, "text", "256 deep"),
        ("<br>" * 200_001, {"is_html": True}, "text", "over 200000 tags"),
        ("a <x>" * 200_001, {}, "text", "over 200000 tags"),
        ("a", {"glossary": {" ": "b"}}, "glossary[0].source", "is blank"),
        ("a", {"glossary": {"a": "b" * 201}}, "glossary[0]", "over 200 characters"),
        ("a", {"glossary": {"a b": "c", "a  b": "d"}}, "glossary[1]", "another target"),
        ("a", {"is_raw": True, "is_html": True}, "", "raw request bypasses"),
    ],
    ids=range(11),  # The texts are too long to be ids.
)
def test_invalid_input_error_has_field_and_cause(text, options, expected_field, expected_fragment):
    with pytest.raises(InvalidArgument) as raised:
        preprocess_text(text, **options)

    assert raised.value.field == expected_field
    assert expected_fragment in raised.value.description
