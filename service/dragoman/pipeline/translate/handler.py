"""The Translate RPC's path: request message, `TranslateOperation`, response message."""

import time
from functools import partial

from dragoman.engine.job import Job, SchedulingContext
from dragoman.errors import InvalidArgument
from dragoman.pipeline.execution import PreparedRequest, RequestRunner, StageSize, get_stage_size
from dragoman.pipeline.experiments.experiment import Assignment
from dragoman.pipeline.metrics import TrafficLabels
from dragoman.pipeline.models.auto_source import can_resolve_model_quickly, resolve_source_language
from dragoman.pipeline.models.model_manager import ModelManager
from dragoman.pipeline.pipeline import Pipeline
from dragoman.pipeline.request_parsing import (
    parse_decoding,
    parse_preprocess_options,
    parse_task_query,
)
from dragoman.pipeline.response_building import write_timing
from dragoman.pipeline.translate.decode_requests import OutputOptions
from dragoman.pipeline.translate.decoding_pass import TranslatedSegment
from dragoman.pipeline.translate.operation import TranslateOperation
from dragoman.pipeline.translate.response import build_translate_response
from dragoman.text.language_id.language_aware_preprocessor import PassThroughText
from dragoman.v1 import translation_pb2 as pb

DEFAULT_OPTIONS = OutputOptions()


async def handle_translate(
    pipeline: Pipeline,
    request: pb.TranslateRequest,
    runner: RequestRunner,
    context: SchedulingContext,
) -> pb.TranslateResponse:
    size = get_preprocess_size(pipeline, request)
    prepared = await runner.run_stage(partial(preprocess_request, pipeline, request), size)
    return await prepared.run(pipeline.engine, runner, context)


def get_preprocess_size(pipeline: Pipeline, request: pb.TranslateRequest) -> StageSize:
    """Return the `StageSize` of `preprocess_request`."""
    has_constraints = request.decoding.HasField("constraints")  # They are slow to compile.
    may_be_small = not has_constraints and can_resolve_model_quickly(request, pipeline.models)
    return get_stage_size(request.ByteSize(), may_be_small)


def preprocess_request(
    pipeline: Pipeline, request: pb.TranslateRequest, options: OutputOptions = DEFAULT_OPTIONS
) -> PreparedTranslation:
    """Resolve the request's source language and experiment arm, and preprocess its texts."""
    models, experiments = pipeline.snapshot
    request, detected_language = resolve_source_language(request, models)
    assignment = experiments.assign_request(request)
    if assignment:
        pipeline.experiment_metrics.record_request(assignment)
    return PreparedTranslation(pipeline, models, request, options, assignment, detected_language)


class PreparedTranslation(PreparedRequest[pb.TranslateResponse]):
    def __init__(
        self,
        pipeline: Pipeline,
        models: ModelManager,
        request: pb.TranslateRequest,
        options: OutputOptions = DEFAULT_OPTIONS,
        assignment: Assignment | None = None,
        detected_language: str | None = None,
    ) -> None:
        """Validate `request`, and preprocess its texts.

        Args:
            pipeline: Provides the engine and the metrics.
            models: Those in service when the request arrived, or those being warmed up.
            request: Its `source_language` must not be "auto".
            options: A stream's options. `request` overrides token scores and alignment.
            assignment: The experiment arm that chooses the model and the search, if any.
            detected_language: To report in the response.

        Raises:
            InvalidArgument: If a field is invalid, or exceeds a limit.
            UnknownModel: If no model fits the request.
        """
        self._start_time = time.perf_counter()
        self._pipeline = pipeline
        self._models = models
        self._request = request
        self._assignment = assignment
        self._detected_language = detected_language
        if assignment:
            request = assignment.build_arm_request(request)
        bundle, task = models.choose_model(request.model, parse_task_query(request))
        decoding = parse_decoding(request.decoding)
        self._is_brief = request.brief
        self._needs_hypotheses = (
            decoding.returned_hypothesis_count > 1 or request.token_scores or request.alignment
        )
        if self._is_brief and self._needs_hypotheses:
            raise InvalidArgument(
                "cannot be combined with token_scores, alignment or more than one hypothesis",
                "brief",
            )
        # MAP search is used for model analysis, so it counts as study traffic, which alerts ignore.
        self._traffic = TrafficLabels.from_assignment(
            assignment, is_study=request.study or decoding.is_map_search
        )
        self.operation = TranslateOperation(
            texts=request.texts,
            preprocess_options=parse_preprocess_options(request),
            model=models.get_model(bundle),
            task=task,
            decoding=decoding,
            output_options=options._replace(
                with_token_scores=request.token_scores, with_alignment=request.alignment
            ),
            admission=pipeline.engine.admission,
        )
        super().__init__(self.operation.job)
        pipeline.response_size_limit.check_estimate(
            self.job, decoding.returned_hypothesis_count, self._needs_hypotheses
        )

    def prepare_retry_job(self) -> Job | None:
        return self.operation.prepare_retry_job()

    def build_response(self) -> pb.TranslateResponse:
        metrics = self._pipeline.metrics
        size_limit = self._pipeline.response_size_limit
        translations = self.operation.build_translations()
        parts = [part for translation in translations for part in translation]
        segments = [part for part in parts if isinstance(part, TranslatedSegment)]
        pass_through_segments = [part for part in parts if isinstance(part, PassThroughText)]
        metrics.record_segments(self.operation, self._traffic, segments, pass_through_segments)

        response = build_translate_response(self.operation, translations, self._is_brief)
        if not self._needs_hypotheses and not size_limit.can_send(response):
            response = build_translate_response(self.operation, translations, is_brief=True)
        if self._detected_language:
            response.detected_language = self._detected_language
        if self._assignment:
            response.assignment.CopyFrom(self._assignment.to_proto())
        write_timing(response.timing, self.job, self._start_time)
        size_limit.check_messages(response)

        strategy_name = self.operation.decoding.strategy_name
        metrics.record_timing(response.timing, response.model, strategy_name, self._traffic)
        if self._assignment:
            seconds = response.timing.total_seconds
            self._pipeline.experiment_metrics.record_response(self._assignment, segments, seconds)
            self._submit_shadow_requests(self._assignment)
        return response

    def _submit_shadow_requests(self, assignment: Assignment) -> None:
        pipeline = self._pipeline
        for shadow in assignment.list_shadow_assignments():
            assert pipeline.shadow_runner
            prepare = partial(
                PreparedTranslation, pipeline, self._models, self._request, assignment=shadow
            )
            on_drop = partial(pipeline.experiment_metrics.record_dropped_shadow, shadow)
            pipeline.shadow_runner.submit(self._request.ByteSize(), prepare, on_drop)
