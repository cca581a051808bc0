"""One model's waiting sequences, in round-robin order between callers and between their flows."""

import heapq
from collections import OrderedDict
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from dragoman.engine.job import Job, JobSequence


class _HeapEntry(NamedTuple):
    """Within a sort window the longest sources start first, so a batch needs little padding."""

    sort_window_index: int
    negative_source_length: int
    arrival_index: int
    sequence: JobSequence


type _HeapsByFlow = OrderedDict[object, list[_HeapEntry]]


class FairQueue:
    """A two-level round-robin queue: by caller, then by flow.

    Not thread-safe: the scheduler's lock guards it.
    """

    def __init__(self) -> None:
        # In both levels, the first key is served next.
        self._flows_by_caller: OrderedDict[object, _HeapsByFlow] = OrderedDict()
        self._arrival_indices = count()

    def __bool__(self) -> bool:
        return bool(self._flows_by_caller)

    def __iter__(self) -> Iterator[JobSequence]:
        for flows in self._flows_by_caller.values():
            for heap in flows.values():
                yield from (entry.sequence for entry in heap)

    def add_job(self, job: Job) -> None:
        context = job.context
        flows = self._flows_by_caller.setdefault(context.caller_id, OrderedDict())
        heap = flows.setdefault(context.flow_id, [])
        for sequence in job.sequences:
            arrival_index = next(self._arrival_indices)
            entry = _HeapEntry(
                context.sort_window_index, -sequence.source_length, arrival_index, sequence
            )
            heapq.heappush(heap, entry)

    def peek(self) -> JobSequence:
        """Return the sequence that `pop` would remove."""
        flows = next(iter(self._flows_by_caller.values()))
        heap = next(iter(flows.values()))
        return heap[0].sequence

    def pop(self) -> None:
        """Remove the next sequence, and move its flow and its caller to the back."""
        caller_id, flows = self._flows_by_caller.popitem(last=False)
        flow_id, heap = flows.popitem(last=False)
        heapq.heappop(heap)
        if heap:
            flows[flow_id] = heap
        if flows:
            self._flows_by_caller[caller_id] = flows

    def remove_job(self, job: Job) -> list[JobSequence]:
        """Remove and return the sequences of `job` that still wait."""
        context = job.context
        flows = self._flows_by_caller.get(context.caller_id, OrderedDict())
        heap = flows.get(context.flow_id, [])
        removed = [entry.sequence for entry in heap if entry.sequence.job is job]
        heap[:] = sorted(entry for entry in heap if entry.sequence.job is not job)
        if not heap:
            flows.pop(context.flow_id, None)
        if not flows:
            self._flows_by_caller.pop(context.caller_id, None)
        return removed
