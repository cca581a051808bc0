"""Measure the host's time per decoder step of the CUDA backend, with a stub in place of the GPU.

It covers scheduling, beam search, and grouping and padding the step's inputs. It omits the calls
into ONNX Runtime and the copies to and from the device. No GPU is needed.
"""

import argparse
import time
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, Self

import numpy as np

from dragoman.arrays import Int64Array
from dragoman.bundle.manifest import (
    NO_SLOT,
    SHORTLIST_LOG_PROBABILITIES_OUTPUT,
    SHORTLIST_TOKENS_OUTPUT,
    STEP_GRAPH_FILENAME,
)
from dragoman.bundle.registry import BundleRegistry
from dragoman.decoding.params import BeamParams
from dragoman.decoding.search.base import DecodeRequest
from dragoman.engine.config import EngineConfig
from dragoman.engine.engine import Engine
from dragoman.engine.job import Job
from dragoman.runtime.compiler.plan_compiler import compile_plan
from dragoman.runtime.cuda.row_grouping import RowGrouper
from dragoman.runtime.device import MAX_SHORTLIST_BEAM_SIZE, DeviceConfig
from dragoman.runtime.executor import CacheTensors, OutputTensors
from dragoman.runtime.model import LoadedModel
from load.support.harness import describe_hardware, read_lines

CUDA_CONFIG = DeviceConfig("cuda", "float16")
UNLIMITED = 1 << 40
WARMUP_LINE_COUNT = 10
UNLIKELY_LOG_PROBABILITY = -30


class StubExecutor:
    """An `Executor` that prepares a step's inputs as CUDA's does, and returns random shortlists.

    Each output ends when it is as long as its source. The encoder does nothing.
    """

    packs_sources = False

    def __init__(self, input_names: frozenset[str], eos_id: int) -> None:
        self.input_names = input_names
        self._grouper = RowGrouper(input_names)
        shape = (CUDA_CONFIG.profile.max_step_rows, 1 + MAX_SHORTLIST_BEAM_SIZE)
        rng = np.random.default_rng(0)
        self._scores = np.log(rng.dirichlet(np.full(shape[1], 0.3), shape[0])).astype(np.float32)
        self._tokens = rng.integers(1000, 2000, shape)
        self._tokens[:, 0] = eos_id

    def create_context(self) -> Self:
        return self

    def run(
        self, inputs: Mapping[str, Int64Array], caches: CacheTensors, output_names: tuple[str, ...]
    ) -> OutputTensors:
        if not output_names:
            return {}
        shape, row_indices = self._grouper.group_rows_by_sequence(inputs)
        bucket = self._grouper.find_bucket(shape)
        self._grouper.build_padded_inputs(inputs, bucket or shape, row_indices)

        rows = np.arange(len(row_indices))
        source_slots = inputs["source_slots"]
        next_columns = np.minimum(inputs["positions"] + 1, source_slots.shape[1] - 1)
        is_last_column = next_columns == source_slots.shape[1] - 1
        should_end = is_last_column | (source_slots[rows, next_columns] == NO_SLOT)
        scores = self._scores[rows]
        scores[:, 0] = np.where(should_end, 0, UNLIKELY_LOG_PROBABILITY)
        return {
            SHORTLIST_LOG_PROBABILITIES_OUTPUT: scores,
            SHORTLIST_TOKENS_OUTPUT: self._tokens[rows],
        }

    def allocate_cache(self, slot_count: int, width: int, existing_cache: Any | None) -> None:
        """Allocate nothing, as the cache would be on the device."""

    def invalidate(self) -> None:
        """Do nothing, as no graph is captured."""

    def warm_up(self, caches: CacheTensors, output_names: tuple[str, ...], max_rows: int) -> None:
        """Do nothing, as no graph is captured."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", type=Path, required=True, help="English, one sentence per line")
    lines = read_lines(parser.parse_args().source)

    bundle = BundleRegistry().get_bundle("transformer")
    _, shortlist_variant = compile_plan(bundle, STEP_GRAPH_FILENAME, CUDA_CONFIG).stages
    stub = StubExecutor(frozenset(shortlist_variant.inputs), bundle.manifest.vocabulary.end)
    model = LoadedModel(bundle, CUDA_CONFIG, encoder=stub, decoder=stub, returns_shortlist=True)
    requests = [
        DecodeRequest[object](tokens, BeamParams(), min_length=1, max_length=2 * len(tokens))
        for tokens in map(bundle.tokenizer.encode, lines)
    ]
    batch_rows = CUDA_CONFIG.profile.default_batch_rows
    measure_steps(Job(model, requests[:WARMUP_LINE_COUNT]), batch_rows)
    seconds, row_counts = measure_steps(Job(model, requests), batch_rows)

    print(describe_hardware())
    print(
        f"{len(row_counts)} steps of {np.mean(row_counts):.0f} rows on average: "
        f"{1000 * seconds / sum(row_counts) * batch_rows:.2f} ms of CPU time per {batch_rows} rows"
    )


def measure_steps(job: Job, batch_rows: int) -> tuple[float, list[int]]:
    """Run `job` on one worker, and return the CPU time and the row count of each step."""
    config = EngineConfig(
        worker_count=1,
        max_batch_rows=batch_rows,
        max_queued_sequences=UNLIMITED,
        max_state_bytes=UNLIMITED,
        max_request_expansions=UNLIMITED,
    )
    row_counts: list[int] = []
    with closing(Engine(config, on_step=lambda _, count: row_counts.append(count))) as engine:
        start_time = time.process_time()
        engine.submit(job)
        job.future.result()
        return time.process_time() - start_time, row_counts


if __name__ == "__main__":
    main()
