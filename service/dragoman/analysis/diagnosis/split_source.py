"""Tests whether a long source exceeds the capacity of its representation, by splitting it in two.

See Pouget-Abadie et al. (2014).
"""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

from dragoman.analysis.arms import ModelArm, get_top_hypothesis
from dragoman.analysis.dataset import AnalysisDataset
from dragoman.analysis.diagnosis.search_errors import AlternativeHypothesis
from dragoman.analysis.runner import AnalysisRunner
from dragoman.v1 import translation_pb2 as pb

MIN_SOURCE_WORDS = 16
# Per token. For a model with attention, the delta seldom reaches half of this.
MIN_LOG_PROBABILITY_DELTA = 0.15
CLAUSE_PUNCTUATION = ",;:"


@dataclass(frozen=True)
class SplitSourceResult:
    """The result of translating the two halves of a source separately.

    Attributes:
        text: The two translations, joined.
        log_probability_delta: Their log-probability per token, minus that of the unsplit output.
        is_improvement: Whether that delta exceeds MIN_LOG_PROBABILITY_DELTA.
    """

    text: str
    log_probability_delta: Annotated[float, Field(serialization_alias="gain")]
    is_improvement: Annotated[bool, Field(serialization_alias="helps")]


def check_split_source(
    runner: AnalysisRunner,
    arm: ModelArm,
    dataset: AnalysisDataset,
    outputs: list[AlternativeHypothesis],
) -> list[SplitSourceResult | None]:
    """Translate each source in two halves, and compare them with the unsplit `outputs`.

    The result is None for a source with fewer than MIN_SOURCE_WORDS.
    """
    long_indices = []
    halves: list[str] = []
    line_numbers = []
    for index, source in enumerate(dataset.sources):
        words = source.split()
        if len(words) >= MIN_SOURCE_WORDS:
            long_indices.append(index)
            halves += _split_in_half(words)
            line_numbers += [dataset.line_numbers[index]] * 2
    decoding = pb.Decoding(exact_scores=True)
    decoding.MergeFrom(arm.decoding)
    translations = runner.translate_dataset(
        arm, AnalysisDataset(halves, line_numbers), decoding, "translating split sources"
    )
    hypotheses = [get_top_hypothesis(translation) for translation in translations]

    results: list[SplitSourceResult | None] = [None] * len(outputs)
    for index, first, second in zip(long_indices, hypotheses[::2], hypotheses[1::2], strict=True):
        # Each length includes EOS.
        split_length = len(first.token_ids) + len(second.token_ids) + 2
        unsplit_length = outputs[index].token_count + 1
        split_score = (first.log_probability + second.log_probability) / split_length
        delta = split_score - outputs[index].log_probability / unsplit_length
        results[index] = SplitSourceResult(
            text=f"{first.text} {second.text}",
            log_probability_delta=delta,
            is_improvement=delta > MIN_LOG_PROBABILITY_DELTA,
        )
    return results


def _split_in_half(words: list[str]) -> tuple[str, str]:
    """Split at CLAUSE_PUNCTUATION in the middle half of `words`, or else at the midpoint."""
    word_count = len(words)

    def compute_cost(index: int) -> float:
        distance = abs(index - word_count / 2)
        follows_punctuation = words[index - 1][-1] in CLAUSE_PUNCTUATION
        return distance - word_count / 4 if follows_punctuation else distance

    split_index = min(range(1, word_count), key=compute_cost)
    return " ".join(words[:split_index]), " ".join(words[split_index:])
