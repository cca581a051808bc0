"""Converts internal types to the message parts that the responses of several RPCs share."""

import time
from collections.abc import Collection

from dragoman.bundle.tasks import ModelTask
from dragoman.decoding.params import DecodingParams
from dragoman.engine.job import Job
from dragoman.runtime.model import LoadedModel
from dragoman.text.quality.flags import QualityFlag
from dragoman.text.tokenization import DetokenizedOutput
from dragoman.v1 import translation_pb2 as pb

# A member of QualityFlag with no counterpart in the proto fails here, on import.
PROTO_FLAGS = {flag: pb.Flag.Value(f"FLAG_{flag.name}") for flag in QualityFlag}


def convert_decoding(decoding: DecodingParams) -> pb.Decoding:
    return pb.Decoding(**decoding.model_dump(exclude_none=True))


def convert_flags(flags: Collection[QualityFlag]) -> list[pb.Flag.ValueType]:
    return sorted(PROTO_FLAGS[flag] for flag in flags)


def get_finish_reason(is_truncated: bool) -> pb.FinishReason.ValueType:
    return pb.FINISH_REASON_MAX_LENGTH if is_truncated else pb.FINISH_REASON_END


def write_provenance(
    response: pb.TranslateResponse | pb.ScoreResponse, model: LoadedModel, task: ModelTask
) -> None:
    """Set the fields of `response` that say which model produced it, where, and for which task."""
    response.model = model.bundle.name
    response.weights_sha256 = model.bundle.weights_sha256
    response.precision = model.device_config.precision
    response.device = model.device_config.device
    response.task = task.name
    if task.language_pair:
        response.source_language = task.language_pair.source
        response.target_language = task.language_pair.target


def write_timing(timing: pb.Timing, job: Job, start_time: float) -> None:
    """Fill in `timing` for a request that began at `start_time`, by `time.perf_counter`."""
    timing.queue_seconds = job.queue_seconds
    timing.total_seconds = time.perf_counter() - start_time


def write_hypothesis(
    message: pb.Hypothesis, output: DetokenizedOutput, with_alignment: bool = True
) -> None:
    hypothesis = output.hypothesis
    message.text = output.text
    message.log_probability = hypothesis.log_probability
    message.score = hypothesis.score
    message.finish_reason = get_finish_reason(hypothesis.is_truncated)
    message.token_ids.extend(hypothesis.tokens)
    message.pieces.extend(output.pieces)
    message.token_log_probabilities.extend(hypothesis.token_log_probabilities)
    message.unmet_constraints.extend(hypothesis.unmet_constraints)
    if not with_alignment:
        return
    for (source_start, source_end), (target_start, target_end), weight in output.alignment_links:
        message.alignment.add(
            source_start=source_start,
            source_end=source_end,
            target_start=target_start,
            target_end=target_end,
            weight=weight,
        )
