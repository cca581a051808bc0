"""Finds the tags of template languages in HTML: PHP, ERB, EJS, JSP, Jinja, Liquid, Handlebars."""

from bisect import bisect_left
from enum import Enum, auto
from operator import attrgetter
from typing import NamedTuple

import regex

from dragoman.text.edit_buffer import EditBuffer, TextEdit

# The code in a Jinja, Liquid or Handlebars tag: string literals, brace groups and other characters,
# as in ` a | default("</b>") `. Outside a string literal an end tag is not allowed, so an unclosed
# delimiter hides no markup.
_CODE = (
    r"""(?: "[^"\n]{0,200}+" | '[^'\n]{0,200}+' | \{ [^{}]{0,200}+ \} | (?! </ | %\} ) [^{}] )*+"""
)
# "<?php ... ?>", whose end may be omitted, "<?= ... ?>", "<% ... %>", "{# ... #}", "{% ... %}" or
# "{{ ... }}".
TEMPLATE_TAG = regex.compile(
    rf"""<\?php\b (?s: .*? ) (?: \?> | \Z )
    | <\? [=\s] (?s: (?!<\?) . )*? \?>
    | <% (?s: (?!<%) . )*? %>
    | \{{\# (?s: (?!\{{\#) . )*? \#\}}
    | \{{% {_CODE} %\}}
    | \{{\{{ {_CODE} \}}\}}""",
    regex.VERBOSE,
)
# The start of a comment in Jinja, Handlebars, ERB or JSP.
COMMENT_START = regex.compile(r"\{#|\{\{!|<%#|<%--")
# A tag that renders a value:
# - "{{ name }}", but not control flow, such as "{{#each items}}" or "{{else}}"
# - "<%= name %>", unless it opens a block, as "<%= link_to root do %>" does
# - "<?= $name ?>"
# - a PHP tag with a single echo, print or function call: "<?php the_title(); ?>"
EXPRESSION_START = regex.compile(
    r"""(?s) \{\{ (?! [~-]?\s*+ (?: [\#/^] | (?: else | end | if | range | with ) [\s}~-] ) )
    | <%= (?! .* (?: \bdo | \| | \{ ) \s*+ -?%> )
    | <\?=
    | <\?(?:php)? \s++ (?! (?: if | while | switch ) \b | else | for | include | require )
        (?: echo \b | print \b | \w++ \s*+ \( ) [^;{}]*+ ;? \s*+ \?>""",
    regex.VERBOSE,
)
INFLECTION_SUFFIX = regex.compile(r"\p{Ll}{1,3}")
# Found in a statement that closes a block: "{% endif %}", "{{/if}}", "<?php } ?>".
BLOCK_END = regex.compile(r"\bend|\{\{/|\}\s*+[?%]>")


class TemplateTagType(Enum):
    EXPRESSION = auto()  # Renders a value, and so acts as a word.
    STATEMENT = auto()  # Control flow. No text may move across it.
    COMMENT = auto()


class TemplateTag(NamedTuple):
    """A span of the source text that a template engine evaluates."""

    start: int
    end: int
    type: TemplateTagType


def find_template_tags(text: str) -> list[TemplateTag]:
    """Return the template tags of `text` in order.

    A conditional suffix, as in `file{% if n > 1 %}s{% endif %}`, is a single expression.
    """
    tags: list[TemplateTag] = []
    for match in TEMPLATE_TAG.finditer(text):
        tag = TemplateTag(*match.span(), _classify_tag(match[0]))
        if tags and _is_conditional_suffix(text, tags[-1], tag):
            tags[-1] = TemplateTag(tags[-1].start, tag.end, TemplateTagType.EXPRESSION)
        else:
            tags.append(tag)
    return tags


def mask_template_tags(text: str, template_tags: list[TemplateTag]) -> str:
    """Overwrite `template_tags` with underscores, which an HTML tokenizer takes for text."""
    buffer = EditBuffer(text)
    buffer.apply_edits(TextEdit(start, end, "_" * (end - start)) for start, end, _ in template_tags)
    return buffer.text


def select_template_tags(
    template_tags: list[TemplateTag], start: int, end: int
) -> list[TemplateTag]:
    """Return the tags that start in the range from `start` to `end`."""
    start_index = bisect_left(template_tags, start, key=attrgetter("start"))
    end_index = bisect_left(template_tags, end, key=attrgetter("start"))
    return template_tags[start_index:end_index]


def _classify_tag(tag: str) -> TemplateTagType:
    if COMMENT_START.match(tag):
        return TemplateTagType.COMMENT
    return TemplateTagType.EXPRESSION if EXPRESSION_START.match(tag) else TemplateTagType.STATEMENT


def _is_conditional_suffix(text: str, opening: TemplateTag, closing: TemplateTag) -> bool:
    """Return whether two statements enclose a few letters that continue the preceding word."""
    return (
        opening.type is closing.type is TemplateTagType.STATEMENT
        and text[opening.start - 1 : opening.start].isalpha()
        and bool(INFLECTION_SUFFIX.fullmatch(text, opening.end, closing.start))
        and bool(BLOCK_END.search(text, closing.start, closing.end))
    )
