"""Tests of tag projection for decorative emoji, and for elements that share a compound."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.stub_translator import get_model_inputs, translate_with_stub

EMOJI = ["🍎", "👍🏽", "🇩🇪", "👨‍👩‍👧", "🍎🍐", "🍎 🍐", ":-)"]
NOUNS = {"apples": "Äpfel", "pears": "Birnen", "dogs": "Hunde", "letters": "Briefe"}


@given(st.sampled_from(EMOJI), st.sampled_from(sorted(NOUNS)), st.sampled_from(["", " "]))
def test_decorative_emoji_follows_its_noun(emoji, noun, space):
    separator = " " if emoji.isascii() else space  # An emoticon always needs a space.
    decoration = separator + emoji
    text = f"We sold the {noun}{decoration} at the market."
    output = f"Auf dem Markt haben wir die {NOUNS[noun]} verkauft."
    expected = output.replace(NOUNS[noun], NOUNS[noun] + decoration)

    assert get_model_inputs(text) == [f"We sold the {noun} at the market."]
    assert translate_with_stub(text, output, tagged_phrase_translations=NOUNS) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("I ❤️ pizza.", ["I <x0> pizza."]),
        ("Dogs ❤️ bones.", ["Dogs <x0> bones."]),
        ("We ate 🍕 yesterday.", ["We ate <x0> yesterday."]),
        ("Give the 🍎 to me.", ["Give the <x0> to me."]),
        ("It got 5 ⭐ from us.", ["It got 5 <x0> from us."]),
        ("Open Settings ▶ General now.", ["Open Settings <x0> General now."]),
        ("Click the ⚙️ icon.", ["Click the icon."]),
        ("Red apples🍎and pears.", ["Red apples and pears."]),
        ("Great job 🎉 See you soon", ["Great job", "See you soon"]),
    ],
)
def test_emoji_is_masked_only_if_it_replaces_a_word(text, expected):
    assert get_model_inputs(text) == expected


@pytest.mark.parametrize(
    ("text", "output", "expected"),
    [
        ("Click the ⚙️ icon.", "Klicke das Symbol an.", "Klicke das ⚙️ Symbol an."),
        ("We are happy today 😊!", "Heute sind wir froh!", "Heute sind wir froh 😊!"),
        ("The mail 📧 is here.", "Der Mail-Text ist da.", "Der Mail-Text 📧 ist da."),
        ("The <b>apples</b> 🍎 are red.", "Rot sind Äpfel da.", "Rot sind <b>Äpfel</b> 🍎 da."),
        (
            "The <b>apples <i>&#x1F34E;</i></b> are red.",
            "Die Äpfel sind rot.",
            "Die <b>Äpfel <i>&#x1F34E;</i></b> sind rot.",
        ),
    ],
)
def test_decorative_emoji_is_restored(text, output, expected):
    tagged_phrase_translations = NOUNS | {"icon": "Symbol"}

    actual = translate_with_stub(
        text, output, tagged_phrase_translations=tagged_phrase_translations, is_html=True
    )

    assert actual == expected


@given(
    st.sampled_from(
        [
            ("Christmas", "tree", "Weihnachten", "Baum", "Weihnachts", "baum"),
            ("kitchen", "door", "Küche", "Tür", "Küchen", "tür"),
            ("credit", "card", "Kredit", "Ticket", "Kredit", "karte"),
            ("lamp", "post", "Lampe", "Post", "Lampen", "pfosten"),
            ("foot", "path", "Fuß", "Pfad", "Fuß", "pfad"),
        ]
    ),
    st.sampled_from(["Wir kaufen heute einen {}.", "Einen {} kaufen wir heute."]),
    st.booleans(),
)
def test_adjacent_links_split_their_compound(words, template, has_pair_translation):
    first, second, first_translation, second_translation, first_part, second_part = words
    html = f"We buy a <a href=1>{first}</a> <a href=2>{second}</a> today."
    phrases = {first: first_translation, second: second_translation}
    if has_pair_translation:
        phrases[f"{first} {second}"] = first_part + second_part
    output = template.format(first_part + second_part)

    actual = translate_with_stub(html, output, tagged_phrase_translations=phrases, is_html=True)

    assert actual == template.format(f"<a href=1>{first_part}</a><a href=2>{second_part}</a>")


def test_link_is_empty_when_compound_cannot_be_split():
    html = "She visits the <a href=1>city</a> <a href=2>hall</a> every day."
    phrases = {"city": "Stadt", "hall": "Saal", "city hall": "Rathaus"}
    output = "Sie besucht jeden Tag das Rathaus."

    actual = translate_with_stub(html, output, tagged_phrase_translations=phrases, is_html=True)

    assert actual == "Sie besucht jeden Tag das <a href=1>Rathaus</a><a href=2></a>."


def test_adjacent_links_keep_separate_words():
    html = "We see the <a href=1>old</a> <a href=2>library</a> today."
    phrases = {"old": "alt", "library": "Bibliothek", "old library": "alte Bibliothek"}
    output = "Wir sehen die alte Bibliothek."

    actual = translate_with_stub(html, output, tagged_phrase_translations=phrases, is_html=True)

    assert actual == "Wir sehen die <a href=1>alte</a> <a href=2>Bibliothek</a>."
