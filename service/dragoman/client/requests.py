"""Builds request messages from the keyword arguments of the clients' methods."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypedDict, Unpack

from dragoman.errors import InvalidArgument
from dragoman.v1 import translation_pb2 as pb

Strategy = pb.Greedy | pb.Beam | pb.Sample | pb.Exact | pb.Mbr
# Maps each source term to its translation, or to None to leave the term untranslated.
Glossary = Mapping[str, str | None]
# One translation of a source, or several.
Candidates = str | pb.Candidate | Iterable[str | pb.Candidate]


class ModelOptions(TypedDict, total=False):
    """The request fields that select a model. None or an omitted option gives the default."""

    model: str | None
    source_language: str | None
    target_language: str | None
    task: str | None


class TranslateOptions(ModelOptions, total=False):
    """The keyword arguments of `translate_request`."""

    strategy: Strategy | None
    min_length: int | None
    max_length: int | None
    constraints: pb.Constraints | Mapping[str, Any] | None
    exact_scores: bool | None
    token_scores: bool
    alignment: bool
    raw: bool
    format: Literal["text", "html"] | None
    splitting: Literal["sentences", "wrapped", "none"] | None
    glossary: Glossary | None
    brief: bool
    experiment: str | None
    caller_key: str | None
    study: bool


class ScoreOptions(ModelOptions, total=False):
    """The keyword arguments of `score_request`."""

    length_penalty: float | None
    own_weight: float | None
    alignment: bool
    trace: bool


class CompareOptions(TypedDict, total=False):
    """The optional fields of CompareRequest."""

    references: Iterable[str] | None
    source_language: str | None
    target_language: str | None
    raw: bool
    token_scores: bool
    alignment: bool


def translate_request(
    texts: str | Iterable[str],
    *,
    strategy: Strategy | None = None,
    min_length: int | None = None,
    max_length: int | None = None,
    constraints: pb.Constraints | Mapping[str, Any] | None = None,
    exact_scores: bool | None = None,
    token_scores: bool = False,
    alignment: bool = False,
    raw: bool = False,
    format: str | None = None,
    splitting: str | None = None,
    glossary: Glossary | None = None,
    brief: bool = False,
    experiment: str | None = None,
    caller_key: str | None = None,
    study: bool = False,
    **model_options: Unpack[ModelOptions],
) -> pb.TranslateRequest:
    """Build a TranslateRequest, for `Translator.send` or `Translator.stream`.

    Each option sets the field of that name in TranslateRequest or Decoding; see translation.proto.

    Args:
        texts: The texts to translate, or one text as a string.
        strategy: A Greedy, Beam, Sample, Exact or Mbr message. The default is beam search.
        format: "text" or "html".
        splitting: "sentences", "wrapped" or "none".
        glossary: Maps each source term to its translation, or to None to leave it untranslated.

    Raises:
        InvalidArgument: If `strategy`, `format` or `splitting` is invalid, or if a text is not
            valid Unicode. The other fields are validated when the request is sent.
        TypeError: If an option is unknown.
    """
    if isinstance(constraints, Mapping):  # protobuf would convert it without the constructor.
        constraints = pb.Constraints(**constraints)
    decoding = pb.Decoding(
        min_length=min_length,
        max_length=max_length,
        constraints=constraints,
        exact_scores=exact_scores,
    )
    if isinstance(strategy, Strategy):
        oneof_field = type(strategy).__name__.lower()
        getattr(decoding, oneof_field).CopyFrom(strategy)
    elif strategy is not None:
        description = f"must be a Greedy, Beam, Sample, Exact or Mbr, not {strategy!r}"
        raise InvalidArgument(description, "strategy")
    terms = [
        pb.Term(source=source, target=target or "") for source, target in (glossary or {}).items()
    ]
    request = pb.TranslateRequest(
        decoding=decoding,
        token_scores=token_scores,
        alignment=alignment,
        raw=raw,
        format=_parse_enum_value(pb.Format, format, field="format"),
        splitting=_parse_enum_value(pb.Splitting, splitting, field="splitting"),
        glossary=terms,
        brief=brief,
        experiment=experiment or "",
        caller_key=caller_key or "",
        study=study,
        **_parse_model_options(model_options),
    )
    _append_texts(request, "texts", texts)
    return request


def score_request(
    items: Iterable[tuple[str, Candidates]],
    *,
    length_penalty: float | None = None,
    own_weight: float | None = None,
    alignment: bool = False,
    trace: bool = False,
    **model_options: Unpack[ModelOptions],
) -> pb.ScoreRequest:
    """Build a ScoreRequest, for `Translator.send_score`.

    Each option sets the field of that name in ScoreRequest or Ranking; see translation.proto.

    Args:
        items: Pairs of a source, and one or more candidates as strings or Candidate messages.

    Raises:
        InvalidArgument: If a text is not valid Unicode.
        TypeError: If an option is unknown.
    """
    request = pb.ScoreRequest(
        ranking=pb.Ranking(length_penalty=length_penalty, own_weight=own_weight),
        alignment=alignment,
        trace=trace,
        **_parse_model_options(model_options),
    )
    for index, item in enumerate(_check_ordered(items, "items")):
        field = f"items[{index}]"
        if isinstance(item, str | Mapping):
            description = f"must be a (source, candidates) pair, not a {type(item).__name__}"
            raise InvalidArgument(description, field)
        source, candidates = item
        try:
            request.items.add(source=source, candidates=_build_candidates(candidates, field))
        except UnicodeError:
            raise InvalidArgument("is not valid Unicode", field) from None
    return request


def build_compare_request(
    texts: str | Iterable[str],
    arms: Iterable[str | pb.Arm] = (),
    *,
    references: Iterable[str] | None = None,
    **options: Any,
) -> pb.CompareRequest:
    """Build a CompareRequest. An arm that is a string names a model, with the default search."""
    if isinstance(arms, str):
        arms = [arms]
    arm_messages = [pb.Arm(model=arm) if isinstance(arm, str) else arm for arm in arms]
    request = pb.CompareRequest(arms=arm_messages, **options)
    _append_texts(request, "texts", texts)
    _append_texts(request, "references", references or ())
    return request


def build_feedback_request(token: str, good: bool) -> pb.FeedbackRequest:
    rating = pb.RATING_GOOD if good else pb.RATING_BAD
    return pb.FeedbackRequest(feedback_token=token, rating=rating)


def _check_ordered[Item](items: Iterable[Item], field: str) -> Iterable[Item]:
    """Return `items`. Raise InvalidArgument if results could not be matched to them by index."""
    if isinstance(items, Mapping):
        description = "must be a list, not a mapping; pass list(mapping.values()) for its values"
        raise InvalidArgument(description, field)
    if isinstance(items, set | frozenset | bytes):
        raise InvalidArgument(f"must be a list, not {type(items).__name__}", field)
    return items


def _build_candidates(candidates: Candidates, field: str) -> list[pb.Candidate]:
    if isinstance(candidates, str | pb.Candidate):
        candidates = [candidates]
    return [
        pb.Candidate(text=candidate) if isinstance(candidate, str) else candidate
        for candidate in _check_ordered(candidates, f"{field}.candidates")
    ]


def _append_texts(request: object, field: str, texts: str | Iterable[str]) -> None:
    """Append `texts` to the repeated `field` of `request`, singly so that an error has an index."""
    if isinstance(texts, str):
        texts = [texts]
    append_text = getattr(request, field).append
    for index, text in enumerate(_check_ordered(texts, field)):
        if not isinstance(text, str):
            raise InvalidArgument(f"must be a str, not {type(text).__name__}", f"{field}[{index}]")
        try:
            append_text(text)
        except UnicodeError:
            raise InvalidArgument("is not valid Unicode", f"{field}[{index}]") from None


def _parse_enum_value(enum_type: Any, short_name: str | None, field: str) -> Any:
    """Return the value for a `short_name` such as "html", which stands for FORMAT_HTML."""
    if short_name is None:
        return None
    values_by_short_name = {
        name.partition("_")[2].lower(): value
        for name, value in enum_type.items()
        if not name.endswith("_UNSPECIFIED")
    }
    if short_name not in values_by_short_name:
        choices = ", ".join(values_by_short_name)
        raise InvalidArgument(f"must be one of {choices}, not {short_name!r}", field)
    return values_by_short_name[short_name]


def _parse_model_options(options: ModelOptions) -> dict[str, Any]:
    """Return the options that have a value. Raise TypeError if one is unknown."""
    if unknown_names := options.keys() - ModelOptions.__annotations__.keys():
        raise TypeError(f"there is no option {', '.join(sorted(unknown_names))}")
    return {name: value for name, value in options.items() if value}
