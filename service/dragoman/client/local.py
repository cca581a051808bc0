"""Clients that run the pipeline in this process, without a server.

The pipeline is imported lazily, so that a program that only calls a server loads neither ONNX
Runtime nor Numba.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator
from contextlib import aclosing
from typing import TYPE_CHECKING, Any

from google.protobuf.message import Message

from dragoman.cancellation import create_timeout_error
from dragoman.client.async_adapters import convert_to_async_iterator, convert_to_blocking_iterator
from dragoman.client.base import AsyncTranslator, StreamRequest, StreamResponse, Translator

if TYPE_CHECKING:
    from dragoman.client.local_pipeline import PerProcessPipeline
    from dragoman.pipeline.pipeline import Pipeline


class LocalClient(Translator):
    """A blocking client with its own engine. It also works in a forked child process.

    Args:
        **settings: Fields of `Settings`, as in `LocalClient(precision="float32", zoo="models")`.
            They override the `DRAGOMAN_*` variables and the configuration file.

    Raises:
        InvalidArgument: If a setting is unknown or invalid.
    """

    def __init__(self, **settings: Any) -> None:
        self._pipelines = _create_per_process_pipeline(settings)

    def close(self) -> None:
        self._pipelines.close()

    def _call_unary(self, request: Message, timeout: float | None) -> Message:
        from dragoman.pipeline.dispatch import handle_request_blocking

        return handle_request_blocking(self._pipelines.get_pipeline(), request, timeout)

    def _call_stream(self, items: Iterator[StreamRequest]) -> Generator[StreamResponse]:
        responses = _iter_stream_responses(
            self._pipelines.get_pipeline(), convert_to_async_iterator(items)
        )
        return convert_to_blocking_iterator(responses)


class AsyncLocalClient(AsyncTranslator):
    """The asyncio form of `LocalClient`, with the same `settings`."""

    def __init__(self, **settings: Any) -> None:
        self._pipelines = _create_per_process_pipeline(settings)

    async def close(self) -> None:
        await asyncio.to_thread(self._pipelines.close)

    async def _call_unary(self, request: Message, timeout: float | None) -> Message:
        from dragoman.pipeline.dispatch import handle_request

        pipeline = self._pipelines.get_pipeline()
        coroutine = handle_request(pipeline, request, pipeline.async_runner)
        try:
            return await asyncio.wait_for(coroutine, timeout)
        except TimeoutError:
            raise create_timeout_error(timeout) from None

    def _call_stream(self, items: AsyncIterator[StreamRequest]) -> AsyncGenerator[StreamResponse]:
        return _iter_stream_responses(self._pipelines.get_pipeline(), items)


def _create_per_process_pipeline(settings: dict[str, Any]) -> PerProcessPipeline:
    from dragoman.client.local_pipeline import PerProcessPipeline

    return PerProcessPipeline(settings)


async def _iter_stream_responses(
    pipeline: Pipeline, items: AsyncIterator[StreamRequest]
) -> AsyncGenerator[StreamResponse]:
    from dragoman.pipeline.stream import TranslationStream

    stream = TranslationStream(pipeline, lambda: anext(items, None))
    async with aclosing(stream.iter_responses()) as responses:
        async for response in responses:
            yield response
