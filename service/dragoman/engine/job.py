"""The units of work: jobs and sequences.

A job is the sequences of one decoding pass of a request. A sequence is one source to decode.
"""

import time
from collections.abc import Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from dragoman.decoding.batch_search import estimate_decode_cost, needs_attention
from dragoman.decoding.results import DecodeResult
from dragoman.decoding.search.base import DecodeCost, DecodeRequest
from dragoman.runtime.model import LoadedModel

ATTENTION_WEIGHT_BYTES = 4


class SchedulingContext(NamedTuple):
    """What admission control and fair queueing need to know about a job's origin.

    Attributes:
        flow_id: Identifies the flow: one unary request, or all items of one stream.
        sort_window_index: Within a flow, sequences start in ascending order of this index, and
            then longest source first.
        caller: The API key's name or the peer's address, if known.
        deadline: A `time.monotonic` value, or None.
    """

    flow_id: object
    sort_window_index: int = 0
    caller: str = ""
    deadline: float | None = None

    @property
    def caller_id(self) -> object:
        """The key for fairness between callers. An anonymous flow is its own caller."""
        return self.caller or self.flow_id


class Job:
    """The sequences of one decoding pass, all for one model.

    Attributes:
        future: Gets a result per sequence, in order. Cancelling it aborts the remaining work.
        results: The results so far, by `JobSequence.job_sequence_index`.
        start_time: When the first sequence left the queue, by `time.perf_counter`.
    """

    def __init__(self, model: LoadedModel, requests: Sequence[DecodeRequest[object]] = ()) -> None:
        self.model = model
        self.context = SchedulingContext(flow_id=object())
        self.sequences: list[JobSequence] = []
        self.future: Future[list[DecodeResult]] = Future()
        self.results: dict[int, DecodeResult] = {}
        self.submit_time = time.perf_counter()
        self.start_time: float | None = None
        for request in requests:
            self.add_sequence(request)

    @property
    def queue_seconds(self) -> float:
        return (self.start_time or self.submit_time) - self.submit_time

    def add_sequence(self, request: DecodeRequest[object]) -> JobSequence:
        """Append a sequence. The job must not have been submitted."""
        cost = estimate_decode_cost(request)
        max_memory_bytes = self.model.compute_state_bytes(
            len(request.source_tokens), cost.max_nodes
        )
        max_memory_bytes += cost.extra_bytes
        if needs_attention(request):
            weight_count = cost.max_nodes * self.model.manifest.length_limit
            max_memory_bytes += weight_count * ATTENTION_WEIGHT_BYTES
        sequence = JobSequence(self, len(self.sequences), request, cost, max_memory_bytes)
        self.sequences.append(sequence)
        return sequence

    def finish_sequence(self, job_sequence_index: int, result: DecodeResult) -> None:
        """Store one sequence's result, and resolve `future` if it was the last."""
        self.results[job_sequence_index] = result
        sequence_count = len(self.sequences)
        if len(self.results) == sequence_count:
            self.sequences = []  # Breaks the reference cycle through `JobSequence.job`.
            # The job may be cancelled, or another worker may have resolved it first.
            with suppress(InvalidStateError):
                self.future.set_result([self.results[i] for i in range(sequence_count)])

    def fail(self, error: BaseException) -> None:
        """Resolve `future` with `error`, unless it is already done."""
        with suppress(InvalidStateError):
            self.future.set_exception(error)


@dataclass(frozen=True, eq=False, slots=True)
class JobSequence:
    """The unit of scheduling: one decode request, with its cost."""

    job: Job
    job_sequence_index: int
    request: DecodeRequest[object]
    cost: DecodeCost
    max_memory_bytes: int  # Of its state cache, its attention weights and its search.

    @property
    def source_length(self) -> int:
        return len(self.request.source_tokens)
