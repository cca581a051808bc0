"""Converts the fields of request messages to internal types, and validates them."""

from functools import lru_cache
from typing import Any

from google.protobuf.json_format import ParseDict
from google.protobuf.message import Message
from pydantic import BaseModel, ValidationError

from dragoman.bundle.tasks import TaskQuery
from dragoman.decoding.params import DecodingParams, RankingParams
from dragoman.errors import InvalidArgument
from dragoman.text.preprocess.glossary import GlossaryTerm
from dragoman.text.preprocess.preprocessor import PreprocessOptions, SplittingMode
from dragoman.v1 import translation_pb2 as pb

MAX_PARSE_ERROR_CHARACTERS = 500
MAX_CACHED_DECODINGS = 256
MAX_CACHED_DECODING_BYTES = 256
SPLITTING_MODES: dict[int, SplittingMode] = {
    pb.SPLITTING_UNSPECIFIED: "sentences",
    pb.SPLITTING_SENTENCES: "sentences",
    pb.SPLITTING_WRAPPED: "wrapped",
    pb.SPLITTING_NONE: "none",
}


def parse_decoding(decoding: pb.Decoding) -> DecodingParams:
    """Validate `decoding`, and fill in its defaults. The params have the proto's field names.

    The result may be shared with other requests, so do not modify it.
    """
    may_draw_seed = decoding.WhichOneof("strategy") in ("sample", "mbr")
    if may_draw_seed or decoding.ByteSize() > MAX_CACHED_DECODING_BYTES:
        return _parse_params(DecodingParams, decoding, "decoding")
    return _parse_serialized_decoding(decoding.SerializeToString())


def parse_ranking(ranking: pb.Ranking) -> RankingParams:
    return _parse_params(RankingParams, ranking, "ranking")


def parse_task_query(request: pb.TranslateRequest | pb.ScoreRequest) -> TaskQuery:
    return TaskQuery(request.source_language, request.target_language, request.task)


def parse_preprocess_options(request: pb.TranslateRequest) -> PreprocessOptions:
    if request.format not in pb.Format.values():
        raise InvalidArgument(f"{request.format} is not a value of Format", "format")
    if request.splitting not in SPLITTING_MODES:
        raise InvalidArgument(f"{request.splitting} is not a value of Splitting", "splitting")
    terms = [GlossaryTerm(term.source, term.target) for term in request.glossary]
    is_html = request.format == pb.FORMAT_HTML
    return PreprocessOptions(request.raw, is_html, SPLITTING_MODES[request.splitting], terms)


def parse_json_message[MessageT: Message](fields: object, message_type: type[MessageT]) -> MessageT:
    """Build a message from decoded JSON, whose keys may be in snake_case or camelCase."""
    if not isinstance(fields, dict):
        raise InvalidArgument(f"a {message_type.DESCRIPTOR.name} must be a JSON object")
    try:
        return ParseDict(fields, message_type())
    except Exception as error:  # Usually a ParseError, but some keys cause other types.
        description = str(error)[:MAX_PARSE_ERROR_CHARACTERS]
        raise InvalidArgument(description.encode(errors="replace").decode()) from None


@lru_cache(MAX_CACHED_DECODINGS)
def _parse_serialized_decoding(content: bytes) -> DecodingParams:
    return _parse_params(DecodingParams, pb.Decoding.FromString(content), "decoding")


def _parse_params[Params: BaseModel](
    params_type: type[Params], message: Message, field: str
) -> Params:
    try:
        return params_type.model_validate(_get_present_fields(message))
    except ValidationError as error:
        raise InvalidArgument.from_validation_error(error, field) from None


def _get_present_fields(message: Message) -> dict[str, Any]:
    """Return the fields that are set, so that an omitted field differs from a zero."""
    return {
        field.name: _get_present_fields(value) if isinstance(value, Message) else value
        for field, value in message.ListFields()
    }
