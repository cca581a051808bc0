"""The inline tags of a segment as a tree, which postprocessing projects onto the translation."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from dragoman.text.markup.tokens import MarkupToken, MarkupType, check_nesting_depth


@dataclass(slots=True, eq=False)
class TagNode:
    """An inline element, or the part of it that lies in one segment.

    Attributes:
        opening_tag: Its source text. Empty if the element starts in an earlier segment.
        closing_tag: Its source text. Empty if the element is not closed in this segment.
        start: The offset in the model input at which the element's content starts.
        end: The offset at which it ends.
        children: The elements directly inside it, in order.
        is_zero_width: Whether it has no content, like an image. All of it is in `opening_tag`.
        is_anchored_to_previous_word: For a zero-width node. If false, it is anchored to the next.
    """

    opening_tag: str
    closing_tag: str
    start: int
    end: int
    children: list[TagNode] = field(default_factory=list)
    is_zero_width: bool = False
    is_anchored_to_previous_word: bool = False

    def iter_descendants(self) -> Iterator[TagNode]:
        """Yield the nodes below this one, in preorder."""
        stack = self.children[::-1]
        while stack:
            node = stack.pop()
            yield node
            stack += node.children[::-1]


def build_tag_tree(
    tags_with_offsets: Iterable[tuple[int, MarkupToken]], source_text: str, segment_length: int
) -> TagNode:
    """Return the tree of a segment's tags. Its root has no tags, and spans the whole segment.

    Args:
        tags_with_offsets: The tags in source order, each after its offset in the model input.
        source_text: The text to which the tags' own offsets refer.
        segment_length: The length of the model input.

    Raises:
        InvalidArgument: If the tags are nested too deeply.
    """
    root = TagNode("", "", start=0, end=segment_length)
    # By the source offset of the opening tag, outermost first.
    open_nodes: dict[int, TagNode] = {}
    inherited_depth = 0  # Counts the closing tags of elements that started in an earlier segment.
    for offset, tag in tags_with_offsets:
        tag_text = source_text[tag.start : tag.end]
        parent = next(reversed(open_nodes.values()), root)
        if tag.type in (MarkupType.ZERO_WIDTH, MarkupType.TRAILING_ZERO_WIDTH):
            node = TagNode(tag_text, "", start=offset, end=offset, is_zero_width=True)
            node.is_anchored_to_previous_word = tag.type is MarkupType.TRAILING_ZERO_WIDTH
            parent.children.append(node)
        elif tag.type is MarkupType.OPEN:
            node = TagNode(tag_text, "", start=offset, end=segment_length)
            open_nodes[tag.start] = node
            parent.children.append(node)
        else:
            # A closing tag also ends the elements that were left open inside its own.
            while open_nodes:
                opening_tag_start, node = open_nodes.popitem()
                node.end = offset
                if opening_tag_start == tag.opening_tag_start:
                    node.closing_tag = tag_text
                    break
            else:
                root.children = [TagNode("", tag_text, start=0, end=offset, children=root.children)]
                inherited_depth += 1
        check_nesting_depth(max(len(open_nodes), inherited_depth))
    return root
