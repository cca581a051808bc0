"""The search error check: other searches' outputs and the reference, rescored like the arm's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from dragoman.analysis.arms import ModelArm, get_top_hypothesis
from dragoman.analysis.dataset import AnalysisDataset
from dragoman.analysis.diagnosis.attribution import Attribution
from dragoman.analysis.runner import AnalysisRunner, build_scoring_inputs
from dragoman.mt_metrics.bleu_chrf import score_system
from dragoman.protocol.formatting import format_flag
from dragoman.v1 import translation_pb2 as pb

OUTPUT_LABEL = "output"
CONSTRAINED_LABEL = "constrained"
REFERENCE_LABEL = "reference"
EMPTY_LABEL = "empty"
WIDE_BEAM_SIZE = 16
MAX_EXACT_EXPANSIONS = 2000
# The constrained search must generate this many tokens per source token, with no repeated n-gram.
CONSTRAINED_MIN_LENGTH_RATIO = 0.9
CONSTRAINED_NO_REPEAT_NGRAM_SIZE = 3


@dataclass(frozen=True)
class AlternativeHypothesis:
    """A candidate translation, rescored by the arm's model.

    Attributes:
        label: The search that found it, such as "greedy", or one of the `*_LABEL` constants.
        token_count: Its length without EOS.
        score: The score that the arm's search maximizes.
        chrf: None without a reference.
    """

    label: Annotated[str, Field(serialization_alias="found_by")]
    text: str
    token_count: Annotated[int, Field(serialization_alias="pieces")]
    log_probability: float
    score: float
    chrf: float | None
    flags: list[str]


def find_alternatives(
    runner: AnalysisRunner,
    arm: ModelArm,
    dataset: AnalysisDataset,
    outputs: list[pb.Translation],
    attributions: list[Attribution],
) -> list[dict[str, AlternativeHypothesis]]:
    """Run five other searches, and rescore their results, the reference and the empty output.

    Returns:
        For each sentence, its alternatives by label. The first is the arm's, from `outputs`.
    """
    translations_by_label = {OUTPUT_LABEL: outputs}
    translations_by_label |= _run_other_searches(runner, arm, dataset, attributions)
    candidates_by_label: dict[str, Sequence[str | pb.Hypothesis]] = {
        label: [get_top_hypothesis(translation) for translation in translations]
        for label, translations in translations_by_label.items()
    }
    if dataset.references:
        candidates_by_label[REFERENCE_LABEL] = dataset.references[0]
    candidates_by_label[EMPTY_LABEL] = [""] * len(dataset)
    inputs = build_scoring_inputs(dataset, zip(*candidates_by_label.values(), strict=True))
    scored_items = runner.score_candidates(arm, inputs, "scoring alternatives")

    alternatives: list[dict[str, AlternativeHypothesis]] = [{} for _ in inputs]
    for candidate_index, label in enumerate(candidates_by_label):
        translations = translations_by_label.get(label)
        hypotheses = [item.candidates[candidate_index] for item in scored_items]
        texts = [hypothesis.text for hypothesis in hypotheses]
        chrf_scores = _compute_sentence_chrf(texts, dataset, arm.target_language)
        for index, hypothesis in enumerate(hypotheses):
            flags = translations[index].flags if translations else []
            alternatives[index][label] = AlternativeHypothesis(
                label=label,
                text=hypothesis.text,
                token_count=len(hypothesis.token_ids),
                log_probability=hypothesis.log_probability,
                score=arm.compute_ranking_score(hypothesis),
                chrf=chrf_scores[index],
                flags=[format_flag(flag) for flag in flags],
            )
    return alternatives


def _run_other_searches(
    runner: AnalysisRunner, arm: ModelArm, dataset: AnalysisDataset, attributions: list[Attribution]
) -> dict[str, list[pb.Translation]]:
    decodings_by_label = {
        "greedy": pb.Decoding(greedy=pb.Greedy()),
        f"beam {WIDE_BEAM_SIZE}": arm.build_beam_decoding(WIDE_BEAM_SIZE),
        "sampled": pb.Decoding(sample=pb.Sample(seed=1)),
        "exact": pb.Decoding(exact=pb.Exact(max_expansions=MAX_EXACT_EXPANSIONS)),
    }
    translations_by_label = {
        label: runner.translate_dataset(arm, dataset, decoding, progress_label=label)
        for label, decoding in decodings_by_label.items()
    }
    constraints = pb.Constraints(no_repeat_ngram_size=CONSTRAINED_NO_REPEAT_NGRAM_SIZE)
    requests = []
    for source, attribution in zip(dataset.sources, attributions, strict=True):
        source_token_count = attribution.source_token_counts.sum()
        min_length = max(1, int(CONSTRAINED_MIN_LENGTH_RATIO * source_token_count))
        decoding = pb.Decoding(min_length=min_length, constraints=constraints)
        requests.append(arm.build_request([source], decoding))
    translations_by_label[CONSTRAINED_LABEL] = runner.stream_requests(
        requests, dataset.line_numbers, progress_label=CONSTRAINED_LABEL
    )
    return translations_by_label


def _compute_sentence_chrf(
    texts: list[str], dataset: AnalysisDataset, target_language: str
) -> Sequence[float | None]:
    if not dataset.references:
        return [None] * len(texts)
    scores = score_system(texts, dataset.references, target_language)
    return [float(score) for score in scores.chrf.sentence_scores]
