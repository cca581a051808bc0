"""Compare Dragoman with CTranslate2 on CUDA, both in float16, on the same weights and text.

CTranslate2's batch size and worker count are tuned before it is timed.
"""

import argparse
import asyncio
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import cache, partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from dragoman.bundle.loader import Bundle
from dragoman.bundle.manifest import TOKENIZER_FILENAME
from dragoman.bundle.registry import BundleRegistry
from dragoman.client import Beam, Client, Greedy, LocalClient, Translator, translate_request
from load.benchmarks.backends import (
    BackendProcess,
    SourceReferencePair,
    TimedOutputs,
    Workload,
    build_ctranslate2_backend,
)
from load.support.harness import (
    compute_corpus_bleu,
    describe_hardware,
    read_lines,
    run_server,
    sample_evenly,
    send_concurrently,
)

BATCH_SIZES = (128, 256, 512, 1024, 2048)
WORKER_COUNTS = (2, 1, 4)  # Batch sizes are tuned with the first.
CLIENT_COUNT = 32
SEQUENTIAL_LINE_COUNT = 30
CONCURRENT_LINE_COUNT = 500
WARMUP_BATCH_SIZE = 4

Backend = Callable[[list[SourceReferencePair]], TimedOutputs]
BaselineFactory = Callable[[int], BackendProcess]  # CTranslate2's process, by worker count.


class GpuBenchmarkCase(NamedTuple):
    name: str
    pairs: list[SourceReferencePair]
    backends: dict[str, Backend]  # If there are several, the first is the ratios' baseline.


def main() -> None:
    options = parse_arguments()
    pairs = list(zip(read_lines(options.source), read_lines(options.reference), strict=True))
    bundles = [BundleRegistry(options.zoo).get_bundle(name) for name in options.models]
    zoo_flags = [f"--zoo={options.zoo}"] if options.zoo else []
    print(f"{options.source.name} on {get_gpu_name()} and {describe_hardware()}", flush=True)
    start_time = time.perf_counter()
    with run_server("--device=cuda", *zoo_flags) as server:
        print(f"The server was ready after {time.perf_counter() - start_time:.0f} s.")
        for bundle in bundles:
            print_table(bundle, pairs, server.address, options)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, required=True, help="English, one sentence per line")
    parser.add_argument("--reference", type=Path, required=True, help="German reference file")
    parser.add_argument("--models", nargs="+", default=["transformer"])
    parser.add_argument("--zoo", type=Path, help="directory that contains an imported model")
    parser.add_argument(
        "--original", default="google-t5/t5-small", help="Hugging Face source of an imported model"
    )
    parser.add_argument(
        "--converted", type=Path, help="directory that caches the CTranslate2 models"
    )
    parser.add_argument("--rounds", type=int, default=3, help="the median round is reported")
    return parser.parse_args()


def print_table(
    bundle: Bundle, pairs: list[SourceReferencePair], address: str, options: argparse.Namespace
) -> None:
    print(f"\n| {bundle.name} | Backend | Tokens/s | Sentences/s | Ratio | By round | BLEU |")
    print("|---|---|--:|--:|--:|--:|--:|")
    with ExitStack() as stack:
        parent_directory = options.converted or Path(stack.enter_context(TemporaryDirectory()))
        model_directory = parent_directory / bundle.name
        if not (model_directory / "model.bin").exists():
            # Imported lazily, because it imports torch.
            from load.benchmarks.baselines.ctranslate2_converter import convert_to_ctranslate2

            model_directory.mkdir(parents=True, exist_ok=True)
            convert_to_ctranslate2(
                bundle, options.original, model_directory, quantization="float16"
            )

        @cache
        def get_baseline(worker_count: int) -> BackendProcess:
            process = start_baseline(bundle, model_directory, worker_count)
            return stack.enter_context(closing(process))

        local_client = stack.enter_context(LocalClient(zoo=options.zoo, device="cuda"))
        remote_client = stack.enter_context(Client(address))
        cases = build_cases(bundle.name, pairs, get_baseline, local_client, remote_client, address)
        for case in cases:
            for cells in run_case(case, bundle, options.rounds):
                print(f"| {case.name} | {' | '.join(cells)} |", flush=True)


def get_gpu_name() -> str:
    command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    return subprocess.check_output(command, text=True).splitlines()[0]


def start_baseline(bundle: Bundle, model_directory: Path, worker_count: int) -> BackendProcess:
    build_backend = partial(
        build_ctranslate2_backend,
        worker_count=worker_count,
        thread_count=1,
        batch_size=1,
        device="cuda",
    )
    prefix = bundle.manifest.languages[0].prefix
    tokenizer_path = str(bundle.directory / TOKENIZER_FILENAME)
    return BackendProcess(build_backend, str(model_directory), tokenizer_path, prefix)


def build_cases(
    model_name: str,
    pairs: list[SourceReferencePair],
    get_baseline: BaselineFactory,
    local_client: Translator,
    remote_client: Translator,
    address: str,
) -> Iterator[GpuBenchmarkCase]:
    """Yield the bulk cases, the sequential case and the concurrent case, tuning each lazily."""
    for name, beam_size, strategy in ("Beam 4", 4, Beam(size=4)), ("Greedy", 1, Greedy()):
        options: dict[str, Any] = {"model": model_name, "strategy": strategy}
        backends = tune_baseline(get_baseline, beam_size, pairs) | {
            "in process, raw": partial(time_bulk_request, local_client, raw=True, **options),
            "gRPC, raw": partial(time_bulk_request, remote_client, raw=True, **options),
        }
        # Unlike a server, a local client captures each CUDA graph at its first use.
        time_bulk_request(local_client, pairs, raw=True, **options)
        if beam_size > 1:
            backends["gRPC"] = partial(time_bulk_request, remote_client, **options)
        yield GpuBenchmarkCase(f"{name}, bulk", pairs, backends)

    def time_sequential_baseline(sample: list[SourceReferencePair]) -> TimedOutputs:
        requests = [[pair] for pair in sample]
        return get_baseline(1).time_requests(requests, Workload({}, {"beam_size": 4}))

    backends = {
        "CTranslate2": time_sequential_baseline,
        "gRPC": partial(time_single_requests, address, 1, model=model_name),
    }
    sample = sample_evenly(pairs, SEQUENTIAL_LINE_COUNT)
    yield GpuBenchmarkCase("Beam 4, one at a time", sample, backends)

    backends = {"gRPC": partial(time_single_requests, address, CLIENT_COUNT, model=model_name)}
    sample = sample_evenly(pairs, CONCURRENT_LINE_COUNT)
    yield GpuBenchmarkCase(f"Beam 4, {CLIENT_COUNT} clients of single sentences", sample, backends)


def tune_baseline(
    get_baseline: BaselineFactory, beam_size: int, pairs: list[SourceReferencePair]
) -> dict[str, Backend]:
    """Return CTranslate2 at its fastest batch size and worker count, keyed by its description."""

    def time_baseline(
        worker_count: int, batch_size: int, sample: list[SourceReferencePair]
    ) -> TimedOutputs:
        workload = Workload({}, {"beam_size": beam_size, "max_batch_size": batch_size})
        return get_baseline(worker_count).time_requests([sample], workload)

    @cache
    def measure_seconds(worker_count: int, batch_size: int) -> float:
        # Each worker initializes its CUDA handles during its first batch.
        time_baseline(
            worker_count, WARMUP_BATCH_SIZE, pairs[: 2 * WARMUP_BATCH_SIZE * worker_count]
        )
        return time_baseline(worker_count, batch_size, pairs).seconds

    batch_size = min(BATCH_SIZES, key=partial(measure_seconds, WORKER_COUNTS[0]))
    worker_count = min(WORKER_COUNTS, key=lambda count: measure_seconds(count, batch_size))
    description = f"CTranslate2, {worker_count} workers, batch {batch_size}"
    return {description: partial(time_baseline, worker_count, batch_size)}


def time_bulk_request(
    client: Translator, pairs: list[SourceReferencePair], **options: Any
) -> TimedOutputs:
    start_time = time.perf_counter()
    response = client.translate([source for source, _ in pairs], **options)
    outputs = [translation.text for translation in response.translations]
    return TimedOutputs(time.perf_counter() - start_time, outputs)


def time_single_requests(
    address: str, client_count: int, pairs: list[SourceReferencePair], **options: Any
) -> TimedOutputs:
    start_time = time.perf_counter()
    requests = [translate_request(source, **options) for source, _ in pairs]
    responses = asyncio.run(send_concurrently(address, requests, client_count))
    outputs = [response.translations[0].text for response in responses]
    return TimedOutputs(time.perf_counter() - start_time, outputs)


def run_case(case: GpuBenchmarkCase, bundle: Bundle, round_count: int) -> Iterator[list[str]]:
    """Yield each backend's table cells. The backends alternate within each round."""
    rounds = [
        {name: backend(case.pairs) for name, backend in case.backends.items()}
        for _ in range(round_count)
    ]
    baseline_name = next(iter(case.backends))
    references = [reference for _, reference in case.pairs]
    for name in case.backends:
        seconds = median(results[name].seconds for results in rounds)
        ratios = [results[baseline_name].seconds / results[name].seconds for results in rounds]
        outputs = rounds[-1][name].outputs
        token_count = sum(len(bundle.tokenizer.encode(output)) for output in outputs)
        yield [
            name,
            f"{token_count / seconds:,.0f}",
            f"{len(outputs) / seconds:,.1f}",
            "" if name == baseline_name else f"{median(ratios):.2f}",
            "" if name == baseline_name else f"{min(ratios):.2f}-{max(ratios):.2f}",
            f"{compute_corpus_bleu(outputs, references):.2f}",
        ]


if __name__ == "__main__":
    main()
