"""Builds a TranslateResponse from translated segments."""

from dragoman.cancellation import raise_if_cancelled
from dragoman.pipeline.response_building import (
    convert_decoding,
    convert_flags,
    get_finish_reason,
    write_hypothesis,
    write_provenance,
)
from dragoman.pipeline.translate.decoding_pass import RetryMethod, TranslatedSegment
from dragoman.pipeline.translate.operation import TranslateOperation
from dragoman.pipeline.translate.retries import TranslatedParts
from dragoman.protocol.error_details import convert_error_to_proto
from dragoman.text.language_id.language_aware_preprocessor import PassThroughText
from dragoman.text.preprocess.segment import PreprocessedSegment
from dragoman.text.quality.flags import QualityFlag
from dragoman.v1 import translation_pb2 as pb

PROTO_RETRIES: dict[RetryMethod | None, pb.Retry.ValueType] = {
    None: pb.RETRY_UNSPECIFIED,
    RetryMethod.MASKED_FACTS: pb.RETRY_MASKED_FACTS,
    RetryMethod.WIDER_BEAM: pb.RETRY_WIDER_BEAM,
    RetryMethod.CLAUSES: pb.RETRY_CLAUSES,
}


def build_translate_response(
    operation: TranslateOperation, translations: list[TranslatedParts], is_brief: bool
) -> pb.TranslateResponse:
    """If `is_brief`, the response lists only flagged segments, and no hypotheses."""
    response = pb.TranslateResponse(
        decoding=convert_decoding(operation.decoding),
        approximate_scores=operation.job.model.has_approximate_scores,
        raw=operation.is_raw,
        brief=is_brief,
    )
    write_provenance(response, operation.job.model, operation.task)
    for index, parts in enumerate(translations):
        if index in operation.errors_by_text_index:
            response.translations.add(
                error=convert_error_to_proto(operation.errors_by_text_index[index])
            )
            continue
        translation = response.translations.add()
        _write_parts(translation, parts, is_brief, operation.output_options.with_alignment)
        _write_totals(translation, parts, operation)
    return response


def _write_parts(
    translation: pb.Translation, parts: TranslatedParts, is_brief: bool, with_alignment: bool
) -> None:
    """Write the text and the flags, and each segment with its span in that text."""
    texts = []
    flags: set[QualityFlag] = set()
    target_end = 0
    for part in parts:
        raise_if_cancelled()
        text = part if isinstance(part, str) else part.outputs[0].text
        texts.append(text)
        target_start = target_end
        target_end += len(text)
        if not isinstance(part, (TranslatedSegment, PassThroughText)):
            continue
        flags |= part.flags
        if is_brief and not part.flags:
            continue
        is_translated = isinstance(part, TranslatedSegment)
        messages = translation.segments if is_translated else translation.passed_through
        source_start, source_end = part.source_span
        messages.add(
            source_start=source_start,
            source_end=source_end,
            target_start=target_start,
            target_end=target_end,
            flags=convert_flags(part.flags),
            detected_language=part.detected_language,
        )
        if isinstance(part, TranslatedSegment) and not is_brief:
            _write_segment_details(translation.segments[-1], part, with_alignment)
    translation.text = "".join(texts)
    translation.flags.extend(convert_flags(flags))


def _write_totals(
    translation: pb.Translation, parts: TranslatedParts, operation: TranslateOperation
) -> None:
    if operation.is_raw:
        translation.raw = True
    log_probability = 0.0
    source_character_count = 0
    output_character_count = 0
    is_truncated = False
    for part in parts:
        if isinstance(part, TranslatedSegment):
            log_probability += part.decode_result.hypotheses[0].log_probability
            source_character_count += part.source_character_count
            output_character_count += part.output_character_count
            is_truncated |= QualityFlag.CUT_OFF in part.flags
    if not source_character_count:
        translation.finish_reason = pb.FINISH_REASON_NOTHING_TO_TRANSLATE
        return
    translation.finish_reason = get_finish_reason(is_truncated)
    translation.log_probability = log_probability
    translation.length_ratio = output_character_count / source_character_count
    if operation.job.model.has_approximate_scores:
        translation.approximate_scores = True


def _write_segment_details(
    message: pb.Segment, segment: TranslatedSegment, with_alignment: bool
) -> None:
    source = segment.source
    result = segment.decode_result
    message.source_length = len(source.tokens)
    message.max_length = segment.decode_request.max_length
    message.retry = PROTO_RETRIES[segment.retry_method]
    if result.is_proved_optimal is not None:
        message.proved_optimal = result.is_proved_optimal
        message.expansions = result.expansion_count or 0
    if isinstance(source, PreprocessedSegment) and source.differs_from_source:
        message.model_source = source.text
    for output, model_text in zip(segment.outputs, segment.model_texts, strict=True):
        hypothesis = message.hypotheses.add()
        write_hypothesis(hypothesis, output, with_alignment)
        if model_text != output.text:
            hypothesis.model_text = model_text
