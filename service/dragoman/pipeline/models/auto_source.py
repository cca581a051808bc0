"""Replaces a request's `source_language` of "auto" with the detected language of its texts."""

from collections.abc import Iterable
from typing import NamedTuple

from dragoman.bundle.manifest import LanguagePair
from dragoman.bundle.tasks import TRANSLATE_TASK_NAME, TaskQuery, is_matching_pair
from dragoman.errors import InvalidArgument, UnknownModel
from dragoman.pipeline.models.model_manager import ModelManager
from dragoman.pipeline.request_parsing import parse_task_query
from dragoman.protocol.formatting import is_auto_language
from dragoman.text.language_id.identifier import get_identifiable_languages, get_language_code
from dragoman.text.language_id.source_detection import detect_source_language
from dragoman.v1 import translation_pb2 as pb

MAX_LISTED_LANGUAGES = 60  # A longer error could exceed gRPC's limit on trailers.

type _TextRequest = pb.TranslateRequest | pb.ScoreRequest | pb.CompareRequest


class ResolvedRequest[Request](NamedTuple):
    request: Request
    detected_language: str | None = None


def resolve_source_language[Request: (pb.TranslateRequest, pb.ScoreRequest, pb.CompareRequest)](
    request: Request, models: ModelManager
) -> ResolvedRequest[Request]:
    """Return a copy of an "auto" request with a real source language, or any other unchanged.

    If detection is inconclusive, or finds the target language, the copy has no source language.

    Raises:
        UnknownModel: If no model translates from the detected language.
        InvalidArgument: If the model that the request names does not.
    """
    if not is_auto_language(request.source_language) or not _is_translation_task(request):
        return ResolvedRequest(request)
    model_name = _get_model_name(request)
    pairs = _list_language_pairs(models, model_name, request.target_language)
    source_codes = {get_language_code(pair.source) for pair in pairs}
    target_codes = {get_language_code(pair.target) for pair in pairs}
    if len(target_codes) == 1:
        [target_code] = target_codes
    else:
        target_code = get_language_code(request.target_language)
    is_html = isinstance(request, pb.TranslateRequest) and request.format == pb.FORMAT_HTML
    detected_code = detect_source_language(_get_texts(request), is_html, source_codes, target_code)

    resolved = type(request)()
    resolved.CopyFrom(request)
    resolved.source_language = ""
    if detected_code is None or not pairs:
        return ResolvedRequest(resolved)
    # A model's source language may have a region, as in "pt_BR".
    source_tags = [pair.source for pair in pairs if get_language_code(pair.source) == detected_code]
    if source_tags:
        resolved.source_language = detected_code if detected_code in source_tags else source_tags[0]
    elif detected_code not in target_codes and not _may_support_any_source(pairs, model_name):
        query = TaskQuery(detected_code, request.target_language)
        raise _create_unsupported_language_error(query, model_name, pairs)
    return ResolvedRequest(resolved, detected_code)


def can_resolve_model_quickly(
    request: pb.TranslateRequest | pb.ScoreRequest, models: ModelManager
) -> bool:
    """Return whether `request` needs neither language detection nor the loading of a model."""
    if is_auto_language(request.source_language):
        return False
    return models.are_candidate_models_loaded(request.model, parse_task_query(request))


def _is_translation_task(request: _TextRequest) -> bool:
    if isinstance(request, pb.CompareRequest):
        return True
    return request.task.strip().lower() in ("", TRANSLATE_TASK_NAME)


def _get_model_name(request: _TextRequest) -> str:
    """Return the named model, or "". For a comparison, it is that of the first arm to translate."""
    if isinstance(request, pb.CompareRequest):
        return next((arm.model for arm in request.arms if not arm.outputs), "")
    return request.model


def _get_texts(request: _TextRequest) -> Iterable[str]:
    if isinstance(request, pb.ScoreRequest):
        return (item.source for item in request.items)
    return request.texts


def _list_language_pairs(
    models: ModelManager, model_name: str, target_language: str
) -> list[LanguagePair]:
    """List the pairs that match `target_language`, of the named model or else of every model."""
    bundles = [models.registry.get_bundle(model_name)] if model_name else models.list_bundles()
    query = TaskQuery(target_language=target_language)
    return [
        pair
        for bundle in bundles
        for pair in bundle.manifest.languages
        if is_matching_pair(pair, query)
    ]


def _may_support_any_source(pairs: list[LanguagePair], model_name: str) -> bool:
    """Return whether a named model's source language is unstated, or cannot be identified."""
    return bool(model_name) and any(
        get_language_code(pair.source) not in get_identifiable_languages() for pair in pairs
    )


def _create_unsupported_language_error(
    query: TaskQuery, model_name: str, pairs: list[LanguagePair]
) -> InvalidArgument | UnknownModel:
    sources = ", ".join(sorted({pair.source for pair in pairs})[:MAX_LISTED_LANGUAGES])
    cause = f"the text was detected as {query.source_language!r}"
    if model_name:
        description = f"{cause}, and {model_name} does not support {query}; it reads {sources}"
        return InvalidArgument(description, "source_language")
    return UnknownModel(
        f"source_language: {cause}, and no model supports {query}; the models read {sources}"
    )
