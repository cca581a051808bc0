"""Measure language identification: false positives, recall on other languages, and speed."""

import argparse
import gzip
import time
from collections import Counter
from pathlib import Path

import psutil

from dragoman.bundle.registry import BundleRegistry
from dragoman.bundle.tasks import TaskQuery, require_task
from dragoman.text.language_id.identifier import load_language_identifier
from dragoman.text.language_id.language_aware_preprocessor import (
    LanguageAwarePreprocessor,
    PassThroughText,
)
from dragoman.text.language_id.sentence_classifier import SentenceLanguageClassifier
from dragoman.text.preprocess.preprocessor import PreprocessOptions
from load.support.harness import describe_hardware, sample_evenly

MAX_TIMED_LINES = 3000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+", help="one sentence per line; may be .gz")
    parser.add_argument("--show", action="store_true", help="print each detected sentence")
    options = parser.parse_args()

    print(describe_hardware())
    print_load_cost()
    print("| File | Sentences | Passed through | Flagged | Microseconds per line |")
    print("|---|--:|--:|--:|--:|")
    for path in options.files:
        lines = read_unique_lines(path)
        counts = count_outcomes(lines, options.show)
        cells = [
            f"{counts[outcome]:,} ({counts[outcome] / counts.total():.1%})"
            for outcome in ("passed", "flagged")
        ]
        microseconds = measure_microseconds_per_line(sample_evenly(lines, MAX_TIMED_LINES))
        print(f"| {path} | {counts.total():,} | {' | '.join(cells)} | {microseconds:.0f} |")


def print_load_cost() -> None:
    """Print the CPU time and the memory that loading the language identifier takes."""
    process = psutil.Process()
    start_bytes = process.memory_info().rss
    start_time = time.process_time()
    load_language_identifier()
    seconds = time.process_time() - start_time
    megabytes = (process.memory_info().rss - start_bytes) / 1e6
    print(f"The identifier loaded in {seconds:.2f} s and {megabytes:.0f} MB")


def read_unique_lines(path: Path) -> list[str]:
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return [*dict.fromkeys(data.decode().removesuffix("\n").split("\n"))]


def count_outcomes(lines: list[str], should_print: bool) -> Counter[str]:
    """Preprocess `lines` for en-de, and count the "passed", "flagged" and "source" sentences."""
    bundle = BundleRegistry().get_bundle("transformer")
    task = require_task(bundle, TaskQuery())
    preprocessor = LanguageAwarePreprocessor(bundle, task, PreprocessOptions(), None)
    counts = Counter[str]()
    parts = (part for line in lines for part in preprocessor.preprocess_text(line, "line"))
    for part in parts:
        if isinstance(part, PassThroughText):
            outcome = "flagged" if part.flags else "passed"
            text = str(part)
        elif isinstance(part, str):
            continue
        else:
            outcome = "flagged" if preprocessor.get_wrong_language(part) else "source"
            text = part.text
        counts[outcome] += 1
        if should_print and outcome != "source":
            print(f"{outcome}: {text}")
    return counts


def measure_microseconds_per_line(lines: list[str]) -> float:
    classifier = SentenceLanguageClassifier("en", "de")
    start_time = time.process_time()
    for line in lines:
        classifier.classify_sentence(line)
    return (time.process_time() - start_time) / len(lines) * 1e6


if __name__ == "__main__":
    main()
