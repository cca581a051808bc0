"""Evaluates one arm on a test set, for `dragoman evaluate`: metrics, perplexity and errors."""

import math
from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field

from dragoman.analysis.arms import ArmDescription, ArmRun, ModelArm, get_top_hypothesis
from dragoman.analysis.breakdowns import (
    BeamSizeMetrics,
    BeamSweepConfig,
    FailureRates,
    LengthBucketMetrics,
    LengthRatio,
    SentenceCount,
    compute_failure_rates,
    compute_length_breakdown,
    run_beam_sweep,
)
from dragoman.analysis.dataset import AnalysisDataset, LineNumber, gather_items
from dragoman.analysis.runner import AnalysisRunner, build_scoring_inputs
from dragoman.mt_metrics.bleu_chrf import CorpusMetrics, score_system
from dragoman.mt_metrics.bootstrap import Estimate
from dragoman.v1 import translation_pb2 as pb

MAX_EXAMPLES = 5
# Only a sample is scored, because scoring a sentence takes over half as long as translating it.
DEFAULT_SCORED_SENTENCE_COUNT = 1000
# With the approximate shortlist, an output's score is an estimate. The output is rescored exactly
# if the reference's score is within this factor of it.
RESCORE_MARGIN_FACTOR = 1.25
SCORE_TIE_TOLERANCE = 1e-4
MAX_LOG_PERPLEXITY = 700  # `math.exp` overflows above 709.


@dataclass(frozen=True)
class ExampleTranslation:
    line_number: LineNumber
    source: str
    output: str
    reference: str
    chrf: float


@dataclass(frozen=True)
class Perplexity:
    """The perplexity of the first reference set. Only `per_word` compares across tokenizers."""

    sentence_count: SentenceCount
    per_token: Annotated[float, Field(serialization_alias="per_piece")]
    per_word: float


@dataclass(frozen=True)
class ErrorCounts:
    """Sentence counts, by type of error.

    Attributes:
        search_errors: The model scores another translation above the output: the first reference,
            or the output of the sweep's widest beam.
        model_errors: Of the rest, the output differs from that reference.
        exact_matches: Of the rest, the output equals that reference.
    """

    search_errors: Annotated[int, Field(serialization_alias="search")]
    model_errors: Annotated[int, Field(serialization_alias="model")]
    exact_matches: Annotated[int, Field(serialization_alias="none")]

    @property
    def sentence_count(self) -> int:
        return self.search_errors + self.model_errors + self.exact_matches


@dataclass(frozen=True)
class WiderBeamResult:
    """The search errors that the sweep's widest beam reveals.

    Attributes:
        higher_score_count: The sentences for which that beam finds a higher-scoring output.
        higher_chrf_count: How many of those outputs also have a higher chrF.
    """

    beam_size: int
    sentence_count: SentenceCount
    higher_score_count: Annotated[int, Field(serialization_alias="scored_higher")]
    higher_chrf_count: Annotated[int, Field(serialization_alias="of_those_closer_to_reference")]


@dataclass(frozen=True)
class EvaluationResult:
    arm: ArmDescription
    sentence_count: SentenceCount
    bleu: float
    chrf: float
    bleu_interval: tuple[float, float] | None
    chrf_interval: tuple[float, float] | None
    bleu_signature: Annotated[str, Field(serialization_alias="signature")]
    chrf_signature: str
    sentences_per_second: float | None
    length_ratio: LengthRatio
    failure_rates: Annotated[FailureRates, Field(serialization_alias="rates")]
    by_length: list[LengthBucketMetrics]
    by_beam: list[BeamSizeMetrics]
    # These three describe the raw model, so they are None with the text layer.
    perplexity: Perplexity | None
    error_counts: Annotated[ErrorCounts | None, Field(serialization_alias="errors")]
    wider_beam: WiderBeamResult | None
    best_examples: Annotated[list[ExampleTranslation], Field(serialization_alias="best")]
    worst_examples: Annotated[list[ExampleTranslation], Field(serialization_alias="worst")]


def score_references(
    runner: AnalysisRunner,
    arm: ModelArm,
    dataset: AnalysisDataset,
    max_sentences: int = DEFAULT_SCORED_SENTENCE_COUNT,
) -> list[pb.Hypothesis]:
    """Score the first reference of each sentence in `dataset.sample_indices(max_sentences)`.

    Returns an empty list if `arm` uses the text layer.
    """
    if not arm.is_raw:
        return []
    sample = dataset.select_subset(dataset.sample_indices(max_sentences))
    inputs = build_scoring_inputs(sample, ([reference] for reference in sample.references[0]))
    scored_items = runner.score_candidates(arm, inputs, "scoring references")
    return [item.candidates[0] for item in scored_items]


def evaluate_run(
    runner: AnalysisRunner,
    arm: ModelArm,
    run: ArmRun,
    scores: CorpusMetrics,
    dataset: AnalysisDataset,
    scored_references: list[pb.Hypothesis],
    sweep_config: BeamSweepConfig,
) -> EvaluationResult:
    """Run the beam sweep and the error analysis of `run`, and collect the results.

    Args:
        runner: Sends the additional requests.
        arm: The arm of `run`.
        run: The arm's outputs on `dataset`.
        scores: The BLEU and chrF statistics of those outputs.
        dataset: The test set, which must have references.
        scored_references: The result of `score_references`. If it is empty, perplexity and the
            error analysis are skipped.
        sweep_config: The beam sizes to try, and on how many sentences.
    """
    by_beam, widest_beam_translations = run_beam_sweep(runner, run, dataset, sweep_config)
    perplexity = None
    error_counts = None
    wider_beam = None
    if scored_references:
        scored_indices = dataset.sample_indices(len(scored_references))
        references = gather_items(dataset.references[0], scored_indices)
        perplexity = _compute_perplexity(references, scored_references)
        references_by_index = dict(zip(scored_indices, scored_references, strict=True))
        improved_indices: list[int] = []
        if by_beam and by_beam[-1].beam_size > max(1, arm.decoding.beam.size):
            sweep_indices = dataset.sample_indices(sweep_config.max_sentences)
            wider_beam, improved_sweep_indices = _compare_with_wider_beam(
                runner,
                arm,
                dataset.select_subset(sweep_indices),
                translations=gather_items(run.translations, sweep_indices),
                wider_translations=widest_beam_translations,
                beam_size=by_beam[-1].beam_size,
            )
            improved_indices = gather_items(sweep_indices, improved_sweep_indices)
            # The error counts cover every sentence of the sweep.
            extra_indices = [index for index in sweep_indices if index not in references_by_index]
            extra_references = score_references(
                runner, arm, dataset.select_subset(extra_indices), len(extra_indices)
            )
            references_by_index.update(zip(extra_indices, extra_references, strict=True))
        error_counts = _count_errors(
            runner, arm, run, dataset, references_by_index, known_error_indices=improved_indices
        )
    examples = _sort_examples(run, scores, dataset)
    # A small dataset is split in half, so that no example is in both lists.
    best_count = min(MAX_EXAMPLES, len(examples) // 2)
    worst_count = min(MAX_EXAMPLES, math.ceil(len(examples) / 2))
    bleu_signature, chrf_signature = scores.signatures
    return EvaluationResult(
        arm=arm.description,
        sentence_count=len(dataset),
        bleu=scores.bleu.corpus_score.value,
        chrf=scores.chrf.corpus_score.value,
        bleu_interval=_get_interval(scores.bleu.corpus_score.estimate),
        chrf_interval=_get_interval(scores.chrf.corpus_score.estimate),
        bleu_signature=bleu_signature,
        chrf_signature=chrf_signature,
        sentences_per_second=run.sentences_per_second,
        length_ratio=scores.length_ratio,
        failure_rates=compute_failure_rates(run.translations),
        by_length=compute_length_breakdown(scores, dataset),
        by_beam=by_beam,
        perplexity=perplexity,
        error_counts=error_counts,
        wider_beam=wider_beam,
        best_examples=examples[::-1][:best_count],
        worst_examples=examples[:worst_count],
    )


def _compute_perplexity(
    references: list[str], scored_references: list[pb.Hypothesis]
) -> Perplexity:
    total_loss = -sum(reference.log_probability for reference in scored_references)
    token_count = sum(len(reference.pieces) for reference in scored_references)
    word_count = sum(len(reference.split()) + 1 for reference in references)  # EOS is one word.
    return Perplexity(
        sentence_count=len(references),
        per_token=math.exp(min(total_loss / token_count, MAX_LOG_PERPLEXITY)),
        per_word=math.exp(min(total_loss / word_count, MAX_LOG_PERPLEXITY)),
    )


def _count_errors(
    runner: AnalysisRunner,
    arm: ModelArm,
    run: ArmRun,
    dataset: AnalysisDataset,
    scored_references: dict[int, pb.Hypothesis],
    known_error_indices: list[int],
) -> ErrorCounts:
    """Classify the sentences of `dataset` whose indices are the keys of `scored_references`.

    Those in `known_error_indices` are search errors, whatever their references score.
    """
    indices = sorted(scored_references.keys() - known_error_indices)
    outputs = {index: get_top_hypothesis(run.translations[index]) for index in indices}
    reference_scores = {
        index: arm.compute_ranking_score(scored_references[index]) for index in indices
    }
    mismatch_indices = [
        index
        for index in indices
        if dataset.references[0][index].split() != outputs[index].text.split()
    ]
    # Scores are negative, so the factor lowers the threshold.
    close_indices = [
        index
        for index in mismatch_indices
        if reference_scores[index]
        > RESCORE_MARGIN_FACTOR * arm.compute_ranking_score(outputs[index])
    ]
    close_outputs = [outputs[index] for index in close_indices]
    if arm.dry_run_response.approximate_scores:
        candidates = [[output] for output in close_outputs]
        inputs = build_scoring_inputs(dataset.select_subset(close_indices), candidates)
        scored_items = runner.score_candidates(arm, inputs, "rescoring outputs")
        close_outputs = [item.candidates[0] for item in scored_items]
    search_error_count = sum(
        reference_scores[index] > arm.compute_ranking_score(output) + SCORE_TIE_TOLERANCE
        for index, output in zip(close_indices, close_outputs, strict=True)
    )
    return ErrorCounts(
        search_errors=search_error_count + len(known_error_indices),
        model_errors=len(mismatch_indices) - search_error_count,
        exact_matches=len(indices) - len(mismatch_indices),
    )


def _compare_with_wider_beam(
    runner: AnalysisRunner,
    arm: ModelArm,
    dataset: AnalysisDataset,
    translations: list[pb.Translation],
    wider_translations: list[pb.Translation],
    beam_size: int,
) -> tuple[WiderBeamResult, list[int]]:
    """Find the `wider_translations` that beat the arm's `translations`, on exact scores.

    Returns:
        Their counts, and their indices in `dataset`.
    """
    changed_indices = [
        index
        for index in range(len(dataset))
        if translations[index].text != wider_translations[index].text
    ]
    candidate_pairs = [
        [get_top_hypothesis(translations[index]), get_top_hypothesis(wider_translations[index])]
        for index in changed_indices
    ]
    inputs = build_scoring_inputs(dataset.select_subset(changed_indices), candidate_pairs)
    scored_items = runner.score_candidates(arm, inputs, "scoring the wider beam")
    improved_indices = []
    for index, item in zip(changed_indices, scored_items, strict=True):
        score, wider_score = map(arm.compute_ranking_score, item.candidates)
        if wider_score > score + SCORE_TIE_TOLERANCE:
            improved_indices.append(index)

    higher_chrf_count = 0
    if improved_indices:
        references = dataset.select_subset(improved_indices).references
        outputs = [translations[index].text for index in improved_indices]
        wider_outputs = [wider_translations[index].text for index in improved_indices]
        chrf = score_system(outputs, references, arm.target_language).chrf
        wider_chrf = score_system(wider_outputs, references, arm.target_language).chrf
        higher_chrf_count = int(np.sum(wider_chrf.sentence_scores > chrf.sentence_scores))
    result = WiderBeamResult(
        beam_size=beam_size,
        sentence_count=len(dataset),
        higher_score_count=len(improved_indices),
        higher_chrf_count=higher_chrf_count,
    )
    return result, improved_indices


def _sort_examples(
    run: ArmRun, scores: CorpusMetrics, dataset: AnalysisDataset
) -> list[ExampleTranslation]:
    """Return every sentence in ascending order of chrF, and then of source length."""
    examples = [
        ExampleTranslation(
            line_number=dataset.line_numbers[index],
            source=dataset.sources[index],
            output=run.outputs[index],
            reference=dataset.references[0][index],
            chrf=chrf,
        )
        for index, chrf in enumerate(scores.chrf.sentence_scores.tolist())
    ]
    return sorted(examples, key=lambda example: (example.chrf, len(example.source)))


def _get_interval(estimate: Estimate) -> tuple[float, float] | None:
    if estimate.low is None or estimate.high is None:
        return None
    return estimate.low, estimate.high
