"""The Score RPC's path: request message, `ScoreOperation`, response message."""

import time
from functools import partial

from dragoman.engine.job import SchedulingContext
from dragoman.pipeline.execution import PreparedRequest, RequestRunner, get_stage_size
from dragoman.pipeline.metrics import TrafficLabels
from dragoman.pipeline.models.auto_source import can_resolve_model_quickly, resolve_source_language
from dragoman.pipeline.pipeline import Pipeline
from dragoman.pipeline.request_parsing import parse_ranking, parse_task_query
from dragoman.pipeline.response_building import (
    convert_flags,
    write_hypothesis,
    write_provenance,
    write_timing,
)
from dragoman.pipeline.score.operation import (
    ScoreOperation,
    ScoringCandidate,
    ScoringItem,
    ScoringResult,
)
from dragoman.v1 import translation_pb2 as pb


async def handle_score(
    pipeline: Pipeline, request: pb.ScoreRequest, runner: RequestRunner, context: SchedulingContext
) -> pb.ScoreResponse:
    may_be_small = can_resolve_model_quickly(request, pipeline.models)
    size = get_stage_size(request.ByteSize(), may_be_small)
    prepared = await runner.run_stage(partial(PreparedScore, pipeline, request), size)
    return await prepared.run(pipeline.engine, runner, context)


class PreparedScore(PreparedRequest[pb.ScoreResponse]):
    def __init__(self, pipeline: Pipeline, request: pb.ScoreRequest) -> None:
        """Validate and tokenize `request`. Raises InvalidArgument or UnknownModel."""
        self._start_time = time.perf_counter()
        self._pipeline = pipeline
        models = pipeline.models
        request, self._detected_language = resolve_source_language(request, models)
        bundle, self._task = models.choose_model(request.model, parse_task_query(request))
        self._operation = ScoreOperation(
            items=[_parse_item(item) for item in request.items],
            ranking=parse_ranking(request.ranking),
            model=models.get_model(bundle),
            task=self._task,
            with_alignment=request.alignment,
            with_trace=request.trace,
        )
        super().__init__(self._operation.job)
        pipeline.response_size_limit.check_estimate(self.job)

    def build_response(self) -> pb.ScoreResponse:
        response = pb.ScoreResponse(
            ranking=pb.Ranking(**self._operation.ranking.model_dump()),
            detected_language=self._detected_language,
        )
        write_provenance(response, self.job.model, self._task)
        for result in self._operation.build_results():
            _write_scored_item(response.items.add(), result)
        write_timing(response.timing, self.job, self._start_time)
        self._pipeline.response_size_limit.check_messages(response)
        traffic = TrafficLabels("study")
        self._pipeline.metrics.record_timing(response.timing, response.model, "score", traffic)
        return response


def _parse_item(item: pb.ScoreItem) -> ScoringItem:
    candidates = [
        ScoringCandidate(
            text=candidate.text,
            tokens=list(candidate.token_ids),
            own_score=candidate.own_score if candidate.HasField("own_score") else None,
        )
        for candidate in item.candidates
    ]
    return ScoringItem(item.source, candidates)


def _write_scored_item(message: pb.ScoredItem, result: ScoringResult) -> None:
    message.order.extend(result.ranked_indices)
    message.flags.extend(convert_flags(result.flags))
    message.source_pieces.extend(result.source_pieces)
    for output in result.outputs:
        candidate = message.candidates.add()
        write_hypothesis(candidate, output)
        candidate.end_log_probabilities.extend(output.hypothesis.eos_log_probabilities)
        candidate.attention.extend(output.hypothesis.attention)
