"""Tokenization with length limits, and detokenization. Translate and Score share both."""

from collections.abc import Sequence
from typing import NamedTuple

from dragoman.bundle.loader import Bundle
from dragoman.bundle.tasks import ModelTask
from dragoman.bundle.tokenizer import Span, Tokenizer
from dragoman.config.limits import MAX_RAW_TEXT_CHARACTERS
from dragoman.decoding.results import Hypothesis
from dragoman.errors import InvalidArgument


class AlignmentLink(NamedTuple):
    """The characters of an output token, and of the source token that it attended to most."""

    source_span: Span
    target_span: Span
    weight: float


class DetokenizedOutput(NamedTuple):
    """A hypothesis as text."""

    hypothesis: Hypothesis
    text: str
    pieces: Sequence[str]  # With the end token. Empty unless the hypothesis has token scores.
    alignment_links: Sequence[AlignmentLink]


def tokenize_within_limits(
    text: str, bundle: Bundle, field: str, task: ModelTask | None = None
) -> list[int]:
    """Return the token ids of `text`, without its outer whitespace and with the end token.

    With a `task`, the text is a source: it gets the source tokenizer and the task's prefix.
    Without one, it is a target.

    Raises:
        InvalidArgument: For `field`, if the text has too many characters or tokens.
    """
    tokenizer = bundle.source_tokenizer if task else bundle.tokenizer
    prefix_tokens = task.prefix_tokens if task else []
    max_tokens = bundle.manifest.length_limit
    text = text.strip()
    # Characters are counted first, so that megabytes are not tokenized only to be rejected.
    if len(text) > MAX_RAW_TEXT_CHARACTERS:
        size = f"{len(text)} characters"
    else:
        tokens = prefix_tokens + tokenizer.encode(text)
        if len(tokens) <= max_tokens:
            return tokens
        size = f"{len(tokens)} tokens"
    raise InvalidArgument(
        f"the text has {size}, and the limit is {max_tokens} tokens or {MAX_RAW_TEXT_CHARACTERS} "
        "characters; split it into sentences",
        field,
    )


def require_attention(bundle: Bundle, field: str) -> None:
    """Raise InvalidArgument for `field` if the model of `bundle` has no attention."""
    if not bundle.manifest.has_attention:
        raise InvalidArgument(f"{bundle.name} has no attention, and so no alignment", field)


def detokenize_hypothesis(
    hypothesis: Hypothesis, source_text: str, bundle: Bundle, candidate_text: str = ""
) -> DetokenizedOutput:
    """Convert the tokens of `hypothesis` to text, and its alignment to character spans.

    Args:
        hypothesis: A search result, or a scored candidate.
        source_text: The model's input, to which the links' source spans refer.
        bundle: The model that produced or scored the hypothesis.
        candidate_text: The text that the caller sent to be scored, if any. It is returned in
            place of the decoded tokens, and the links' target spans refer to it.
    """
    tokenizer = bundle.tokenizer
    tokens = hypothesis.tokens
    pieces: Sequence[str] = ()
    if hypothesis.token_log_probabilities:
        pieces = tokenizer.convert_ids_to_pieces([*tokens, bundle.manifest.vocabulary.end])
    links = []
    if hypothesis.alignment:
        source_spans = _compute_token_spans(source_text, bundle.source_tokenizer)
        if candidate_text:
            target_spans = _compute_token_spans(candidate_text, tokenizer)
        else:
            target_spans = tokenizer.compute_decoded_spans(tokens)
        for (source_index, weight), span in zip(hypothesis.alignment, target_spans, strict=True):
            if span[0] < span[1]:
                source_span = _find_nonempty_span(source_spans, source_index)
                links.append(AlignmentLink(source_span, span, weight))
    return DetokenizedOutput(hypothesis, candidate_text or tokenizer.decode(tokens), pieces, links)


def _compute_token_spans(text: str, tokenizer: Tokenizer) -> list[Span]:
    """Return the span in `text` of each token that `tokenize_within_limits` produces from it."""
    indent = len(text) - len(text.lstrip())
    spans = tokenizer.compute_encoded_spans(text.strip())
    return [(indent + start, indent + end) for start, end in spans]


def _find_nonempty_span(spans: list[Span], token_index: int) -> Span:
    """Return the first nonempty span from `token_index` on, or else the span at that index.

    A lone space or a leading byte of a character has an empty span, and so maps to the token that
    completes it.
    """
    return next((span for span in spans[token_index:] if span[0] < span[1]), spans[token_index])
