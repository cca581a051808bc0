"""Evaluate the adequacy and fact checks on a test set.

`planted` runs them on the human references, unchanged and with injected errors. `outputs`
translates the sources, and lists the outputs that have the lowest chrF with their flags.
"""

import argparse
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import Random

import numpy as np
from sacrebleu import sentence_chrf

from dragoman.bundle.loader import Bundle
from dragoman.bundle.registry import BundleRegistry
from dragoman.client import LocalClient
from dragoman.protocol.formatting import format_flag
from dragoman.text.facts.conventions import get_locale_conventions
from dragoman.text.facts.parser import find_facts
from dragoman.text.facts.verification import verify_facts
from dragoman.text.quality.adequacy import RISK_FLAG_THRESHOLD, AdequacyChecker
from dragoman.v1 import translation_pb2 as pb
from load.support.harness import compute_corpus_bleu, read_lines, sample_evenly

SCORE_BATCH_SIZE = 50


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["planted", "outputs"])
    parser.add_argument("--source", type=Path, required=True, help="one sentence per line")
    parser.add_argument("--reference", type=Path, required=True, help="reference translations")
    parser.add_argument("--model", default="transformer")
    parser.add_argument("--zoo", type=Path, help="directory with additional models")
    parser.add_argument("--lines", type=int, default=10_000, help="maximum line count")
    parser.add_argument("--worst", type=int, default=100, help="number of outputs to list")
    options = parser.parse_args()
    sources = sample_evenly(read_lines(options.source), options.lines)
    references = sample_evenly(read_lines(options.reference), options.lines)
    with LocalClient(zoo=options.zoo) as client:
        if options.part == "planted":
            bundle = BundleRegistry(options.zoo).get_bundle(options.model)
            rows = measure_flag_rates(client, bundle, sources, references)
        else:
            rows = list_worst_outputs(client, options.model, sources, references, options.worst)
        for row in rows:
            print(row, flush=True)


def measure_flag_rates(
    client: LocalClient, bundle: Bundle, sources: list[str], references: list[str]
) -> Iterator[str]:
    """Yield table rows with the fraction flagged, for the references and for corrupted copies."""
    language_pair = bundle.manifest.languages[0]
    checker = AdequacyChecker(bundle, language_pair)
    rng = Random(0)
    shuffled_references = rng.sample(references, len(references))
    outputs_by_case = {
        "Human references": references,
        "Swapped for a random one": swap_outputs(references, shuffled_references),
        "Swapped for one of the same length": swap_outputs(references, sorted(references, key=len)),
        "First or second half removed": [remove_half(text, rng) for text in references],
    }
    for name, outputs in outputs_by_case.items():
        coverages = compute_coverages(client, bundle, sources, outputs)
        token_counts = [len(bundle.tokenizer.encode(output)) - 1 for output in outputs]  # No EOS.
        risks = map(checker.compute_risk, sources, outputs, coverages, token_counts, strict=True)
        flagged_count = sum(risk >= RISK_FLAG_THRESHOLD for risk in risks)
        yield f"| {name} | LOW_COVERAGE | {flagged_count / len(sources):.2%} |"

    source_conventions = get_locale_conventions(language_pair.source)
    target_conventions = get_locale_conventions(language_pair.target)
    flagged_count = 0
    for source, reference in zip(sources, references, strict=True):
        facts = find_facts(source, source_conventions)
        result = verify_facts(facts, source, reference, source_conventions, target_conventions)
        if result.error_count:
            flagged_count += 1
    yield f"| Human references | NUMBER_CHANGED | {flagged_count / len(sources):.2%} |"


def swap_outputs(outputs: list[str], order: list[str]) -> list[str]:
    """Replace each output with the next distinct one in `order`, cyclically."""
    distinct_outputs = list(dict.fromkeys(order))
    rotated_outputs = distinct_outputs[1:] + distinct_outputs[:1]
    successors = dict(zip(distinct_outputs, rotated_outputs, strict=True))
    return [successors[output] for output in outputs]


def remove_half(text: str, rng: Random) -> str:
    """Remove the first or the second half of the words, with equal probability."""
    words = text.split()
    removed_count = len(words) // 2
    if rng.random() < 0.5:
        return " ".join(words[removed_count:])
    return " ".join(words[: len(words) - removed_count])


def compute_coverages(
    client: LocalClient, bundle: Bundle, sources: list[str], outputs: list[str]
) -> Iterator[Sequence[float]]:
    """Yield each source token's total attention under forced decoding, for each of `outputs`.

    The coverages are empty for a model whose adequacy check does not use attention.
    """
    if bundle.lexicon or not bundle.manifest.has_attention:
        yield from [()] * len(sources)
        return
    pairs = list(zip(sources, outputs, strict=True))
    for start in range(0, len(pairs), SCORE_BATCH_SIZE):
        batch = pairs[start : start + SCORE_BATCH_SIZE]
        for item in client.score(batch, model=bundle.name, trace=True).items:
            # [target tokens, source tokens], each with EOS last.
            attention = np.reshape(item.candidates[0].attention, (-1, len(item.source_pieces)))
            yield attention[:-1, :-1].sum(axis=0).tolist()


def list_worst_outputs(
    client: LocalClient, model: str, sources: list[str], references: list[str], worst_count: int
) -> Iterator[str]:
    """Yield a summary of flags and retries, then the `worst_count` outputs by sentence chrF."""
    translations = client.translate(sources, model=model).translations
    outputs = [translation.text for translation in translations]
    counts = Counter[str]()
    for translation in translations:
        counts.update(map(format_flag, translation.flags))
        retries = {segment.retry for segment in translation.segments if segment.retry}
        counts.update(map(pb.Retry.Name, retries))
    bleu = compute_corpus_bleu(outputs, references)
    yield f"{model}: BLEU {bleu:.2f}; of {len(sources)} lines: {dict(counts)}"

    scores = [
        sentence_chrf(output, [reference]).score
        for output, reference in zip(outputs, references, strict=True)
    ]
    for index in sorted(range(len(scores)), key=scores.__getitem__)[:worst_count]:
        flags = ", ".join(map(format_flag, translations[index].flags))
        yield f"{scores[index]:.0f} [{flags}] {sources[index]} => {outputs[index]}"


if __name__ == "__main__":
    main()
