"""Compare search strategies on each model: BLEU, length, empty outputs, search errors and speed.

A search error is an output with a lower log-probability than the one that exact search proves
optimal, in the same precision. Sentences without a proof are excluded from that rate.
"""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from sacrebleu import corpus_bleu

from dragoman.client import Beam, Exact, Flag, Greedy, LocalClient, Mbr, Sample
from dragoman.client.requests import Strategy
from dragoman.v1 import translation_pb2 as pb
from load.support.harness import describe_hardware, read_lines, sample_evenly

DEFAULT_MODEL_NAMES = ("fixed-vector", "attention", "transformer")
BEAM_SIZES = (4, 10, 100)
STRATEGIES: dict[str, Strategy] = {
    "greedy": Greedy(),
    **{f"beam {size}": Beam(size=size) for size in BEAM_SIZES},
    **{f"beam {size}, no penalty": Beam(size=size, length_penalty=0) for size in BEAM_SIZES},
    "sample": Sample(seed=0),
    "sample, epsilon 0.02": Sample(seed=0, epsilon=0.02),
    "MBR of 32 samples": Mbr(sample=Sample(seed=0)),
    "exact": Exact(),
}


class StrategyRun(NamedTuple):
    translations: Sequence[pb.Translation]
    sentences_per_second: float


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, required=True, help="English, one sentence per line")
    parser.add_argument("--reference", type=Path, required=True, help="German reference file")
    parser.add_argument("--lines", type=int, default=200, help="lines to sample, evenly spaced")
    parser.add_argument("--models", nargs="+", default=DEFAULT_MODEL_NAMES)
    options = parser.parse_args()
    pairs = list(zip(read_lines(options.source), read_lines(options.reference), strict=True))
    sources, references = zip(*sample_evenly(pairs, options.lines), strict=True)

    print(f"{len(sources)} lines of {options.source.name}, int8 on {describe_hardware()}")
    with LocalClient(device="cpu", precision="int8") as client:
        for model_name in options.models:
            runs = {
                name: run_strategy(client, model_name, strategy, sources)
                for name, strategy in STRATEGIES.items()
            }
            print_table(model_name, runs, references)


def run_strategy(
    client: LocalClient, model_name: str, strategy: Strategy, sources: Sequence[str]
) -> StrategyRun:
    client.translate("Ready.", model=model_name, strategy=strategy)  # Warmup.
    start_time = time.perf_counter()
    response = client.translate(
        sources, model=model_name, strategy=strategy, exact_scores=True, raw=True
    )
    seconds = time.perf_counter() - start_time
    return StrategyRun(response.translations, len(sources) / seconds)


def print_table(model_name: str, runs: dict[str, StrategyRun], references: Sequence[str]) -> None:
    optimal_scores = {
        index: translation.log_probability
        for index, translation in enumerate(runs["exact"].translations)
        if translation.segments and translation.segments[0].proved_optimal
    }
    print(f"\n`{model_name}`: exact search proved {len(optimal_scores)} of {len(references)}.\n")
    print("| Search | BLEU | Length | Empty | Search errors | Sentences/s |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, (translations, sentences_per_second) in runs.items():
        bleu = corpus_bleu([translation.text for translation in translations], [references])
        empty_count = sum(Flag.FLAG_EMPTY in translation.flags for translation in translations)
        search_error_count = sum(
            translations[index].log_probability < optimal_score
            for index, optimal_score in optimal_scores.items()
        )
        cells = [
            name,
            f"{bleu.score:.1f}",
            f"{bleu.sys_len / bleu.ref_len:.2f}",
            f"{empty_count / len(references):.1%}",
            f"{search_error_count / max(1, len(optimal_scores)):.1%}",
            f"{sentences_per_second:.1f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
