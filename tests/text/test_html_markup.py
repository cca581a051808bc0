"""Template tags and `lang` attributes in HTML."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.stub_translator import get_model_inputs, translate_with_stub

EXPRESSIONS = [
    "<%= user.name %>",
    '<%= a > b ? "<b>" : c %>',
    "<?php echo $user->name; ?>",
    "<?php the_title(); ?>",
    "<?= $a['b'] ?>",
    '{{ user.name | default("</b>") }}',
    "{{{ raw }}}",
    "{{ a &&\r\n b }}",
]
STATEMENTS = [
    "{% if a < b and c > 1 %}",
    "{%- endif -%}",
    "<% if a<b %>",
    "<% end %>",
    "<%= link_to root do %>",
    "<?php if ($a > 1): ?>",
    "<?php } else { ?>",
    "{{#each items}}",
    "{{else}}",
]
COMMENTS = ["{# a <b>note</b> #}", "<%# a note %>"]


@pytest.mark.parametrize("tag", EXPRESSIONS)
def test_template_expression_is_a_placeholder(tag):
    page = f"<p>Hello {tag}, welcome.</p>"

    assert get_model_inputs(page, is_html=True) == ["Hello <x0>, welcome."]
    actual = translate_with_stub(page, "Willkommen, <x0>.", is_html=True)
    assert actual == f"<p>Willkommen, {tag}.</p>"


@pytest.mark.parametrize("tag", STATEMENTS)
def test_template_statement_ends_segment(tag):
    page = f"<p>Good news {tag} for you</p>"

    assert get_model_inputs(page, is_html=True) == ["Good news", "for you"]


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ('<a href="<?= $url["a"] ?>" <?php if ($a > 1) echo "b" ?>>Home</a>', ["Home"]),
        ('<li {% if a > 1 %}class="b"{% endif %}>Home</li>', ["Home"]),
        ("<p>Good {# a <b>note</b> #}news</p>", ["Good news"]),
        ("<p>New file{% if n > 1 %}s{% endif %} here</p>", ["New file <x0> here"]),
        ("<p>Home</p><?php\n$a = '<p>Text</p>';\n", ["Home"]),
        ("<p>One {{</p><p>Two</p><script>f({a: {}})</script>", ["One", "Two"]),
    ],
)
def test_template_code_is_not_parsed_as_markup(page, expected):
    model_inputs = get_model_inputs(page, is_html=True)

    assert [text.removesuffix(" <x0>") for text in model_inputs] == expected
    assert translate_with_stub(page, is_html=True) == page


@given(st.lists(st.sampled_from([*EXPRESSIONS, *STATEMENTS, *COMMENTS]), min_size=1, max_size=6))
def test_template_tags_are_preserved_and_statements_keep_order(tags):
    page = "<p>Read " + " the book ".join(tags) + " today.</p>"
    actual = translate_with_stub(page, "Lies <x1> & <x0>.", is_html=True)
    statement_pattern = "|".join(map(re.escape, STATEMENTS))

    assert [actual.count(tag) for tag in tags] == [page.count(tag) for tag in tags]
    assert re.findall(statement_pattern, actual) == re.findall(statement_pattern, page)


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ('<p lang="de">Guten Tag</p><p>Hello</p>', ["Hello"]),
        ('<p xml:lang="DE-at">Guten Tag</p><p lang="den">Hello</p>', ["Hello"]),
        ('<p>Say <i lang="de">guten <b>Tag</b></i> now.</p>', ["Say <x0> now."]),
        ('<div lang="de">Ja<p lang="en">Hello</p>Nein<p lang="">Yes</p></div>', ["Hello", "Yes"]),
        ('<p lang="de">Er sagte <q lang="en">good <b>day</b></q> zu mir.</p>', ["good day"]),
        ("<p>Say <i lang=de>ich <q lang=en>love</q> es</i> now</p>", ["Say", "love", "now"]),
        ('<div translate="no"><p lang="en">Hello</p></div>', []),
        ('<div lang="de"><code lang="en">print</code></div>', []),
        ('<html lang="de"><title>Home</title><body lang="de"><p>Hello</p>', ["Home", "Hello"]),
        ('<html lang="de"><p>Hello</p><p lang="de">Guten Tag</p></html>', ["Hello"]),
    ],
)
def test_element_in_target_language_passes_through(page, expected):
    assert get_model_inputs(page, is_html=True) == expected
    assert translate_with_stub(page, is_html=True) == page


def test_lang_is_ignored_between_variants_of_one_language():
    page = '<p lang="pt">Bom dia</p>'

    assert get_model_inputs(page, is_html=True, languages="pt_BR-pt_PT") == ["Bom dia"]


@given(
    st.lists(
        st.tuples(st.sampled_from(["div", "span", "b"]), st.sampled_from([None, "de", "en"])),
        max_size=5,
    )
)
def test_nearest_lang_decides_what_is_translated(elements):
    page = ""
    is_german = False
    closing_parts = []
    for name, language in elements:
        is_german = language == "de" if language else is_german
        text = " Hund " if is_german else " dog "
        page += (f"<{name} lang={language}>" if language else f"<{name}>") + text
        closing_parts.append(f"{text}</{name}>")
    page += "".join(reversed(closing_parts))
    model_input = " ".join(get_model_inputs(page, is_html=True))

    assert "Hund" not in model_input
    assert model_input.count("dog") == page.count("dog")
