"""Streams the stable prefix of each translation while its job is still running."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import suppress

from dragoman.pipeline.translate.decoding_pass import PendingSegment
from dragoman.pipeline.translate.operation import TranslateOperation
from dragoman.v1 import translation_pb2 as pb


class PartialOutputStream:
    """Carries progress from the workers to the event loop on which it was created.

    It keeps only each sequence's latest prefix, so a slow reader gets fewer and longer deltas.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._has_progress = asyncio.Event()
        self._stable_prefixes: dict[int, list[int]] = {}  # By sequence index.
        self._sent_lengths: Counter[int] = Counter()  # In characters, by text index.

    def record_progress(self, job_sequence_index: int, stable_tokens: list[int]) -> None:
        """The `on_progress` callback. It runs on a worker thread."""
        self._stable_prefixes[job_sequence_index] = stable_tokens
        self._wake_event_loop()

    async def iter_deltas(self, operation: TranslateOperation) -> AsyncIterator[pb.Partial]:
        """Yield new stable text until the operation's first job is done."""
        operation.job.future.add_done_callback(lambda _: self._wake_event_loop())
        tracker = PartialOutputTracker(operation)
        while not operation.job.future.done():
            await self._has_progress.wait()
            self._has_progress.clear()
            updated_indices = list(self._stable_prefixes)
            prefixes = {index: self._stable_prefixes.pop(index) for index in updated_indices}
            for text_index, delta in tracker.compute_deltas(prefixes):
                self._sent_lengths[text_index] += len(delta)
                yield pb.Partial(text_index=text_index, text=delta)

    def list_final_deltas(self, response: pb.TranslateResponse) -> list[pb.Partial]:
        """List the part of each translation that `iter_deltas` has not yielded."""
        return [
            pb.Partial(text_index=index, text=delta)
            for index, translation in enumerate(response.translations)
            if (delta := translation.text[self._sent_lengths[index] :])
        ]

    def _wake_event_loop(self) -> None:
        if not self._has_progress.is_set():
            with suppress(RuntimeError):  # The loop has closed, so there is no reader.
                self._loop.call_soon_threadsafe(self._has_progress.set)


class PartialOutputTracker:
    """Converts stable token prefixes of sequences to increments of the translated texts."""

    def __init__(self, operation: TranslateOperation) -> None:
        self._operation = operation
        self._text_indices_by_sequence = {
            part.job_sequence_index: text_index
            for text_index, parts in enumerate(operation.parts_by_text)
            for part in parts
            if isinstance(part, PendingSegment)
        }
        self._stable_prefixes: dict[int, list[int]] = {}
        # By text index: the index of the part being sent, and its characters that have been sent.
        self._cursors: dict[int, tuple[int, int]] = {}

    def compute_deltas(self, stable_prefixes: Mapping[int, list[int]]) -> Iterator[tuple[int, str]]:
        """Yield (text index, new text), given the new `stable_prefixes` by sequence index."""
        self._stable_prefixes.update(stable_prefixes)
        text_indices = [self._text_indices_by_sequence[index] for index in stable_prefixes]
        for text_index in dict.fromkeys(text_indices):
            if delta := "".join(self._advance_cursor(text_index)):
                yield text_index, delta

    def _advance_cursor(self, text_index: int) -> Iterator[str]:
        """Yield a text's unsent parts, up to the stable prefix of its first unfinished segment."""
        parts = self._operation.parts_by_text[text_index]
        part_index, sent_length = self._cursors.get(text_index, (0, 0))
        while part_index < len(parts):
            part = parts[part_index]
            if isinstance(part, str):
                yield part
            elif (final_text := self._operation.get_final_text(part)) is not None:
                yield final_text[sent_length:]
            else:
                stable_tokens = self._stable_prefixes.get(part.job_sequence_index, [])
                stable_text = self._operation.compute_stable_prefix(part, stable_tokens)
                yield stable_text[sent_length:]
                sent_length = max(sent_length, len(stable_text))
                break
            part_index += 1
            sent_length = 0
        self._cursors[text_index] = part_index, sent_length
