"""The engine's sizes and limits."""

import math
from dataclasses import dataclass

MIB = 1 << 20
DEFAULT_RETRY_SECONDS = 1  # The retry delay of a rejection for which there is no estimate.


@dataclass(frozen=True)
class EngineConfig:
    """Most fields come from the setting of a similar name; see `config.settings`.

    Attributes:
        worker_count: Decoding threads per scheduling class.
        max_batch_rows: Hypotheses in a batch. A wider search runs alone.
        max_queued_sequences: Waiting sequences per scheduling class.
        max_state_bytes: Memory that running sequences may reserve; see `JobSequence`.
        max_request_expansions: Prefixes that one job may extend, at worst.
        max_queue_seconds: Estimated waiting work per worker.
        max_in_flight_request_bytes: The total size of the large unary requests that are in
            progress, and separately that of the large stream items.
        max_streams: Open streams.
        max_interactive_rows: Hypotheses in the interactive worker's batch. With 0 it stays idle.
        niceness: Added to the niceness of the workers' threads.
    """

    worker_count: int
    max_batch_rows: int
    max_queued_sequences: int
    max_state_bytes: int
    max_request_expansions: int
    max_queue_seconds: float = math.inf
    max_in_flight_request_bytes: float = math.inf
    max_streams: float = math.inf
    max_interactive_rows: int = 0
    niceness: int = 0
