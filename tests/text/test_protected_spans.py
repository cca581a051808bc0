"""Protection of LaTeX, paths, format specifiers, escaped quotes and version numbers."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.stub_translator import get_model_inputs, preprocess_text, translate_with_stub

PROTECTED_SPANS = [
    *[r"\ref{tab:results}", r"\cite[p.~3]{knuth}", r"\newline", r"\times", r"\rho", r"\ruler"],
    *[r"\newcommand{\a}{b}", r"\texttt{make test}", r"\todo{fix}", r"\frac{a}{b}", r"\u2026"],
    *["$x + y = z$", "$n$", "$a_i * b_j * c$", r"$\theta \neq 2$", "$2x + 1$", "$ x = 1 $"],
    *["$$a^2$$", r"\(x \to y\)", r"\[a = b\]"],
    *[r"C:\temp\new", r"C:\\temp\\new", r"\\nas\team\reports", r".\run.bat", r"..\tools\new"],
    *[r"%APPDATA%\temp", r"src\tests\new.txt", r"docs\readme.txt", r"HKLM\Software\new"],
    *[r"\temp\new", r"build\release"],
    *["%n", "%Ln", "%L1", "%Y", "%-d", "%:z", "%1$tY", "%Y-%m-%d", "%b %e, %Y", "%H:%M:%S"],
    *["%Y-%m-%dT%H:%M:%SZ", "%d.%m.%Y", "%I:%M %p", "yyyy-MM-dd", "hh:mm:ss", "DD/MM/YYYY"],
    *["<?php echo $user->name; ?>", "<%= a > b %>"],
]


@pytest.mark.parametrize("span", PROTECTED_SPANS)
def test_span_is_replaced_by_one_placeholder(span):
    text = f"We like {span} a lot."

    assert get_model_inputs(text) == ["We like <x0> a lot."]
    assert translate_with_stub(text, "Wir mögen <x0>.") == f"Wir mögen {span}."


@given(
    st.lists(st.sampled_from(PROTECTED_SPANS), min_size=1, max_size=3),
    st.sampled_from(["", "Ja.", "<x1>"]),
)
def test_spans_are_restored_for_any_model_output(spans, model_output):
    actual = translate_with_stub("Use " + ", then maybe use ".join(spans) + " today.", model_output)

    assert [span for span in spans if span not in actual] == []


@given(st.lists(st.from_regex(r"[nrt][a-z]{1,8}", fullmatch=True), min_size=1, max_size=4))
def test_drive_path_is_not_split_at_escape_letters(directories):
    path = "\\".join(["D:", *directories])

    assert translate_with_stub(f"Open {path} now.", "Öffne jetzt <x0>.") == f"Öffne jetzt {path}."


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"one\ntwo\nthree", ["one", "two", "three"]),
        (r"Name\tage\r\nnext line", ["Name", "age", "next line"]),
        (r"First line \nand the second \nline", ["First line", "and the second", "line"]),
        (r"Error:\n{name} is gone", ["Error:", "<x0> is gone"]),
        (r"See https://example.org\nNext line", ["See <x0>", "Next line"]),
        (r"See Table~\ref{a} now.", ["See Table <x0> now."]),
        (r"As shown\cite{a} here.", ["As shown <x0> here."]),
        (r"The door is \textbf{very \emph{red}}.", ["The door is very red."]),
        (r"\section{The results}", ["The results"]),
        (r"Read \href{https://a.org}{the guide} now.", ["Read the guide now."]),
        ("Hello %s, %d files are new.", ["Hello <x0>, <x1> files are new."]),
    ],
)
def test_text_around_syntax_is_translated(text, expected):
    assert get_model_inputs(text) == expected
    assert translate_with_stub(text) == text


def test_latex_text_command_encloses_translation():
    text = r"The \textbf{red} door is open."
    phrases = {"red": "rot"}
    actual = translate_with_stub(
        text, "Offen ist die rote Tür.", tagged_phrase_translations=phrases
    )

    assert actual == r"Offen ist die \textbf{rote} Tür."


@given(
    st.sampled_from(["${} and ${}", "${}-${}", "{}$ or {}$", "${} or {}$", "US${} (CA${})"]),
    st.from_regex(r"[1-9][0-9]?(\.[0-9]{2})?", fullmatch=True),
    st.integers(1, 99),
)
def test_two_dollar_amounts_are_not_math(template, first, second):
    text = f"We paid {template.format(first, second)} for it."

    assert get_model_inputs(text) == [text]


@pytest.mark.parametrize(
    "text", ["%Y-%m-%d %H:%M", "%b %e, %Y", "%A, %B %-d", "%Hh%M", "MMM d, yyyy", "h:mm AP"]
)
def test_date_format_bypasses_model(text):
    assert preprocess_text(text) == [text]


@pytest.mark.parametrize(
    ("text", "model_input", "model_output", "expected"),
    [
        (r"Don\'t go.", "Don't go.", "Geh nicht.", "Geh nicht."),
        (r"It\'s fine.", "It's fine.", 'Wie geht\'s "dir".', r"Wie geht\'s \"dir\"."),
        (r"Tap \"Go\" now.", 'Tap "Go" now.', 'So geht\'s "los".', r"So geht's \"los\"."),
        (r'It\'s "fine".', 'It\'s "fine".', 'Es geht\'s "gut".', r'Es geht\'s "gut".'),
        (r"Use `\'` here.", "Use <x0> here.", "So geht's <x0>.", r"So geht's `\'`."),
        (r'Open "C:\temp\" now.', 'Open "<x0>" now.', 'Nimm "<x0>".', r'Nimm "C:\temp\".'),
        (r"Open \"C:\temp\" now.", 'Open "<x0>" now.', 'Nimm "<x0>".', r"Nimm \"C:\temp\"."),
        (r"<a href=\"x\">Go</a>", "Go", "Los", r"<a href=\"x\">Los</a>"),
    ],
)
def test_quotes_are_escaped_as_in_source(text, model_input, model_output, expected):
    assert get_model_inputs(text) == [model_input]
    assert translate_with_stub(text, model_output) == expected


@given(st.lists(st.sampled_from(["l'eau", '"oui"', "non"]), min_size=1, unique=True), st.booleans())
def test_every_sentence_of_android_string_is_escaped(words, is_html):
    model_output = " ".join(words) + " ici."
    escaped = model_output.replace("'", r"\'").replace('"', r"\"")
    actual = translate_with_stub(r"Don\'t go. Stay.", model_output, is_html=is_html)

    assert actual == f"{escaped} {escaped}"


def test_glossary_target_is_escaped():
    actual = translate_with_stub(r"It\'s water.", "Voici <x0>.", glossary={"water": "l'eau"})

    assert actual == r"Voici l\'eau."


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("Python 3.10 is fast.", "3.10"),
        ("Version 2.100 is here.", "2.100"),
        ("We use macOS 14.2 daily.", "14.2"),
        ("See Section 4.2 below.", "4.2"),
        ("Please install Foobar 2.1 first.", "2.1"),
        ("Foobar 2.1 was released.", "2.1"),
        ("Ping 192.168.100.200 again.", "192.168.100.200"),
    ],
)
def test_version_number_is_protected(text, number):
    assert get_model_inputs(text) == [text.replace(number, "<x0>")]


@given(
    st.sampled_from(["Total", "Price", "Unit Price", "Weight", "Pay EUR", "It has pH", "the Sum"]),
    st.from_regex(r"[1-9][0-9]{0,2}\.[0-9]{1,2}", fullmatch=True),
)
def test_decimal_after_label_is_not_protected(label, number):
    assert get_model_inputs(f"{label} {number}") == [f"{label} {number}"]


@given(
    st.sampled_from(["Dort hat die Stadt {} Einwohner.", "Es zahlt die Stadt {}."]),
    st.integers(1000, 999_999_999),
)
def test_german_thousands_are_not_protected(template, value):
    text = template.format(f"{value:,}".replace(",", "."))

    assert get_model_inputs(text, languages="de-en") == [text]
