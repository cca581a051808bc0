"""The Compare RPC: translates the same texts with several arms, and ranks them by BLEU."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from dragoman.bundle.tasks import TaskQuery, resolve_query_languages
from dragoman.config.limits import (
    MAX_ARM_NAME_CHARACTERS,
    MAX_ARMS,
    MAX_EVALUATED_CHARACTERS,
    MAX_RAW_TEXT_CHARACTERS,
    MAX_TEXT_HYPOTHESES_PER_REQUEST,
)
from dragoman.engine.job import SchedulingContext
from dragoman.errors import InvalidArgument, UnknownModel
from dragoman.pipeline.execution import RequestRunner, get_stage_size
from dragoman.pipeline.models.auto_source import resolve_source_language
from dragoman.pipeline.models.model_manager import ModelManager
from dragoman.pipeline.models.routing import describe_ambiguity
from dragoman.pipeline.pipeline import Pipeline
from dragoman.pipeline.request_parsing import parse_decoding
from dragoman.pipeline.translate.decode_requests import check_decoding_is_supported
from dragoman.pipeline.translate.handler import handle_translate
from dragoman.protocol.formatting import build_arm_names
from dragoman.v1 import translation_pb2 as pb

if TYPE_CHECKING:
    from dragoman.mt_metrics.bootstrap import Estimate
    from dragoman.mt_metrics.system_ranking import SystemRanking

RANKING_COST_FACTOR = 2  # BLEU and chrF take about twice as long per byte as preprocessing.


async def handle_compare(
    pipeline: Pipeline,
    request: pb.CompareRequest,
    runner: RequestRunner,
    context: SchedulingContext,
) -> pb.CompareResponse:
    """Validate all arms, translate with one after another, and combine their responses."""
    size = get_stage_size(request.ByteSize())
    operation = await runner.run_stage(partial(CompareOperation, request, pipeline.models), size)
    arm_responses: list[pb.TranslateResponse] = []
    for arm_request in operation.arm_requests:
        arm_responses.append(await handle_translate(pipeline, arm_request, runner, context))
        pipeline.response_size_limit.check_messages(*arm_responses)
    size = get_stage_size(operation.estimate_response_cost_bytes())
    response = await runner.run_stage(partial(operation.build_response, arm_responses), size)
    pipeline.response_size_limit.check_messages(response)
    return response


class CompareOperation:
    """A validated comparison.

    Attributes:
        arm_requests: A request for each arm that has a model, and not its own `outputs`.
    """

    def __init__(self, request: pb.CompareRequest, models: ModelManager) -> None:
        _check_request(request)
        self._request, self._detected_language = resolve_source_language(request, models)
        self._models = models
        self._query = TaskQuery(self._request.source_language, self._request.target_language)
        self._arms = list(request.arms) or self._build_default_arms()
        self.arm_requests: list[pb.TranslateRequest] = []
        for index, arm in enumerate(self._arms):
            if arm.outputs:
                continue
            try:
                self.arm_requests.append(self._build_arm_request(arm))
            except InvalidArgument as error:
                raise error.add_field_prefix(f"arms[{index}]") from None
            except UnknownModel as error:
                raise UnknownModel(f"arms[{index}]: {error}") from None

    def estimate_response_cost_bytes(self) -> int:
        """Return the size of a text whose preprocessing takes as long as `build_response`."""
        system_count = len(self._arms) + 1  # The copy of the source is scored too.
        cost_factor = RANKING_COST_FACTOR if self._request.references else 1
        return cost_factor * system_count * self._request.ByteSize()

    def build_response(self, arm_responses: Sequence[pb.TranslateResponse]) -> pb.CompareResponse:
        """Combine the responses to `arm_requests`, and rank the arms if there are references."""
        response = pb.CompareResponse(detected_language=self._detected_language)
        remaining_responses = iter(arm_responses)
        resolved_arms = []
        outputs = []
        for arm in self._arms:
            result = response.arms.add(response=None if arm.outputs else next(remaining_responses))
            resolved_arms.append(
                pb.Arm(
                    name=arm.name, model=result.response.model, decoding=result.response.decoding
                )
            )
            translated_texts = [translation.text for translation in result.response.translations]
            outputs.append(list(arm.outputs) or translated_texts)
        names = build_arm_names(resolved_arms)
        for result, name in zip(response.arms, names, strict=True):
            result.name = name
        if self._request.references:
            response.judgement.CopyFrom(_convert_ranking(self._rank_arms(names, outputs)))
        return response

    def _build_default_arms(self) -> list[pb.Arm]:
        """Return an arm for each model that has the language pair, oldest architecture first."""
        route = self._models.router.find_route(self._query)
        choices = [route.choice] if route.choice else route.candidates
        # Every model with the pair gets an arm, so only the pair has to be unambiguous.
        queries = {resolve_query_languages(choice.bundle, self._query) for choice in choices}
        if len(queries) > 1:
            raise InvalidArgument(describe_ambiguity(route))
        [self._query] = queries
        bundles = self._models.list_bundles_by_architecture_age(self._query)
        return [pb.Arm(model=bundle.name) for bundle in bundles[:MAX_ARMS]]

    def _build_arm_request(self, arm: pb.Arm) -> pb.TranslateRequest:
        request = self._request
        bundle, task = self._models.choose_model(arm.model, self._query)
        check_decoding_is_supported(bundle, task, parse_decoding(arm.decoding))
        self._query = resolve_query_languages(bundle, self._query)
        return pb.TranslateRequest(
            texts=request.texts,
            model=bundle.name,
            decoding=arm.decoding,
            source_language=self._query.source_language,
            target_language=self._query.target_language,
            raw=request.raw,
            token_scores=request.token_scores,
            alignment=request.alignment and bundle.manifest.has_attention,
            study=True,
        )

    def _rank_arms(self, names: list[str], outputs: list[list[str]]) -> SystemRanking:
        # Imported late, as most servers never need sacreBLEU.
        from dragoman.mt_metrics.bleu_chrf import score_systems
        from dragoman.mt_metrics.system_ranking import rank_systems

        copy_baseline = list(self._request.texts)
        reference_sets = [list(self._request.references)]
        *arm_scores, baseline_scores = score_systems(
            [*outputs, copy_baseline], reference_sets, self._query.target_language
        )
        return rank_systems(dict(zip(names, arm_scores, strict=True)), baseline_scores)


def _convert_ranking(ranking: SystemRanking) -> pb.Judgement:
    standings = [
        pb.Standing(
            arm=system.arm,
            bleu=_convert_estimate(system.bleu),
            chrf=_convert_estimate(system.chrf),
            bleu_gain=_convert_estimate(system.bleu_delta),
            chrf_gain=_convert_estimate(system.chrf_delta),
        )
        for system in ranking.systems
    ]
    return pb.Judgement(
        standings=standings,
        signature=ranking.bleu_signature,
        chrf_signature=ranking.chrf_signature,
        winner=ranking.winner or "",
        verdict=ranking.verdict,
    )


def _convert_estimate(estimate: Estimate | None) -> pb.Estimate | None:
    if estimate is None:
        return None
    return pb.Estimate(
        value=estimate.value, low=estimate.low, high=estimate.high, p_value=estimate.p_value
    )


def _check_request(request: pb.CompareRequest) -> None:
    text_count = len(request.texts)
    if len(request.arms) > MAX_ARMS:
        raise InvalidArgument(f"a request may have {MAX_ARMS}, not {len(request.arms)}", "arms")
    if text_count > MAX_TEXT_HYPOTHESES_PER_REQUEST:
        description = (
            f"a request may have {MAX_TEXT_HYPOTHESES_PER_REQUEST} texts, not {text_count}"
        )
        raise InvalidArgument(description, "texts")
    texts_by_field = {"texts": request.texts, "references": request.references}
    for index, arm in enumerate(request.arms):
        _check_arm(arm, f"arms[{index}]")
        texts_by_field[f"arms[{index}].outputs"] = arm.outputs
    for field, texts in texts_by_field.items():
        if len(texts) not in (0, text_count):
            raise InvalidArgument(
                f"has {len(texts)} entries, and must have 0 or one per text ({text_count})", field
            )
        if request.references:
            _check_evaluated_size(texts, field)


def _check_arm(arm: pb.Arm, field: str) -> None:
    if len(arm.name) > MAX_ARM_NAME_CHARACTERS:
        raise InvalidArgument(f"may have {MAX_ARM_NAME_CHARACTERS} characters", f"{field}.name")
    if arm.outputs and (arm.model or arm.decoding.ByteSize() or not arm.name):
        raise InvalidArgument(
            "an arm with outputs must have a name, and no model or decoding", f"{field}.outputs"
        )


def _check_evaluated_size(texts: Sequence[str], field: str) -> None:
    lengths = [len(text) for text in texts]
    if max(lengths, default=0) > MAX_RAW_TEXT_CHARACTERS or sum(lengths) > MAX_EVALUATED_CHARACTERS:
        raise InvalidArgument(
            f"with references, they may have {MAX_RAW_TEXT_CHARACTERS} characters each and "
            f"{MAX_EVALUATED_CHARACTERS} in all; `dragoman compare` takes larger sets",
            field,
        )
