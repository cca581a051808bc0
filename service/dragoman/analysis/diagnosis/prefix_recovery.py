"""The prefix recovery check: does the decoder resume its output after one forced, wrong word?"""

from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Annotated, NamedTuple

from pydantic import Field

from dragoman.analysis.arms import ModelArm
from dragoman.analysis.dataset import AnalysisDataset, gather_items
from dragoman.analysis.diagnosis.attribution import WORD_BOUNDARY_MARKER, normalize_word
from dragoman.analysis.runner import AnalysisRunner
from dragoman.v1 import translation_pb2 as pb

MIN_OUTPUT_WORDS = 4
MAX_CORRECT_PREFIX_WORDS = 30
MIN_RECOVERED_FRACTION = 0.5
# One-token samples at a high temperature are target-language words barely related to the source.
DISTRACTOR_DECODING = pb.Decoding(sample=pb.Sample(seed=1, n=32, temperature=2), max_length=1)


@dataclass(frozen=True)
class PrefixRecoveryResult:
    """The result of forcing `forced_word` in place of `replaced_word`.

    Attributes:
        text: The output with the forced prefix.
        recovered_fraction: The fraction of the original's later words that recur in `text`, in
            order.
        has_recovered: Whether that fraction is at least MIN_RECOVERED_FRACTION.
    """

    replaced_word: Annotated[str, Field(serialization_alias="replaced")]
    forced_word: Annotated[str, Field(serialization_alias="forced")]
    text: str
    recovered_fraction: Annotated[float, Field(serialization_alias="later_words_kept")]
    has_recovered: Annotated[bool, Field(serialization_alias="returned")]


class _Perturbation(NamedTuple):
    output_words: list[str]
    replaced_index: int
    distractor: str

    @property
    def prefix(self) -> str:
        # The trailing space stops the decoder from continuing the last word.
        return " ".join([*self.output_words[: self.replaced_index], self.distractor]) + " "


def check_prefix_recovery(
    runner: AnalysisRunner, arm: ModelArm, dataset: AnalysisDataset, outputs: list[str]
) -> list[PrefixRecoveryResult | None]:
    """Replace the word a third of the way into each of `outputs`, and decode from that prefix.

    Returns:
        A result for each output. It is None if the output has fewer than MIN_OUTPUT_WORDS, or if
        no usable distractor was sampled.
    """
    samples = runner.translate_dataset(
        arm, dataset, DISTRACTOR_DECODING, "sampling distractors", token_scores=True
    )
    perturbations: dict[int, _Perturbation] = {}
    for index, output in enumerate(outputs):
        words = output.split()
        if len(words) < MIN_OUTPUT_WORDS:
            continue
        if distractor := _choose_distractor(samples[index], output):
            replaced_index = min(len(words) // 3, MAX_CORRECT_PREFIX_WORDS)
            perturbations[index] = _Perturbation(words, replaced_index, distractor)

    requests = []
    for index, perturbation in perturbations.items():
        request = arm.build_request([dataset.sources[index]])
        request.decoding.constraints.prefix = perturbation.prefix
        request.decoding.ClearField("max_length")  # The default allows for the prefix's length.
        requests.append(request)
    line_numbers = gather_items(dataset.line_numbers, perturbations)
    translations = runner.stream_requests(requests, line_numbers, "forcing prefixes")

    results: list[PrefixRecoveryResult | None] = [None] * len(outputs)
    for (index, perturbation), translation in zip(perturbations.items(), translations, strict=True):
        results[index] = _measure_recovery(perturbation, translation.text)
    return results


def _choose_distractor(samples: pb.Translation, output: str) -> str:
    """Return the longest sampled word that does not occur in `output`, or an empty string."""
    words = [
        hypothesis.text
        for hypothesis in samples.segments[0].hypotheses
        if hypothesis.pieces[0].startswith(WORD_BOUNDARY_MARKER)
    ]
    unused = [word for word in words if word.isalpha() and word.casefold() not in output.casefold()]
    return max(unused, key=len, default="")


def _measure_recovery(perturbation: _Perturbation, forced_output: str) -> PrefixRecoveryResult:
    suffix_start = perturbation.replaced_index + 1
    expected = [normalize_word(word) for word in perturbation.output_words[suffix_start:]]
    actual = [normalize_word(word) for word in forced_output.split()[suffix_start:]]
    blocks = SequenceMatcher(None, expected, actual, autojunk=False).get_matching_blocks()
    recovered_fraction = sum(block.size for block in blocks) / len(expected)
    return PrefixRecoveryResult(
        replaced_word=perturbation.output_words[perturbation.replaced_index],
        forced_word=perturbation.distractor,
        text=forced_output,
        recovered_fraction=recovered_fraction,
        has_recovered=recovered_fraction >= MIN_RECOVERED_FRACTION,
    )
