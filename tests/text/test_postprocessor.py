"""Tests of the postprocessor, with a stub model that returns arbitrary or malformed output."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from turbohtml import TokenType, tokenize

from dragoman.decoding.params import DecodingParams
from dragoman.text.edit_buffer import EditBuffer, TextEdit
from dragoman.text.postprocess.postprocessor import Postprocessor
from dragoman.text.postprocess.repairs import UMLAUT_CONTINUATIONS
from support.stub_translator import (
    get_model_inputs,
    load_transformer,
    postprocess_output,
    preprocess_text,
    translate_with_stub,
)

PROTECTED_SPANS = [
    "https://example.org/q?a=1",
    "jo@example.net",
    "{name}",
    "%d",
    "🎉",
    "`ls -l`",
    "東京",
    "<x3>",
]
LINE_BREAKS = "\r\n\v\f\x1c\x1d\x1e\x85\u2028\u2029"
# A tag that MARKUP_TEXTS generates, with its slash and its name in groups: "<a x=1>", "</b>".
GENERATED_TAG = re.compile(r"<(/?)([abi])(?: x=1)?>")

UNICODE_TEXTS = st.text(st.characters(exclude_categories=["Cs"]), max_size=30)
WORDS = st.sampled_from(["the", "dog", "Runs", "home.", "No!", "AND", "it,", "café", "12", "(so)"])
SYNTAX_FRAGMENTS = st.sampled_from(
    [*"<>&*_`{}[]()%\\\"'.#-\n\t \u200b\u0301🎉東", "<b>", "</b>", "<p>", "&nbsp;", "\r\n"]
)
SOURCE_FRAGMENTS = st.one_of(
    UNICODE_TEXTS, WORDS, SYNTAX_FRAGMENTS, st.just(" "), st.sampled_from(PROTECTED_SPANS)
)
SOURCE_TEXTS = st.lists(SOURCE_FRAGMENTS).map("".join)
OUTPUT_FRAGMENTS = st.sampled_from(
    ["<x0>", "<x1>", "<x2>", "X1", " ", " ", "Hund", "der", ".", "\n", "7", "\ue000", "&", "<"]
)
MODEL_OUTPUTS = st.lists(OUTPUT_FRAGMENTS).map("".join)
MARKUP_TEXTS = st.recursive(
    st.lists(WORDS, min_size=1, max_size=4).map(" ".join)
    | st.sampled_from(["<img src=a>", "&copy;"]),
    lambda children: (
        st.builds("<{0} x=1>{1}</{0}>".format, st.sampled_from(["a", "b", "i"]), children)
        | st.lists(children, min_size=2, max_size=4).map(" ".join)
    ),
)
LINE_PREFIXES = st.sampled_from(["", "  ", "\t", "- ", "> ", "## ", "12. "])
SPLITTING_MODES = st.sampled_from(["sentences", "wrapped", "none"])


def has_balanced_tags(text):
    open_tag_names = []
    for slash, name in GENERATED_TAG.findall(text):
        if not slash:
            open_tag_names.append(name)
        elif not open_tag_names or open_tag_names.pop() != name:
            return False
    return not open_tag_names


def get_sorted_tags(html):
    tokens = tokenize(html, capture_source=True)
    return sorted(token.source for token in tokens if token.type != TokenType.TEXT)


@settings(max_examples=400)
@given(SOURCE_TEXTS, MODEL_OUTPUTS, SPLITTING_MODES, st.booleans())
def test_postprocessor_preserves_line_breaks(text, output, splitting, is_html):
    actual = translate_with_stub(
        text, output, splitting=splitting, is_html=is_html, glossary={"dog": "Köter"}
    )

    preserved_line_breaks = "\r\n" if is_html or splitting != "sentences" else LINE_BREAKS
    for line_break in preserved_line_breaks:
        assert actual.count(line_break) == text.count(line_break)


@settings(max_examples=200)
@given(st.lists(st.tuples(LINE_PREFIXES, WORDS, UNICODE_TEXTS)), MODEL_OUTPUTS)
def test_postprocessor_preserves_indentation_and_line_markers(line_parts, output):
    text = "".join(
        f"{prefix}Go {word} {re.sub(f'[{LINE_BREAKS}]', '', suffix)} \r\n"
        for prefix, word, suffix in line_parts
    )

    actual_lines = translate_with_stub(text, output).split("\r\n")[:-1]

    for (prefix, _, _), line in zip(line_parts, actual_lines, strict=True):
        assert line.startswith(prefix)
        assert line.endswith(" ")


@settings(max_examples=300)
@given(
    st.lists(WORDS | st.sampled_from(PROTECTED_SPANS), max_size=40),
    UNICODE_TEXTS,
    MODEL_OUTPUTS,
    SPLITTING_MODES,
)
def test_postprocessor_restores_each_protected_span_once(words, suffix, output, splitting):
    text = " ".join([*words, suffix])

    actual = translate_with_stub(text, output, splitting=splitting)

    for span in PROTECTED_SPANS:
        assert actual.count(span) == text.count(span)


@settings(max_examples=300)
@given(MARKUP_TEXTS, MODEL_OUTPUTS, st.booleans())
def test_postprocessor_keeps_tags_balanced(text, output, is_html):
    if not is_html:  # In plain text, a "<" from the model is not escaped.
        output = output.replace("<", "")

    actual = translate_with_stub(text, output, is_html=is_html)

    assert has_balanced_tags(actual)
    assert get_sorted_tags(actual) == get_sorted_tags(text)
    assert actual.count("&copy;") == text.count("&copy;")


@settings(max_examples=200)
@given(
    st.lists(st.sampled_from(["Ja", " ja", " nein", ",", " 1", "2", " ", "\n", "<x0>", "ü", "東"]))
)
def test_stable_prefix_is_prefix_of_final_text(fragments):
    bundle, task = load_transformer()
    [segment] = preprocess_text("Yes or no, 21.")
    postprocessor = Postprocessor(bundle, task, DecodingParams())
    output = "".join(fragments)
    tokens = bundle.tokenizer.encode(output)[:-1]
    final_text = postprocess_output(segment, output)

    for token_count in range(len(tokens) + 1):
        prefix = postprocessor.compute_stable_prefix(tokens[:token_count], segment)
        assert final_text.startswith(prefix)


@pytest.mark.parametrize(
    ("text", "output", "expected"),
    [
        ("Hello {a}, see {b} now.", "Hallo <x0>, sieh jetzt.", "Hallo {a}, sieh {b} jetzt."),
        ("We like {a}.", "Wir mögen <x0> und <x0>.", "Wir mögen {a} und."),
        ("We like {a}.", "Wir mögen <x5>.", "Wir mögen {a}."),
        ("We like it.", "<x0> Wir mögen es.", "Wir mögen es."),
        ("Give {a} to {b}.", "Gib <x1> das <x0>.", "Gib {b} das {a}."),
        ("Give %s to %d.", "Gib <x1> das <x0>.", "Gib %s das %d."),
        ("See file%s here.", "Sieh Datei <x0> hier.", "Sieh Datei%s hier."),
        ("Soup", "Suppe Suppe Suppe Suppe", "Suppe"),
        ("No, no, no.", "Nein, nein, nein, nein, nein, nein, nein.", "Nein, nein, nein."),
        ("Shipping", "Schifffahrt", "Schifffahrt"),
        ("It cost 41 in 2011.", "Es kostete 41 im Jahr 1201.", "Es kostete 41 im Jahr 2011."),
        ("We had 11,700.", "Wir hatten 17.100.", "Wir hatten 11.700."),
        (
            "It took 2 weeks in the 1800s.",
            "14 Tage im 19. Jahrhundert.",
            "2 Wochen im 19. Jahrhundert.",
        ),
        ("In 2012 it had 350.", "Mit 360 im Jahr 2011.", "Mit 350 im Jahr 2012."),
        (
            "The men who saw her",
            "Die Männer, die die die Frau sah",
            "Die Männer, die die die Frau sah",
        ),
        ("Wait… or go—now.", "Warte... oder geh - jetzt.", "Warte… oder geh — jetzt."),
        ("It is 15 miles.", "Es sind 24 km.", "Es sind 15 Meilen."),
        ("Good night {a}.", "", "Good night {a}."),
        ("One line.", "Zwei\nZeilen.", "Zwei Zeilen."),
        ("NASA", "Nasa", "NASA"),
        ("We met <b>Anna</b> today.", "Anna trafen wir heute.", "<b>Anna</b> trafen wir heute."),
    ],
)
def test_postprocessor_repairs_output(text, output, expected):
    assert translate_with_stub(text, output) == expected


@pytest.mark.parametrize(
    "word", ["Ärzte", "Änderung", "Ägypten", "Älter", "Öl", "Österreich", "Öffnung"]
)
def test_umlaut_continuations_identify_first_letter(word):
    letters = [letter for letter, pattern in UMLAUT_CONTINUATIONS.items() if pattern.match(word, 1)]

    assert letters[0] == word[0]


@pytest.mark.parametrize(
    ("html", "expected_model_inputs"),
    [
        ("<h1>Title</h1><p>One\r\n  line.<p>Two<br>Three", ["Title", "One line.", "Two", "Three"]),
        ("<script>if (a<b) go('Hi')</script><style>p {}</style><pre>Code</pre><!-- Note -->", []),
        ("<p>Run <code>the <b>test</b></code> now.", ["Run <x0> now."]),
        ('<p>Ask <span translate="NO">Big <i>Cat</i></span> now.', ["Ask <x0> now."]),
        (
            "<ul><li translate=no>One<li>Two</ul><p class='a notranslate'>Three<p>Four",
            ["Two", "Four"],
        ),
        ("<div translate=no>One<p translate=yes>Two</p>Three</div>", ["Two"]),
        ('<a href="x>y"\r\n title="A dog">Home</a> | <a>About us</a>', ["Home", "About us"]),
        ("<b>The</b> <i>dog</i>", ["The dog"]),
        (
            "Caf&eacute; &amp; bar, 10&nbsp;km, it&#39;s AT&amp;T",
            ["Café & bar, 10 km, it's AT&T"],
        ),
        (
            "<a href=a>home</a><a href=b>about</a><br><i>Up</i><i>Down</i>",
            ["home", "about", "Up", "Down"],
        ),
        ("<span>Welcome to</span> <span>Berlin</span>", ["Welcome to Berlin"]),
        (
            "Use 10<sup>6</sup> or <input>more&hellip; or &minus;3",
            ["Use 10 <x0> or <x1> more... or <x2>"],
        ),
        ("<p>Go " * 300, ["Go"] * 300),
    ],
    ids=range(13),
)
def test_html_is_segmented_and_round_trips(html, expected_model_inputs):
    assert get_model_inputs(html, is_html=True) == expected_model_inputs
    assert translate_with_stub(html, is_html=True) == html


def test_postprocessor_restores_spelled_out_ampersand():
    assert translate_with_stub("Salt &amp; oil", "Salz und Öl", is_html=True) == "Salz &amp; Öl"


def test_postprocessor_escapes_html_from_model_and_glossary():
    actual = translate_with_stub(
        "<p>A dog.</p>", "<script> & <x0>.", is_html=True, glossary={"dog": "<i>"}
    )
    assert actual == "<p>&lt;script&gt; &amp; &lt;i&gt;.</p>"


def test_edit_buffer_maps_spans_across_rounds():
    edit_buffer = EditBuffer("one two three")
    edit_buffer.apply_edits([TextEdit(4, 7, "2"), TextEdit(0, 0, "<")])
    edit_buffer.apply_edits([TextEdit(0, 4, "")])

    assert edit_buffer.text == " 2 three"
    assert edit_buffer.map_to_original((1, 2)) == (4, 7)
    assert edit_buffer.map_to_original((3, 8)) == (8, 13)
    assert edit_buffer.map_to_edited((5, 6)) == (1, 2)
