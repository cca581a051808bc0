"""The HTML parser's stack of open elements."""

from collections import Counter
from typing import NamedTuple

from dragoman.text.markup.tokens import BLOCK_ELEMENTS, check_nesting_depth

# HTML allows some end tags to be omitted. By start tag: the elements that it closes, and the
# elements that limit its scope. An <li> closes the previous <li>, but not one outside its list.
IMPLIED_END_TAGS = {
    "li": ({"li"}, {"ol", "ul", "menu"}),
    "tr": ({"tr"}, {"table"}),
    "option": ({"option"}, {"select", "datalist"}),
    **dict.fromkeys(["dd", "dt"], ({"dd", "dt"}, {"dl"})),
    **dict.fromkeys(["td", "th"], ({"td", "th"}, {"table"})),
}
# Their start tags close an open <p>.
PARAGRAPH_CLOSING_ELEMENTS = BLOCK_ELEMENTS.difference(
    ["br", "button", "iframe", "label", "option", "script", "select", "textarea"]
)


class HtmlElement(NamedTuple):
    """An open element. Both flags are inherited, unless the element overrides them."""

    name: str
    start: int  # The offset of its start tag.
    is_translatable: bool  # False inside <code> or translate="no", for example.
    is_in_target_language: bool  # According to `lang`.


DOCUMENT_ROOT = HtmlElement("", 0, is_translatable=True, is_in_target_language=False)


class ElementStack:
    """The elements that are open at the parser's position."""

    def __init__(self) -> None:
        self._elements: list[HtmlElement] = []  # Outermost first.
        self._counts_by_name: Counter[str] = Counter()

    @property
    def innermost(self) -> HtmlElement:
        return self._elements[-1] if self._elements else DOCUMENT_ROOT

    @property
    def needs_translation(self) -> bool:
        """Whether text at this position is to be translated."""
        return self.innermost.is_translatable and not self.innermost.is_in_target_language

    def open_element(self, element: HtmlElement) -> None:
        """Push `element`. Raise InvalidArgument if it is nested too deeply."""
        self._elements.append(element)
        self._counts_by_name[element.name] += 1
        check_nesting_depth(len(self._elements))

    def close_element(self, tag_name: str) -> HtmlElement | None:
        """Pop and return the innermost `tag_name` element, if any, and pop those inside it."""
        while self._counts_by_name[tag_name]:
            element = self._elements.pop()
            self._counts_by_name[element.name] -= 1
            if element.name == tag_name:
                return element
        return None

    def close_implied_elements(self, start_tag_name: str) -> None:
        """Close the elements whose end tags a `start_tag_name` tag implies."""
        if start_tag_name in PARAGRAPH_CLOSING_ELEMENTS:
            self.close_element("p")
        if start_tag_name not in IMPLIED_END_TAGS:
            return
        closed_names, scope_names = IMPLIED_END_TAGS[start_tag_name]
        for element in reversed(self._elements):
            if element.name in scope_names:
                return
            if element.name in closed_names:
                self.close_element(element.name)
                return
