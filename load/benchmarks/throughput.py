"""Compare Dragoman's int8 throughput with a baseline's, on the same weights, cores and text.

The baseline is CTranslate2 in int8, or PyTorch for the recurrent models, which CTranslate2 cannot
run. Its batch size and thread counts are tuned for each case, and the backends then alternate.
"""

# Each backend's process imports this module again. Heavy imports are therefore inside functions,
# so that they do not count towards a backend's peak memory.

import argparse
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

from load.benchmarks.backends import (
    SCORING_WORKLOAD,
    BackendProcess,
    SourceReferencePair,
    TimedOutputs,
    build_concurrent_clients_backend,
    build_ctranslate2_backend,
    build_dragoman_backend,
    build_pytorch_backend,
    build_stream_backend,
)
from load.benchmarks.cases import BENCHMARK_CASES, PRIMARY_CASE, BenchmarkCase
from load.benchmarks.file_scaling import measure_file_scaling

RECURRENT_ARCHITECTURES = ("fixed-vector", "attention")
BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)
MIN_BATCH_ROWS = 16
MAX_BATCH_ROWS = 512
MAX_TUNING_LINES = 256
MAX_FILE_LINES = 1500
CLIENT_COUNT = 32
REQUESTS_PER_BLOCK = 10


class BaselineConfig(NamedTuple):
    worker_count: int
    thread_count: int  # Per worker.
    batch_size: int


class Baseline(NamedTuple):
    name: str
    start_process: Callable[[int, int, int], BackendProcess]  # Takes a BaselineConfig's fields.
    cases: tuple[BenchmarkCase, ...]


def main() -> None:
    from load.support.harness import describe_hardware, read_lines

    parser = build_parser()
    options = parser.parse_args()
    sources = read_lines(options.source)
    references = read_lines(options.reference)
    if len(sources) != len(references):
        parser.error(f"the source has {len(sources)} lines and the reference {len(references)}")
    pairs = list(zip(sources, references, strict=True))

    print(f"{options.model}, {options.source.name} on {describe_hardware()}\n")
    print("| Case | Backend | Sentences/s | Ratio | Ratio by round | BLEU | Peak MB |")
    print("|---|---|--:|--:|--:|--:|--:|")
    with TemporaryDirectory() as directory:
        baseline = prepare_baseline(options, Path(directory))
        for case in baseline.cases:
            if not re.search(options.only, case.name):
                continue
            for cells in run_case(case, case.sample_pairs(pairs, options.lines), baseline, options):
                print(f"| {case.name} | {' | '.join(cells)} |", flush=True)
    if re.search(options.only, "A file"):
        print_file_scaling(sources, options)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, required=True, help="English, one sentence per line")
    parser.add_argument("--reference", type=Path, required=True, help="German reference file")
    parser.add_argument("--model", default="transformer")
    parser.add_argument("--zoo", help="directory that contains an imported model")
    parser.add_argument(
        "--original", default="google-t5/t5-small", help="Hugging Face source of an imported model"
    )
    parser.add_argument("--lines", type=int, default=10_000, help="maximum lines per case")
    parser.add_argument("--rounds", type=int, default=3, help="the median round is reported")
    parser.add_argument("--only", default="", metavar="REGEX", help="run only the matching cases")
    return parser


def prepare_baseline(options: argparse.Namespace, model_directory: Path) -> Baseline:
    """Select the baseline for `options.model`. CTranslate2's model goes in `model_directory`."""
    from dragoman.bundle.manifest import TOKENIZER_FILENAME
    from dragoman.bundle.registry import BundleRegistry
    from load.benchmarks.baselines.ctranslate2_converter import convert_to_ctranslate2

    zoo_directory = Path(options.zoo) if options.zoo else None
    bundle = BundleRegistry(zoo_directory).get_bundle(options.model)
    if bundle.manifest.architecture in RECURRENT_ARCHITECTURES:
        start_process = partial(BackendProcess, build_pytorch_backend, options.model)
        return Baseline("PyTorch", start_process, cases=(PRIMARY_CASE,))

    convert_to_ctranslate2(bundle, options.original, model_directory)
    tokenizer_path = str(bundle.directory / TOKENIZER_FILENAME)
    prefix = bundle.manifest.languages[0].prefix
    start_process = partial(
        BackendProcess, build_ctranslate2_backend, str(model_directory), tokenizer_path, prefix
    )
    return Baseline("CTranslate2", start_process, cases=BENCHMARK_CASES)


def print_file_scaling(sources: list[str], options: argparse.Namespace) -> None:
    from load.support.harness import sample_evenly

    lines = sample_evenly(sources, min(options.lines, MAX_FILE_LINES))
    flags = [f"--model={options.model}", *build_engine_flags(options.zoo)]
    for line_count, seconds, peak_megabytes in measure_file_scaling(lines, flags):
        print(
            f"| A file of {line_count} lines | command | {line_count / seconds:.1f} "
            f"| | | | {peak_megabytes:.0f} |"
        )


def build_engine_flags(zoo_directory: str | None) -> list[str]:
    flags = ["--device=cpu", "--precision=int8"]
    if zoo_directory:
        flags.append(f"--zoo={zoo_directory}")
    return flags


def run_case(
    case: BenchmarkCase,
    pairs: list[SourceReferencePair],
    baseline: Baseline,
    options: argparse.Namespace,
) -> Iterator[list[str]]:
    """Time every backend that supports `case`, and yield the table cells of each."""
    from load.support.harness import compute_corpus_bleu, read_peak_rss_megabytes, run_server

    backends = {}
    baseline_name = None
    with ExitStack() as stack:
        if case.workload.ctranslate2_options is not None:
            config = tune_baseline(baseline, case, pairs)
            baseline_name = (
                f"{baseline.name}, {config.worker_count} x {config.thread_count} threads, "
                f"batch {config.batch_size}"
            )
            backends[baseline_name] = baseline.start_process(*config)
        server = stack.enter_context(run_server(*build_engine_flags(options.zoo)))
        backends |= start_dragoman_backends(case, options, server.address)
        for backend in backends.values():
            stack.callback(backend.close)

        rounds = [run_round(backends, case, pairs) for _ in range(options.rounds)]
        references = [reference for _, reference in pairs]
        has_bleu = case.workload is not SCORING_WORKLOAD and not case.words_per_input
        for name, backend in backends.items():
            seconds = median(results[name].seconds for results in rounds)
            pid = server.process.pid if "gRPC" in name else backend.pid
            bleu_cell = ""
            if has_bleu:
                bleu_cell = f"{compute_corpus_bleu(rounds[0][name].outputs, references):.2f}"
            yield [
                name,
                f"{len(pairs) / seconds:.1f}",
                *format_speedup(rounds, name, baseline_name),
                bleu_cell,
                f"{read_peak_rss_megabytes(pid):.0f}",
            ]


def start_dragoman_backends(
    case: BenchmarkCase, options: argparse.Namespace, address: str
) -> dict[str, BackendProcess]:
    backends = {
        "in process": BackendProcess(build_dragoman_backend, options.model, options.zoo),
        "gRPC": BackendProcess(build_dragoman_backend, options.model, options.zoo, address),
    }
    if case is PRIMARY_CASE:
        backends["gRPC, a stream of single sentences"] = BackendProcess(
            build_stream_backend, options.model, address
        )
        backends[f"gRPC, {CLIENT_COUNT} clients of single sentences"] = BackendProcess(
            build_concurrent_clients_backend, options.model, address, CLIENT_COUNT
        )
    return backends


def format_speedup(
    rounds: list[dict[str, TimedOutputs]], name: str, baseline_name: str | None
) -> tuple[str, str]:
    """Return the median and the range of a backend's speedup, or empty cells with no baseline."""
    if baseline_name is None:
        return "", ""
    ratios = [results[baseline_name].seconds / results[name].seconds for results in rounds]
    return f"{median(ratios):.2f}", f"{min(ratios):.2f}-{max(ratios):.2f}"


def run_round(
    backends: dict[str, BackendProcess], case: BenchmarkCase, pairs: list[SourceReferencePair]
) -> dict[str, TimedOutputs]:
    """Time each backend on `pairs`. They alternate often, so that noise affects them equally."""
    requests = case.group_into_requests(pairs)
    totals = {name: TimedOutputs(seconds=0, outputs=[]) for name in backends}
    for start in range(0, len(requests), REQUESTS_PER_BLOCK):
        block = requests[start : start + REQUESTS_PER_BLOCK]
        for name, backend in backends.items():
            seconds, outputs = backend.time_requests(block, case.workload)
            total = totals[name]
            totals[name] = TimedOutputs(total.seconds + seconds, total.outputs + outputs)
    return totals


def tune_baseline(
    baseline: Baseline, case: BenchmarkCase, pairs: list[SourceReferencePair]
) -> BaselineConfig:
    """Return the baseline's fastest configuration for `case`, on a sample of `pairs`.

    A bulk case first tunes the batch size with one thread per worker, and then tries each other
    division of the cores, with the batch size scaled by the thread count.
    """
    from joblib import cpu_count

    from load.support.harness import sample_evenly

    sample = sample_evenly(pairs, min(MAX_TUNING_LINES, len(pairs) // 3 + 1))
    requests = case.group_into_requests(sample)
    core_count = cpu_count()
    thread_counts = [count for count in range(1, core_count + 1) if core_count % count == 0]

    def measure_seconds(config: BaselineConfig) -> float:
        with closing(baseline.start_process(*config)) as backend:
            return backend.time_requests(requests, case.workload).seconds

    if not case.is_bulk:
        configs = [
            BaselineConfig(worker_count=1, thread_count=thread_count, batch_size=1)
            for thread_count in thread_counts
        ]
        return min(configs, key=measure_seconds)

    durations: dict[BaselineConfig, float] = {}
    for batch_size in BATCH_SIZES:
        if MIN_BATCH_ROWS <= batch_size * case.rows_per_input <= MAX_BATCH_ROWS:
            config = BaselineConfig(worker_count=core_count, thread_count=1, batch_size=batch_size)
            durations[config] = measure_seconds(config)
    best_batch_size = min(durations, key=durations.__getitem__).batch_size
    for thread_count in thread_counts[1:]:
        worker_count = core_count // thread_count
        config = BaselineConfig(worker_count, thread_count, best_batch_size * thread_count)
        durations[config] = measure_seconds(config)
    # The two fastest run again, so that one outlier does not decide.
    candidates = sorted(durations, key=durations.__getitem__)[:2]
    return min(candidates, key=lambda config: durations[config] + measure_seconds(config))


if __name__ == "__main__":
    main()
