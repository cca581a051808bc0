"""Measure BLEU in each precision, or check batch invariance, or agreement with Transformers."""

import argparse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random
from typing import NamedTuple

from dragoman.client import Beam, Greedy, LocalClient, Translator
from load.support.harness import compute_corpus_bleu, describe_hardware, read_lines, sample_evenly

STRATEGIES: dict[str, Greedy | Beam] = {"greedy": Greedy(), "beam 4": Beam(size=4)}
MAX_INVARIANCE_SENTENCES = 1000
INVARIANCE_BEAM_SIZES = (1, 2, 3, 4, 5, 8, 12, 40)
INVARIANCE_THREAD_COUNT = 24


class InvarianceCase(NamedTuple):
    source: str
    beam_size: int


ScoredOutput = tuple[str, float]  # The text and its log-probability.


def main() -> None:
    options = parse_arguments()
    sources = sample_evenly(read_lines(options.source), options.lines)
    references = sample_evenly(read_lines(options.reference), options.lines)

    print(f"{options.source.name} on {describe_hardware()}")
    for precision in options.precisions:
        with LocalClient(zoo=options.zoo, device="cpu", precision=precision) as client:
            model_names = options.models or [model.name for model in client.list_models().models]
            for model_name in model_names:
                if options.neighbours:
                    summary = check_batch_invariance(client, model_name, sources)
                elif options.original:
                    summary = compare_with_original(client, model_name, sources, options.original)
                else:
                    summary = measure_bleu(client, model_name, sources, references)
                print(f"{model_name}, {precision}, {summary}", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, required=True, help="English, one sentence per line")
    parser.add_argument("--reference", type=Path, required=True, help="German reference file")
    parser.add_argument(
        "--neighbours", action="store_true", help="check batch invariance instead of BLEU"
    )
    parser.add_argument("--precisions", nargs="+", default=["float32", "int8"])
    parser.add_argument("--zoo", help="directory with additional models")
    parser.add_argument("--models", nargs="+", help="default: all")
    parser.add_argument("--lines", type=int, default=10_000, help="maximum line count")
    parser.add_argument(
        "--original", help="compare greedy outputs with this Hugging Face T5 model instead"
    )
    return parser.parse_args()


def translate_raw(
    client: Translator, model_name: str, sources: list[str], strategy: Greedy | Beam
) -> list[str]:
    response = client.translate(sources, model=model_name, strategy=strategy, raw=True)
    return [translation.text for translation in response.translations]


def measure_bleu(
    client: Translator, model_name: str, sources: list[str], references: list[str]
) -> str:
    summaries = []
    for name, strategy in STRATEGIES.items():
        outputs = translate_raw(client, model_name, sources, strategy)
        summaries.append(f"{name}: BLEU {compute_corpus_bleu(outputs, references):.2f}")
    return "; ".join(summaries)


def compare_with_original(
    client: Translator, model_name: str, sources: list[str], original_model_name: str
) -> str:
    """Report how many greedy outputs equal those of Transformers on `original_model_name`."""
    from load.benchmarks.baselines.transformers_generate import TransformersBaseline

    baseline = TransformersBaseline(original_model_name)
    expected_ids = baseline.generate_token_ids(sources, beam_size=1)
    expected_outputs = baseline.tokenizer.batch_decode(expected_ids, skip_special_tokens=True)
    actual_outputs = translate_raw(client, model_name, sources, Greedy())
    equal_count = sum(map(str.__eq__, actual_outputs, expected_outputs, strict=True))
    return f"{equal_count} of {len(sources)} greedy outputs equal Transformers'"


def check_batch_invariance(client: Translator, model_name: str, sources: list[str]) -> str:
    """Report how many results change when a sentence is batched, or joins a running batch."""
    rng = Random(0)
    sample = rng.sample(sources, min(len(sources), MAX_INVARIANCE_SENTENCES))
    cases = [InvarianceCase(source, rng.choice(INVARIANCE_BEAM_SIZES)) for source in sample]

    def translate_texts(texts: list[str], beam_size: int) -> list[ScoredOutput]:
        response = client.translate(texts, model=model_name, strategy=Beam(size=beam_size))
        return [(output.text, output.log_probability) for output in response.translations]

    def translate_case(case: InvarianceCase) -> ScoredOutput:
        return translate_texts([case.source], case.beam_size)[0]

    def translate_batch(beam_size: int) -> dict[InvarianceCase, ScoredOutput]:
        batch = [case for case in cases if case.beam_size == beam_size]
        outputs = translate_texts([case.source for case in batch], beam_size)
        return dict(zip(batch, outputs, strict=True))

    expected = {case: translate_case(case) for case in cases}
    batched: dict[InvarianceCase, ScoredOutput] = {}
    with ThreadPoolExecutor(INVARIANCE_THREAD_COUNT) as executor:
        for outputs_by_case in executor.map(translate_batch, INVARIANCE_BEAM_SIZES):
            batched |= outputs_by_case
        concurrent = dict(zip(cases, executor.map(translate_case, cases), strict=True))
    batched_mismatch_count = sum(batched[case] != expected[case] for case in cases)
    concurrent_mismatch_count = sum(concurrent[case] != expected[case] for case in cases)
    return (
        f"of {len(cases)}, {batched_mismatch_count} differ in a batch "
        f"and {concurrent_mismatch_count} on joining one"
    )


if __name__ == "__main__":
    main()
