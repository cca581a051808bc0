"""Runs the five diagnostic checks on a dataset, and aggregates the root causes."""

from collections import Counter
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from dragoman.analysis.arms import ArmDescription, ModelArm, get_top_hypothesis
from dragoman.analysis.dataset import AnalysisDataset, LineNumber
from dragoman.analysis.diagnosis.attribution import Attribution, compute_attributions
from dragoman.analysis.diagnosis.coverage import CoverageResult, check_coverage
from dragoman.analysis.diagnosis.prefix_recovery import PrefixRecoveryResult, check_prefix_recovery
from dragoman.analysis.diagnosis.root_cause import (
    ERROR_CAUSES,
    RootCause,
    find_root_cause,
    select_relevant_alternatives,
)
from dragoman.analysis.diagnosis.search_errors import (
    OUTPUT_LABEL,
    AlternativeHypothesis,
    find_alternatives,
)
from dragoman.analysis.diagnosis.slices import SliceResult, assign_slices, check_slices
from dragoman.analysis.diagnosis.split_source import SplitSourceResult, check_split_source
from dragoman.analysis.diagnosis.termination import TerminationResult, check_termination
from dragoman.analysis.runner import AnalysisRunner
from dragoman.mt_metrics.bleu_chrf import score_system


@dataclass(frozen=True)
class SentenceDiagnosis:
    """One sentence's root cause, and the results of the checks that it was derived from."""

    line_number: LineNumber
    source: str
    output: str
    reference: str | None
    cause: RootCause
    reason: str
    coverage: CoverageResult
    alternatives: Annotated[list[AlternativeHypothesis], Field(serialization_alias="rivals")]
    recovery: PrefixRecoveryResult | None
    slices: list[str]
    split_source: Annotated[SplitSourceResult | None, Field(serialization_alias="halves")]
    termination: Annotated[TerminationResult, Field(serialization_alias="stopping")]


@dataclass(frozen=True)
class DiagnosisResult:
    """The diagnosis of a dataset.

    Attributes:
        cause: The most common cause, which is `RootCause.NONE` only if no sentence has an error.
        cause_counts: The number of sentences with each cause.
    """

    arm: ArmDescription
    cause: RootCause
    verdict: str
    cause_counts: Annotated[dict[str, int], Field(serialization_alias="causes")]
    slices: list[SliceResult]
    sentences: list[SentenceDiagnosis]


def diagnose_arm(
    runner: AnalysisRunner, arm: ModelArm, dataset: AnalysisDataset
) -> tuple[DiagnosisResult, list[Attribution]]:
    """Translate `dataset` with `arm`, and find the root cause of each output's errors.

    `arm` must be raw, and no source may be blank.

    Returns:
        The diagnosis, and each sentence's attribution, for heatmaps.
    """
    run = runner.run_arm(arm, dataset)
    hypotheses = [get_top_hypothesis(translation) for translation in run.translations]
    attributions = compute_attributions(runner, arm, dataset, hypotheses)
    coverages = [check_coverage(attribution, arm.source_language) for attribution in attributions]
    alternatives = find_alternatives(runner, arm, dataset, run.translations, attributions)
    recoveries = check_prefix_recovery(runner, arm, dataset, run.outputs)
    scored_outputs = [by_label[OUTPUT_LABEL] for by_label in alternatives]
    split_sources = check_split_source(runner, arm, dataset, scored_outputs)
    terminations = [
        check_termination(attribution, by_label, arm.source_language)
        for attribution, by_label in zip(attributions, alternatives, strict=True)
    ]
    relevant_alternatives = list(
        map(select_relevant_alternatives, coverages, alternatives, terminations, strict=True)
    )
    omissions = _find_omissions(runner, arm, dataset, relevant_alternatives)

    sentences = []
    for index, source in enumerate(dataset.sources):
        reference = dataset.get_first_reference(index)
        cause, reason = find_root_cause(
            coverage=coverages[index],
            alternatives=alternatives[index],
            recovery=recoveries[index],
            split_source=split_sources[index],
            termination=terminations[index],
            omissions_by_label=omissions[index],
            is_constrained=arm.is_constrained,
        )
        sentences.append(
            SentenceDiagnosis(
                line_number=dataset.line_numbers[index],
                source=source,
                output=run.outputs[index],
                reference=reference,
                cause=cause,
                reason=reason,
                coverage=coverages[index],
                alternatives=list(alternatives[index].values()),
                recovery=recoveries[index],
                slices=assign_slices(attributions[index], reference, arm.source_language),
                split_source=split_sources[index],
                termination=terminations[index],
            )
        )
    return _aggregate_diagnoses(arm, dataset, sentences), attributions


def _find_omissions(
    runner: AnalysisRunner,
    arm: ModelArm,
    dataset: AnalysisDataset,
    alternatives_by_sentence: list[list[AlternativeHypothesis]],
) -> list[dict[str, list[str]]]:
    """Return, for each sentence, the source words that each alternative omits, by its label."""
    sentence_indices = []
    texts = []
    labels = []
    for index, alternatives in enumerate(alternatives_by_sentence):
        for alternative in alternatives:
            sentence_indices.append(index)
            texts.append(alternative.text)
            labels.append(alternative.label)
    attributions = compute_attributions(runner, arm, dataset.select_subset(sentence_indices), texts)
    omissions: list[dict[str, list[str]]] = [{} for _ in alternatives_by_sentence]
    for index, label, attribution in zip(sentence_indices, labels, attributions, strict=True):
        omissions[index][label] = check_coverage(attribution, arm.source_language).omitted
    return omissions


def _aggregate_diagnoses(
    arm: ModelArm, dataset: AnalysisDataset, sentences: list[SentenceDiagnosis]
) -> DiagnosisResult:
    scores = None
    if dataset.references:
        outputs = [sentence.output for sentence in sentences]
        scores = score_system(outputs, dataset.references, arm.target_language)
    slices = check_slices(
        slices_by_sentence=[sentence.slices for sentence in sentences],
        has_error=[sentence.cause != RootCause.NONE for sentence in sentences],
        scores=scores,
    )
    counts = Counter(sentence.cause for sentence in sentences)
    observed_causes = [cause for cause in ERROR_CAUSES if counts[cause]]
    main_cause = max(observed_causes, key=lambda cause: counts[cause], default=RootCause.NONE)
    return DiagnosisResult(
        arm=arm.description,
        cause=main_cause,
        verdict=_format_verdict(arm.name, main_cause, sentences),
        cause_counts={cause.value: counts[cause] for cause in RootCause},
        slices=slices,
        sentences=sentences,
    )


def _format_verdict(arm_name: str, cause: RootCause, sentences: list[SentenceDiagnosis]) -> str:
    headline = "No cause found" if cause == RootCause.NONE else f"Likely cause: the {cause}"
    if len(sentences) == 1:
        return f"{headline}, for {arm_name}. {sentences[0].reason}"
    causes: list[RootCause] = [sentence.cause for sentence in sentences]
    error_count = len(causes) - causes.count(RootCause.NONE)
    detail = f", and the {cause} explains {causes.count(cause)} of those" if error_count else ""
    return (
        f"{headline}. The checks find an error in {error_count} of the {len(sentences)} outputs "
        f"of {arm_name}{detail}."
    )
