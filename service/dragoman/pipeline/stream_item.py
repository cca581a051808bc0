"""One item of a TranslateStream call, from its request to the messages that await the reader."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from functools import partial

from dragoman.engine.job import SchedulingContext
from dragoman.errors import Overloaded
from dragoman.pipeline.execution import StageSize
from dragoman.pipeline.pipeline import Pipeline
from dragoman.pipeline.translate.decode_requests import OutputOptions
from dragoman.pipeline.translate.handler import (
    PreparedTranslation,
    get_preprocess_size,
    preprocess_request,
)
from dragoman.pipeline.translate.partial_output import PartialOutputStream
from dragoman.protocol.error_details import convert_error_to_proto
from dragoman.v1 import translation_pb2 as pb

OVERLOAD_POLL_SECONDS = 0.05
# Memory grows with the number of sentences, so a short one counts as one of typical length.
MIN_RESERVED_BYTES_PER_SEQUENCE = 100


class StreamItem:
    """Translates one request. Its error becomes its response, and the stream continues.

    It finishes whether or not the caller reads, and then keeps only its response. An unread stream
    therefore holds none of the capacity that streams share.

    Attributes:
        size: Its number of hypotheses, or of kilobytes if that is greater. `start` sets it.
    """

    def __init__(self, pipeline: Pipeline, index: int) -> None:
        self.size = 1
        self._pipeline = pipeline
        self._index = index
        self._reservation = pipeline.engine.admission.stream_budget.open_reservation()
        self._completion_task: asyncio.Task[None] | None = None
        self._unread_deltas: defaultdict[int, list[str]] = defaultdict(list)  # By text index.
        self._final_message: pb.TranslateStreamResponse | None = None
        self._has_new_message = asyncio.Event()

    async def start(self, item: pb.TranslateStreamRequest, context: SchedulingContext) -> None:
        """Preprocess `item` and submit it. An overload causes backpressure, not an error."""
        self.size = max(1, len(item.request.texts), item.ByteSize() // 1024)
        partial_output = PartialOutputStream() if item.partial else None
        try:
            prepared = await self._preprocess(item.request, partial_output)
            hypothesis_count = prepared.operation.decoding.returned_hypothesis_count
            self.size = max(self.size, len(prepared.job.sequences) * hypothesis_count)
            await _retry_while_overloaded(partial(self._submit, prepared, context))
        except Exception as error:
            self._fail(error)
            return
        job_future = prepared.job.future
        self._completion_task = asyncio.create_task(self._complete(prepared, partial_output))
        # For a task that is cancelled before it has started to wait for the job.
        self._completion_task.add_done_callback(lambda _: job_future.cancel())

    def cancel(self) -> None:
        """Abort any work in progress, and release the reservation."""
        self._reservation.close()
        if self._completion_task:
            self._completion_task.cancel()
            self._completion_task = None

    async def iter_responses(self) -> AsyncIterator[pb.TranslateStreamResponse]:
        """Yield any partial outputs, and then the item's response or its error.

        A slow reader gets fewer and longer partial outputs.
        """
        while self._unread_deltas or self._final_message is None:
            if not self._unread_deltas:
                self._has_new_message.clear()
                await self._has_new_message.wait()
            for text_index in list(self._unread_deltas):
                text = "".join(self._unread_deltas.pop(text_index))
                delta = pb.Partial(text_index=text_index, text=text)
                yield pb.TranslateStreamResponse(index=self._index, partial=delta)
        yield self._final_message

    async def _preprocess(
        self, request: pb.TranslateRequest, partial_output: PartialOutputStream | None
    ) -> PreparedTranslation:
        on_progress = partial_output.record_progress if partial_output else None
        options = OutputOptions(with_per_text_errors=True, on_progress=on_progress)
        runner = self._pipeline.async_runner
        size = get_preprocess_size(self._pipeline, request)
        if size is StageSize.SMALL:
            stage = partial(preprocess_request, self._pipeline, request, options)
        else:
            stage = partial(self._reserve_and_preprocess, request, options)
        return await _retry_while_overloaded(partial(runner.run_stage, stage, size))

    def _reserve_and_preprocess(
        self, request: pb.TranslateRequest, options: OutputOptions
    ) -> PreparedTranslation:
        """Reserve on the stage's thread, where the items before this one have their final size."""
        byte_count = request.ByteSize()
        self._pipeline.engine.admission.reserve_stream_item_bytes(self._reservation, byte_count)
        prepared = preprocess_request(self._pipeline, request, options)
        sequence_bytes = MIN_RESERVED_BYTES_PER_SEQUENCE * len(prepared.job.sequences)
        self._reservation.force_resize(max(byte_count, sequence_bytes))
        return prepared

    async def _submit(self, prepared: PreparedTranslation, context: SchedulingContext) -> None:
        self._pipeline.engine.submit(prepared.job, context)

    async def _complete(
        self, prepared: PreparedTranslation, partial_output: PartialOutputStream | None
    ) -> None:
        try:
            if partial_output:
                async for delta in partial_output.iter_deltas(prepared.operation):
                    self._add_delta(delta)
            response = await prepared.complete(self._pipeline.engine, self._pipeline.async_runner)
        except Exception as error:
            self._fail(error)
            return
        if partial_output:
            for delta in partial_output.list_final_deltas(response):
                self._add_delta(delta)
        self._finish(pb.TranslateStreamResponse(index=self._index, response=response))

    def _add_delta(self, delta: pb.Partial) -> None:
        self._unread_deltas[delta.text_index].append(delta.text)
        self._has_new_message.set()

    def _fail(self, error: Exception) -> None:
        error_proto = convert_error_to_proto(error)
        error.__traceback__ = None  # Its frames would keep the request in a reference cycle.
        self._finish(pb.TranslateStreamResponse(index=self._index, error=error_proto))

    def _finish(self, message: pb.TranslateStreamResponse) -> None:
        self._reservation.close()
        self._final_message = message
        self._has_new_message.set()


async def _retry_while_overloaded[Result](attempt: Callable[[], Awaitable[Result]]) -> Result:
    while True:
        with suppress(Overloaded):
            return await attempt()
        await asyncio.sleep(OVERLOAD_POLL_SECONDS)
