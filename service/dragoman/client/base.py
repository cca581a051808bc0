"""The interface that the remote and local clients share, in blocking and asyncio forms."""

from abc import ABC, abstractmethod
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Generator,
    Iterable,
    Iterator,
)
from contextlib import aclosing, closing
from typing import Self, Unpack, cast

from google.protobuf.message import Message

from dragoman.client.requests import (
    Candidates,
    CompareOptions,
    ScoreOptions,
    TranslateOptions,
    build_compare_request,
    build_feedback_request,
    score_request,
    translate_request,
)
from dragoman.config.limits import MAX_MESSAGE_BYTES
from dragoman.errors import InvalidArgument
from dragoman.v1 import translation_pb2 as pb

StreamRequest = pb.TranslateStreamRequest
StreamResponse = pb.TranslateStreamResponse


class Translator(ABC):
    """A blocking client. It is thread-safe, and is a context manager that closes it.

    Every `timeout` is in seconds, and None means no limit. Failures raise the exceptions of
    `dragoman.errors`. translation.proto documents each option and each response.
    """

    def translate(
        self,
        texts: str | Iterable[str],
        *,
        timeout: float | None = None,
        **options: Unpack[TranslateOptions],
    ) -> pb.TranslateResponse:
        """Translate `texts`, or one text if it is a string. See `translate_request`."""
        return self.send(translate_request(texts, **options), timeout)

    def score(
        self,
        items: Iterable[tuple[str, Candidates]],
        *,
        timeout: float | None = None,
        **options: Unpack[ScoreOptions],
    ) -> pb.ScoreResponse:
        """Score and rank translations. Each of `items` is a source, and one or more candidates."""
        return self.send_score(score_request(items, **options), timeout)

    def stream(
        self, requests: Iterable[pb.TranslateRequest], *, partial: bool = False
    ) -> Generator[StreamResponse]:
        """Yield the responses to `requests`, in order.

        Args:
            requests: Another thread reads it, as far ahead as the server allows. If it raises,
                this generator raises the same exception after the earlier requests' responses.
            partial: Whether to yield each output in parts as it becomes final, before its response.
        """
        input_errors: list[Exception] = []

        def iter_items() -> Iterator[StreamRequest]:
            try:
                for request in requests:
                    yield _build_stream_item(request, partial)
            except Exception as error:  # gRPC would log it, and cancel the items in flight.
                input_errors.append(error)

        with closing(self._call_stream(iter_items())) as responses:
            yield from responses
        if input_errors:
            raise input_errors[0]

    def compare(
        self,
        texts: str | Iterable[str],
        arms: Iterable[str | pb.Arm] = (),
        *,
        timeout: float | None = None,
        **options: Unpack[CompareOptions],
    ) -> pb.CompareResponse:
        """Translate `texts` with each of `arms`, and rank the arms if there are `references`.

        An arm that is a string names a model, with the default search. Without `arms`, every model
        that has the languages is compared, except ensembles.
        """
        request = build_compare_request(texts, arms, **options)
        return cast(pb.CompareResponse, self._call_unary(request, timeout))

    def rate(self, token: str, *, good: bool, timeout: float | None = None) -> bool:
        """Rate the response whose `assignment.feedback_token` is `token`.

        Returns:
            Whether the rating was counted. It is not if `token` was already rated or is from test
            traffic, or if that experiment version no longer runs.
        """
        response = self._call_unary(build_feedback_request(token, good), timeout)
        return cast(pb.FeedbackResponse, response).counted

    def send(
        self, request: pb.TranslateRequest, timeout: float | None = None
    ) -> pb.TranslateResponse:
        """Like `translate`, for a request that is already built."""
        return cast(pb.TranslateResponse, self._call_unary(request, timeout))

    def send_score(
        self, request: pb.ScoreRequest, timeout: float | None = None
    ) -> pb.ScoreResponse:
        """Like `score`, for a request that is already built."""
        return cast(pb.ScoreResponse, self._call_unary(request, timeout))

    def list_models(self, timeout: float | None = None) -> pb.ListModelsResponse:
        """Return the available models with their model cards, and the default routes."""
        return cast(pb.ListModelsResponse, self._call_unary(pb.ListModelsRequest(), timeout))

    @abstractmethod
    def close(self) -> None:
        """Release the connection or the engine, which ends any calls in progress."""

    @abstractmethod
    def _call_unary(self, request: Message, timeout: float | None) -> Message:
        """Call the RPC that takes the type of `request`, and return its response."""

    @abstractmethod
    def _call_stream(self, items: Iterator[StreamRequest]) -> Generator[StreamResponse]:
        """Call TranslateStream. `items` never raises."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncTranslator(ABC):
    """The asyncio form of `Translator`, which documents the methods.

    Cancelling a call aborts its work. `stream` also accepts an async iterable.
    """

    async def translate(
        self,
        texts: str | Iterable[str],
        *,
        timeout: float | None = None,
        **options: Unpack[TranslateOptions],
    ) -> pb.TranslateResponse:
        return await self.send(translate_request(texts, **options), timeout)

    async def score(
        self,
        items: Iterable[tuple[str, Candidates]],
        *,
        timeout: float | None = None,
        **options: Unpack[ScoreOptions],
    ) -> pb.ScoreResponse:
        return await self.send_score(score_request(items, **options), timeout)

    async def stream(
        self,
        requests: Iterable[pb.TranslateRequest] | AsyncIterable[pb.TranslateRequest],
        *,
        partial: bool = False,
    ) -> AsyncGenerator[StreamResponse]:
        input_errors: list[Exception] = []

        async def iter_items() -> AsyncIterator[StreamRequest]:
            try:
                if isinstance(requests, AsyncIterable):
                    async for request in requests:
                        yield _build_stream_item(request, partial)
                else:
                    for request in requests:
                        yield _build_stream_item(request, partial)
            except Exception as error:
                input_errors.append(error)

        async with aclosing(self._call_stream(iter_items())) as responses:
            async for response in responses:
                yield response
        if input_errors:
            raise input_errors[0]

    async def compare(
        self,
        texts: str | Iterable[str],
        arms: Iterable[str | pb.Arm] = (),
        *,
        timeout: float | None = None,
        **options: Unpack[CompareOptions],
    ) -> pb.CompareResponse:
        request = build_compare_request(texts, arms, **options)
        return cast(pb.CompareResponse, await self._call_unary(request, timeout))

    async def rate(self, token: str, *, good: bool, timeout: float | None = None) -> bool:
        response = await self._call_unary(build_feedback_request(token, good), timeout)
        return cast(pb.FeedbackResponse, response).counted

    async def send(
        self, request: pb.TranslateRequest, timeout: float | None = None
    ) -> pb.TranslateResponse:
        return cast(pb.TranslateResponse, await self._call_unary(request, timeout))

    async def send_score(
        self, request: pb.ScoreRequest, timeout: float | None = None
    ) -> pb.ScoreResponse:
        return cast(pb.ScoreResponse, await self._call_unary(request, timeout))

    async def list_models(self, timeout: float | None = None) -> pb.ListModelsResponse:
        return cast(pb.ListModelsResponse, await self._call_unary(pb.ListModelsRequest(), timeout))

    @abstractmethod
    async def close(self) -> None: ...

    @abstractmethod
    async def _call_unary(self, request: Message, timeout: float | None) -> Message: ...

    @abstractmethod
    def _call_stream(
        self, items: AsyncIterator[StreamRequest]
    ) -> AsyncGenerator[StreamResponse]: ...

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def check_message_size(request: Message) -> None:
    """Raise InvalidArgument if `request` exceeds gRPC's message limit.

    gRPC itself would reject it as RESOURCE_EXHAUSTED, which clients retry.
    """
    byte_count = request.ByteSize()
    if byte_count > MAX_MESSAGE_BYTES:
        raise InvalidArgument(
            f"the request has {byte_count} bytes, and a message may have {MAX_MESSAGE_BYTES}"
        )


def _build_stream_item(request: pb.TranslateRequest, partial: bool) -> StreamRequest:
    item = StreamRequest(request=request, partial=partial)
    check_message_size(item)  # In process too, where the limit bounds a stream's memory.
    return item
