"""Splits a large input into requests.

Each takes 1 to 2 s, and its response fits in a gRPC message.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from dragoman.v1 import translation_pb2 as pb

MAX_CHUNK_TEXTS = 512
MAX_CHUNK_ROWS = 2048  # Texts times the batch rows that the search of each uses.
MAX_CHUNK_OUTPUT_CHARACTERS = 128 << 10
MAX_MEAN_TEXT_CHARACTERS = 256  # A chunk of longer texts has proportionally fewer.
CHARACTERS_PER_TOKEN = 4
# This much of an exact search's budget counts as one row, since it is seldom used in full.
EXPANSIONS_PER_ROW = 500
MAX_CHUNK_SCORED_CHARACTERS = 64 << 10
MIN_SCORED_TEXT_CHARACTERS = 20  # A shorter text counts as this long.
MAX_CONCURRENT_CALLS = 2  # So that the engine is not idle between calls.


def count_outputs_per_segment(decoding: pb.Decoding) -> int:
    """Return the number of hypotheses that `decoding` returns for each segment."""
    return max(1, decoding.beam.n_best, decoding.sample.n, decoding.mbr.n_best)


def chunk_texts(
    texts: Sequence[str], decoding: pb.Decoding, is_one_text_per_chunk: bool = False
) -> Iterator[slice]:
    """Yield the slice of `texts` for each Translate request.

    Args:
        texts: The texts to translate.
        decoding: The search, with its defaults filled in, as in a response.
        is_one_text_per_chunk: Whether each text gets its own request.
    """
    rows_per_text = max(
        1,
        decoding.beam.size,
        decoding.sample.n,
        decoding.mbr.beam.size,
        decoding.mbr.sample.n,
        decoding.exact.max_expansions // EXPANSIONS_PER_ROW,
    )
    max_texts = min(MAX_CHUNK_TEXTS, MAX_CHUNK_ROWS // rows_per_text)
    if is_one_text_per_chunk:
        max_texts = 1
    max_characters = min(
        MAX_CHUNK_OUTPUT_CHARACTERS // count_outputs_per_segment(decoding),
        MAX_MEAN_TEXT_CHARACTERS * max_texts,
    )
    prefix_length = len(decoding.constraints.prefix)
    min_output_characters = CHARACTERS_PER_TOKEN * decoding.min_length + prefix_length
    sizes = [max(len(text), min_output_characters) for text in texts]
    return _split_by_size(sizes, max_size=max_characters, max_count=max_texts)


def chunk_score_items(lengths: Iterable[Iterable[int]]) -> Iterator[slice]:
    """Yield the slice of the items for each Score request.

    Args:
        lengths: For each item, the character counts of its source and of each candidate.
    """
    sizes = [
        sum(max(MIN_SCORED_TEXT_CHARACTERS, length) for length in item_lengths)
        for item_lengths in lengths
    ]
    return _split_by_size(sizes, max_size=MAX_CHUNK_SCORED_CHARACTERS, max_count=len(sizes))


def map_pipelined[Result](
    call: Callable[[slice], Result], chunks: Iterable[slice]
) -> Iterator[Result]:
    """Yield `call(chunk)` for each of `chunks` in order, while the next call runs in a thread."""
    executor = ThreadPoolExecutor(MAX_CONCURRENT_CALLS)
    pending_calls: deque[Future[Result]] = deque()
    try:
        for chunk in chunks:
            pending_calls.append(executor.submit(call, chunk))
            if len(pending_calls) == MAX_CONCURRENT_CALLS:
                yield pending_calls.popleft().result()
        for future in pending_calls:
            yield future.result()
    finally:
        executor.shutdown(wait=False)  # Closing the client ends any call that is still running.


def _split_by_size(sizes: list[int], max_size: int, max_count: int) -> Iterator[slice]:
    """Yield consecutive slices, each ending at the item that reaches `max_size` or `max_count`.

    An item over `max_size` is alone in its slice, so that a limit that it exceeds affects no other.
    """
    start = 0
    chunk_size = 0
    for end, size in enumerate(sizes, 1):
        chunk_size += size
        is_full = chunk_size >= max_size or end - start >= max_count
        if is_full or end == len(sizes) or sizes[end] > max_size:
            yield slice(start, end)
            start = end
            chunk_size = 0
