"""Measure the text layer (preprocessing and postprocessing).

`quality` measures its effect on BLEU, `checks` the false positive rates of its flags on human
references, `time` its overhead, and `sizes` its preprocessing time on large repetitive inputs.
"""

import argparse
import time
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from statistics import median

import regex

from dragoman.bundle.registry import BundleRegistry
from dragoman.client import LocalClient, translate_request
from dragoman.config.settings import Settings
from dragoman.decoding.params import DecodingParams
from dragoman.decoding.results import DecodeResult, Hypothesis
from dragoman.engine.job import Job
from dragoman.errors import InvalidArgument
from dragoman.pipeline.dispatch import handle_request_blocking
from dragoman.pipeline.pipeline import Pipeline
from dragoman.pipeline.translate.handler import preprocess_request
from dragoman.text.quality.flags import QualityFlag, compute_output_flags, compute_translation_flags
from dragoman.v1 import translation_pb2 as pb
from load.support.harness import compute_corpus_bleu, describe_hardware, read_lines, sample_evenly

LINES_PER_PARAGRAPH = 5
WARMUP_LINE_COUNT = 9
ROUND_COUNT = 3
INPUT_BYTE_COUNTS = (10**5, 10**6)
# load/studies/adequacy.py measures the fact and coverage flags.
MEASURED_FLAGS = (
    QualityFlag.EMPTY,
    QualityFlag.CUT_OFF,
    QualityFlag.REPEATED,
    QualityFlag.UNTRANSLATED,
    QualityFlag.TOO_SHORT,
    QualityFlag.TOO_LONG,
)
# Repeated to the input size, each could make a parser or a regular expression superlinear.
REPEATED_PATTERNS = [
    *"a.A1 \n\t'\"`<>({[*_%$@/\\&#-,:«🎉🇩\u0301\u200b東",
    *["a. ", "Go. ", "a ", "1.", "a-", "a/"],
    *["{a} ", "<b>", "<b>a</b> ", "<a ", "&a", "[a](", "*a "],
    *["a@", "\\a ", "a\u0301", "A ", "+1 "],
]


def capitalize_words(line: str) -> str:
    return regex.sub(r"(?<!\S)\pL", lambda match: match[0].upper(), line)


def add_unicode_noise(line: str) -> str:
    """Insert fi ligatures and no-break spaces after short words, and decompose accents."""
    line = line.replace("fi", "\ufb01")
    line = regex.sub(r"(?<=\b\w{1,3}) ", "\u00a0", line)
    return unicodedata.normalize("NFD", line)


def curl_quotes(line: str) -> str:
    return regex.sub(r'"([^"]*)"', r"“\1”", line).replace("'", "\u2019")


PERTURBATIONS: dict[str, Callable[[str], str]] = {
    "clean, scored with straight quotation marks, as are the rows below": str,
    "capitals": str.upper,
    "title case": capitalize_words,
    "decomposed accents, ligatures, no-break spaces": add_unicode_noise,
    "curly quotes": curl_quotes,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["quality", "checks", "time", "sizes"])
    parser.add_argument("--source", type=Path, required=True, help="English, one sentence per line")
    parser.add_argument("--reference", type=Path, required=True, help="German reference file")
    parser.add_argument("--model", default="transformer")
    parser.add_argument("--zoo", type=Path, help="directory with additional models")
    parser.add_argument("--lines", type=int, default=10_000, help="maximum line count")
    options = parser.parse_args()
    sources = sample_evenly(read_lines(options.source), options.lines)
    references = sample_evenly(read_lines(options.reference), options.lines)

    print(f"{options.model}, {options.source.name} on {describe_hardware()}")
    match options.part:
        case "quality":
            rows = measure_bleu(sources, references, options.model, options.zoo)
        case "checks":
            rows = measure_flag_rates(sources, references, options.model, options.zoo)
        case "time":
            rows = measure_overhead(sources, options.model, options.zoo)
        case "sizes":
            rows = measure_large_inputs(sources, options.model, options.zoo)
    for row in rows:
        print(row, flush=True)


def measure_bleu(
    sources: list[str], references: list[str], model_name: str, zoo: Path | None
) -> Iterator[str]:
    """Yield a table of BLEU without and with the text layer, on clean and perturbed sources."""

    def translate_texts(texts: list[str], is_raw: bool) -> list[str]:
        response = client.translate(texts, model=model_name, raw=is_raw)
        return [translation.text for translation in response.translations]

    def translate_columns(texts: list[str]) -> list[list[str]]:
        return [translate_texts(texts, is_raw=True), translate_texts(texts, is_raw=False)]

    def format_row(name: str, columns: list[list[str]], expected: list[str]) -> str:
        cells = [f"{compute_corpus_bleu(outputs, expected):.2f}" for outputs in columns]
        return f"| {name} | {' | '.join(cells)} |"

    with LocalClient(zoo=zoo) as client:
        yield "| Input | Raw | Text layer |"
        columns = translate_columns(sources)
        yield format_row("lines", columns, references)

        paragraph_references = join_paragraphs(references)
        columns = [join_paragraphs(outputs) for outputs in columns]
        yield format_row("lines, scored in fives", columns, paragraph_references)
        paragraph_outputs = translate_texts(join_paragraphs(sources), is_raw=False)
        bleu = compute_corpus_bleu(paragraph_outputs, paragraph_references)
        yield f"| paragraphs of five | | {bleu:.2f} |"

        for name, perturb_line in PERTURBATIONS.items():
            columns = translate_columns([perturb_line(source) for source in sources])
            columns = [straighten_quotes(outputs) for outputs in columns]
            yield format_row(name, columns, straighten_quotes(references))


def measure_flag_rates(
    sources: list[str], references: list[str], model_name: str, zoo: Path | None
) -> Iterator[str]:
    """Yield the rate of each of MEASURED_FLAGS when the references are checked as outputs."""
    bundle = BundleRegistry(zoo).get_bundle(model_name)
    flag_counts = Counter[QualityFlag]()
    for source, reference in zip(sources, references, strict=True):
        source_ids = bundle.source_tokenizer.encode(source)
        output_ids = bundle.tokenizer.encode(reference)[:-1]  # Without EOS.
        is_truncated = len(output_ids) > DecodingParams().compute_max_length(len(source_ids))
        hypothesis = Hypothesis(output_ids, log_probability=0, score=0, is_truncated=is_truncated)
        result = DecodeResult([hypothesis])
        flag_counts.update(compute_output_flags(bundle, source_ids, result, reference))
        if reference.strip():
            flag_counts.update(compute_translation_flags(source, reference))
    for flag in MEASURED_FLAGS:
        yield f"| {flag.name} | {flag_counts[flag] / len(sources):.2%} |"


def measure_overhead(sources: list[str], model_name: str, zoo: Path | None) -> Iterator[str]:
    """Yield the fractions of a bulk request's core time outside the engine, and in retries.

    Outside the engine means idle cores, the text layer, tokenization and building the response.
    """

    def measure_outside_fraction(request: pb.TranslateRequest) -> float:
        start_time = time.perf_counter()
        start_worker_seconds = read_worker_seconds()
        handle_request_blocking(pipeline, request)
        core_seconds = pipeline.engine.config.worker_count * (time.perf_counter() - start_time)
        return 1 - (read_worker_seconds() - start_worker_seconds) / core_seconds

    def time_job(job: Job | None) -> float:
        start_worker_seconds = read_worker_seconds()
        if job:
            pipeline.engine.submit(job)
            job.future.result()
        return read_worker_seconds() - start_worker_seconds

    def measure_retry_fraction(request: pb.TranslateRequest) -> float:
        prepared = preprocess_request(pipeline, request)
        first_pass_seconds = time_job(prepared.job)
        retry_seconds = time_job(prepared.prepare_retry_job())
        return retry_seconds / (first_pass_seconds + retry_seconds)

    with closing(Pipeline(Settings.load(zoo=zoo))) as pipeline:
        measure_retry_fraction(translate_request(sources[:WARMUP_LINE_COUNT], model=model_name))
        for name, texts in ("lines", sources), ("paragraphs", join_paragraphs(sources)):
            request = translate_request(texts, model=model_name)
            outside_fraction = median(measure_outside_fraction(request) for _ in range(ROUND_COUNT))
            yield (
                f"{name}: {outside_fraction:.1%} outside the engine, "
                f"{measure_retry_fraction(request):.1%} in retries"
            )


def read_worker_seconds() -> float:
    """Return the CPU time of all threads but this one."""
    return time.process_time() - time.thread_time()


def measure_large_inputs(sources: list[str], model_name: str, zoo: Path | None) -> Iterator[str]:
    """Yield a table of the seconds to preprocess or reject 100 kB and 1 MB of each pattern."""

    def time_preprocessing(pattern: str, byte_count: int, text_format: str) -> str:
        repetition_count = byte_count // len(pattern.encode()) + 1
        data = f"The {pattern * repetition_count}".encode()[:byte_count]
        text = data.decode(errors="ignore") + " end"
        request = translate_request(text, model=model_name, format=text_format)
        start_time = time.perf_counter()
        try:
            preprocess_request(pipeline, request)
        except InvalidArgument:
            return f"{time.perf_counter() - start_time:.2f}, rejected"
        return f"{time.perf_counter() - start_time:.2f}"

    with closing(Pipeline(Settings.load(zoo=zoo))) as pipeline:
        time_preprocessing("a ", byte_count=10, text_format="html")  # Warmup.
        yield "| Repeated pattern | Text, 100 kB | 1 MB | HTML, 100 kB | 1 MB |"
        for pattern in [" ".join(sources), *REPEATED_PATTERNS]:
            cells = [
                time_preprocessing(pattern, byte_count, text_format)
                for text_format in ("text", "html")
                for byte_count in INPUT_BYTE_COUNTS
            ]
            yield f"| {pattern[:12]!a} | {' | '.join(cells)} |"


def straighten_quotes(lines: list[str]) -> list[str]:
    return [regex.sub("[„“”]", '"', line) for line in lines]


def join_paragraphs(lines: list[str]) -> list[str]:
    starts = range(0, len(lines), LINES_PER_PARAGRAPH)
    return [" ".join(lines[start : start + LINES_PER_PARAGRAPH]) for start in starts]


if __name__ == "__main__":
    main()
