"""The text-to-text translation backends that the benchmarks time, each in its own process.

Each `build_*_backend` imports its dependencies lazily, so that a process's peak memory is that of
its backend alone.
"""

import asyncio
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from itertools import chain
from multiprocessing import get_context
from typing import Any, NamedTuple

SourceReferencePair = tuple[str, str]
WARMUP_PAIR = ("Ready.", "Fertig.")


class Workload(NamedTuple):
    """Equivalent decoding options for Dragoman and for CTranslate2.

    Attributes:
        dragoman_options: The fields of a Decoding message, or None to score the references.
        ctranslate2_options: Arguments of `translate_batch`, or None if it has no equivalent.
        is_split: Whether Dragoman may split an input into sentences, as it does by default.
    """

    dragoman_options: dict[str, Any] | None = None
    ctranslate2_options: dict[str, Any] | None = None
    is_split: bool = True


class TimedOutputs(NamedTuple):
    seconds: float
    outputs: list[str]


SCORING_WORKLOAD = Workload(dragoman_options=None, ctranslate2_options={})
BackendFunction = Callable[[list[SourceReferencePair], Workload], list[str]]

_process_backend: BackendFunction  # Set in each subprocess by `_initialize_backend`.


class BackendProcess:
    """A spawned subprocess that runs the backend returned by `build_backend(*arguments)`."""

    def __init__(self, build_backend: Callable[..., BackendFunction], *arguments: Any) -> None:
        self._executor = ProcessPoolExecutor(
            max_workers=1,
            mp_context=get_context("spawn"),
            initializer=_initialize_backend,
            initargs=(build_backend, arguments),
        )
        self.pid = self._executor.submit(os.getpid).result()

    def time_requests(
        self, requests: list[list[SourceReferencePair]], workload: Workload
    ) -> TimedOutputs:
        """Run an untimed warmup request, then time `requests` sequentially."""
        return self._executor.submit(_time_requests, requests, workload).result()

    def close(self) -> None:
        self._executor.shutdown()


def build_dragoman_backend(
    model_name: str, zoo_directory: str | None, address: str | None = None
) -> BackendFunction:
    """Call the server at `address`, or without one, run in process in int8 on the CPU."""
    from dragoman.client import Client, LocalClient

    client: Client | LocalClient
    if address:
        client = Client(address)
    else:
        client = LocalClient(zoo=zoo_directory, device="cpu", precision="int8")

    def run_backend(pairs: list[SourceReferencePair], workload: Workload) -> list[str]:
        if workload.dragoman_options is None:
            return [item.candidates[0].text for item in client.score(pairs, model=model_name).items]
        response = client.send(_build_request(model_name, pairs, workload))
        return [translation.text for translation in response.translations]

    return run_backend


def build_concurrent_clients_backend(
    model_name: str, address: str, client_count: int
) -> BackendFunction:
    """Send one sentence per request, from `client_count` concurrent clients."""
    from load.support.harness import send_concurrently

    def run_backend(pairs: list[SourceReferencePair], workload: Workload) -> list[str]:
        requests = [_build_request(model_name, [pair], workload) for pair in pairs]
        responses = asyncio.run(send_concurrently(address, requests, client_count))
        return [response.translations[0].text for response in responses]

    return run_backend


def build_stream_backend(model_name: str, address: str) -> BackendFunction:
    """Send one sentence per item, on a single stream."""
    from dragoman.client import Client

    client = Client(address)

    def run_backend(pairs: list[SourceReferencePair], workload: Workload) -> list[str]:
        items = client.stream(_build_request(model_name, [pair], workload) for pair in pairs)
        return [item.response.translations[0].text for item in items]

    return run_backend


def build_ctranslate2_backend(
    model_directory: str,
    tokenizer_path: str,
    prefix: str,
    worker_count: int,
    thread_count: int,
    batch_size: int,
    device: str = "cpu",
) -> BackendFunction:
    """Run CTranslate2, in int8 on the CPU and in float16 on CUDA.

    Args:
        model_directory: The output of `convert_to_ctranslate2`.
        tokenizer_path: The SentencePiece model.
        prefix: The task prefix that is prepended to each source.
        worker_count: CTranslate2's `inter_threads`.
        thread_count: CTranslate2's `intra_threads`, per worker.
        batch_size: The default for a workload's `max_batch_size`.
        device: "cpu" or "cuda".
    """
    # CTranslate2 imports these for its converters if it can, which would inflate its peak memory.
    for module_name in "torch", "transformers":
        sys.modules[module_name] = None  # type: ignore[assignment]
    from ctranslate2 import Translator
    from sentencepiece import SentencePieceProcessor

    tokenizer = SentencePieceProcessor(model_file=tokenizer_path)
    translator = Translator(
        model_directory,
        device,
        compute_type="int8" if device == "cpu" else "float16",
        inter_threads=worker_count,
        intra_threads=thread_count,
    )

    def run_backend(pairs: list[SourceReferencePair], workload: Workload) -> list[str]:
        sources = [[*tokenizer.encode(prefix + text, out_type=str), "</s>"] for text, _ in pairs]
        if workload.dragoman_options is None:
            targets = [tokenizer.encode(reference, out_type=str) for _, reference in pairs]
            translator.score_batch(sources, targets, max_batch_size=batch_size)
            return [reference for _, reference in pairs]
        max_length = 2 * max(map(len, sources)) + 10  # Dragoman's default for the longest source.
        options = {"max_batch_size": batch_size} | (workload.ctranslate2_options or {})
        results = translator.translate_batch(sources, max_decoding_length=max_length, **options)
        return [tokenizer.decode(result.hypotheses[0]) for result in results]

    return run_backend


def build_pytorch_backend(
    model_name: str, worker_count: int, thread_count: int, batch_size: int
) -> BackendFunction:
    """Run a built-in recurrent model in PyTorch, at beam 4 regardless of the workload."""
    import torch

    from dragoman.bundle.registry import BundleRegistry
    from dragoman.export.checkpoint_resolver import get_bundle_checkpoint
    from load.benchmarks.baselines.torch_beam_search import run_beam_search

    bundle = BundleRegistry().get_bundle(model_name)
    model = get_bundle_checkpoint(bundle).load_model()
    tokenizer = bundle.tokenizer
    executor = ThreadPoolExecutor(
        worker_count, initializer=torch.set_num_threads, initargs=(thread_count,)
    )

    def translate_batch(sources: list[list[int]]) -> list[list[int]]:
        return run_beam_search(model, tokenizer.vocabulary, sources, beam_size=4)

    def run_backend(pairs: list[SourceReferencePair], workload: Workload) -> list[str]:
        sources = [tokenizer.encode(source) for source, _ in pairs]
        order = sorted(range(len(sources)), key=lambda index: -len(sources[index]))
        batches = [
            [sources[index] for index in order[start : start + batch_size]]
            for start in range(0, len(order), batch_size)
        ]
        outputs = chain.from_iterable(executor.map(translate_batch, batches))
        indexed_outputs = sorted(zip(order, outputs, strict=True))
        return [tokenizer.decode(token_ids) for _, token_ids in indexed_outputs]

    return run_backend


def _build_request(model_name: str, pairs: list[SourceReferencePair], workload: Workload) -> Any:
    """Return a TranslateRequest with the text layer and its checks, which the baselines lack."""
    from dragoman.v1.translation_pb2 import SPLITTING_NONE, Decoding, TranslateRequest

    decoding = Decoding(**workload.dragoman_options or {})
    sources = [source for source, _ in pairs]
    request = TranslateRequest(texts=sources, model=model_name, decoding=decoding)
    if not workload.is_split:
        request.splitting = SPLITTING_NONE
    return request


def _initialize_backend(
    build_backend: Callable[..., BackendFunction], arguments: tuple[Any, ...]
) -> None:
    global _process_backend
    _process_backend = build_backend(*arguments)


def _time_requests(requests: list[list[SourceReferencePair]], workload: Workload) -> TimedOutputs:
    _process_backend([WARMUP_PAIR], workload)
    start_time = time.perf_counter()
    outputs = [output for pairs in requests for output in _process_backend(pairs, workload)]
    return TimedOutputs(time.perf_counter() - start_time, outputs)
