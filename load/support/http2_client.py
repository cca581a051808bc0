"""A minimal gRPC client that writes unary calls to a loopback socket as raw HTTP/2 frames.

Generating overload through grpcio takes a quarter of a core from the server under test. This client
sends serialized messages, and parses only the trailers of each response. See RFC 9113 for HTTP/2,
and RFC 7541 for HPACK.
"""

import asyncio
import socket
import struct
from collections import deque
from collections.abc import Callable, Iterator
from itertools import count
from typing import NamedTuple

from grpc import StatusCode

from load.support.request_generator import is_loopback

CONNECTION_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"

# Frame types.
DATA = 0
HEADERS = 1
RST_STREAM = 3
SETTINGS = 4
PING = 6
GOAWAY = 7
WINDOW_UPDATE = 8

# Frame flags.
NO_FLAGS = 0
END_STREAM = 1
ACK = 1
END_HEADERS = 4

SETTINGS_HEADER_TABLE_SIZE = 1
SETTINGS_INITIAL_WINDOW_SIZE = 4
CONNECTION_STREAM_ID = 0

INITIAL_WINDOW_BYTES = 65_535
RECEIVE_WINDOW_BYTES = 1 << 30
RECEIVE_BUFFER_BYTES = 1 << 16
MAX_FRAME_BYTES = 16_384
CONNECT_TIMEOUT_SECONDS = 10

FRAME_HEADER = struct.Struct("!IBI")  # 24-bit length and 8-bit type, flags, stream id.
MESSAGE_HEADER = struct.Struct("!?I")  # gRPC's compressed flag and message length.
MAX_MESSAGE_BYTES = MAX_FRAME_BYTES - MESSAGE_HEADER.size  # A request is a single DATA frame.
STATUS_CODES_BY_TRAILER = {b"%d" % code.value[0]: code for code in StatusCode}


class CallStatus(NamedTuple):
    code: StatusCode
    has_retry_hint: bool = False


class Http2Channel:
    """Calls one unary method, and reconnects when the server closes the connection.

    It must be created inside a running event loop, and raises ValueError unless `address` is a
    loopback address.
    """

    def __init__(self, address: str, method_path: str, api_key: str, timeout_seconds: int) -> None:
        if not is_loopback(address):
            raise ValueError(f"{address} is not a loopback address")
        headers = {
            ":method": "POST",
            ":scheme": "http",
            ":path": method_path,
            ":authority": address,
            "te": "trailers",
            "content-type": "application/grpc",
            "grpc-timeout": f"{timeout_seconds}S",
            "authorization": f"Bearer {api_key}",
        }
        # HPACK literals without indexing. Names and values must be shorter than 127 bytes.
        self._header_block = b"".join(
            f"\0{len(name):c}{name}{len(value):c}{value}".encode("ascii")
            for name, value in headers.items()
        )
        self._address = address
        self._timeout_seconds = timeout_seconds
        self._loop = asyncio.get_running_loop()
        self._pending_calls: deque[tuple[bytes, asyncio.Future[CallStatus]]] = deque()
        self._connections = [_Connection(address, on_read=self._send_pending_calls)]

    async def call_unary(self, message: bytes) -> CallStatus:
        """Send a serialized request, and return the call's status. The response is discarded.

        Raises:
            ValueError: If `message` is longer than MAX_MESSAGE_BYTES.
        """
        if len(message) > MAX_MESSAGE_BYTES:
            raise ValueError(
                f"the request has {len(message)} bytes, and the limit is {MAX_MESSAGE_BYTES}"
            )
        if not self._pending_calls:  # The calls of one event loop iteration share one write.
            self._loop.call_soon(self._send_pending_calls)
        future: asyncio.Future[CallStatus] = self._loop.create_future()
        self._pending_calls.append((MESSAGE_HEADER.pack(False, len(message)) + message, future))
        try:
            async with asyncio.timeout(self._timeout_seconds):
                return await future
        except TimeoutError:
            return CallStatus(StatusCode.DEADLINE_EXCEEDED)

    def close(self) -> None:
        for connection in self._connections:
            connection.close()

    def _send_pending_calls(self) -> None:
        """Send as many calls as the flow-control window allows, reconnecting first if needed."""
        pending_calls = self._pending_calls
        if pending_calls and not self._connections[-1].accepts_streams:
            try:
                self._connections.append(_Connection(self._address, self._send_pending_calls))
            except OSError:
                while pending_calls:
                    _, future = pending_calls.popleft()
                    _complete_call(future, CallStatus(StatusCode.UNAVAILABLE))
        connection = self._connections[-1]
        while pending_calls:
            body, future = pending_calls[0]
            if len(body) > connection.send_window_bytes:
                break
            pending_calls.popleft()
            connection.open_stream(self._header_block, body, future)
        connection.flush()


class _Connection:
    """One HTTP/2 connection. It calls `on_read` after each read, which may have freed window."""

    def __init__(self, address: str, on_read: Callable[[], None]) -> None:
        host, _, port = address.rpartition(":")
        self._socket = socket.create_connection(
            (host.strip("[]"), int(port)), timeout=CONNECT_TIMEOUT_SECONDS
        )
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.accepts_streams = True
        self.send_window_bytes = INITIAL_WINDOW_BYTES
        self._on_read = on_read
        self._stream_ids = count(1, 2)  # A client's streams have odd ids.
        self._futures_by_stream: dict[int, asyncio.Future[CallStatus]] = {}
        self._read_buffer = b""
        self._write_buffer = bytearray(CONNECTION_PREFACE)
        self._unacknowledged_bytes = 0

        # Without a dynamic table, the server sends each response's headers as literals.
        settings = struct.pack("!HI", SETTINGS_HEADER_TABLE_SIZE, 0)
        settings += struct.pack("!HI", SETTINGS_INITIAL_WINDOW_SIZE, RECEIVE_WINDOW_BYTES)
        self._write_frame(SETTINGS, NO_FLAGS, CONNECTION_STREAM_ID, settings)
        self._write_window_update(RECEIVE_WINDOW_BYTES)
        asyncio.get_running_loop().add_reader(self._socket, self._read_frames)

    def open_stream(
        self, header_block: bytes, body: bytes, future: asyncio.Future[CallStatus]
    ) -> None:
        stream_id = next(self._stream_ids)
        self._futures_by_stream[stream_id] = future
        self._write_frame(HEADERS, END_HEADERS, stream_id, header_block)
        self._write_frame(DATA, END_STREAM, stream_id, body)
        self.send_window_bytes -= len(body)

    def flush(self) -> None:
        try:
            if self._write_buffer:
                self._socket.sendall(self._write_buffer)
        except OSError:
            self.close()
        self._write_buffer.clear()

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            asyncio.get_running_loop().remove_reader(self._socket)
            self._socket.close()
        self._fail_streams_after(0)

    def _write_frame(self, frame_type: int, flags: int, stream_id: int, payload: bytes) -> None:
        length_and_type = len(payload) << 8 | frame_type
        self._write_buffer += FRAME_HEADER.pack(length_and_type, flags, stream_id) + payload

    def _write_window_update(self, byte_count: int) -> None:
        self._write_frame(WINDOW_UPDATE, NO_FLAGS, CONNECTION_STREAM_ID, byte_count.to_bytes(4))

    def _read_frames(self) -> None:
        try:
            chunk = self._socket.recv(RECEIVE_BUFFER_BYTES)
        except OSError:
            chunk = b""
        if not chunk:
            self.close()
        data = self._read_buffer + chunk
        offset = 0
        while offset + FRAME_HEADER.size <= len(data):
            length_and_type, flags, stream_id = FRAME_HEADER.unpack_from(data, offset)
            payload_start = offset + FRAME_HEADER.size
            payload_end = payload_start + (length_and_type >> 8)
            if payload_end > len(data):
                break
            frame_type = length_and_type & 0xFF
            self._handle_frame(frame_type, flags, stream_id, data[payload_start:payload_end])
            offset = payload_end
        self._read_buffer = data[offset:]
        self.flush()
        self._on_read()

    def _handle_frame(self, frame_type: int, flags: int, stream_id: int, payload: bytes) -> None:
        if frame_type == HEADERS and flags & END_STREAM:
            _complete_call(self._futures_by_stream.pop(stream_id, None), _parse_trailers(payload))
        elif frame_type == DATA:
            self._unacknowledged_bytes += len(payload)
            if self._unacknowledged_bytes > RECEIVE_WINDOW_BYTES // 2:
                self._write_window_update(self._unacknowledged_bytes)
                self._unacknowledged_bytes = 0
        elif frame_type == RST_STREAM:
            future = self._futures_by_stream.pop(stream_id, None)
            _complete_call(future, CallStatus(StatusCode.CANCELLED))
        elif frame_type == WINDOW_UPDATE and stream_id == CONNECTION_STREAM_ID:
            self.send_window_bytes += int.from_bytes(payload)
        elif frame_type == SETTINGS and not flags & ACK:
            self._write_frame(SETTINGS, ACK, CONNECTION_STREAM_ID, b"")
        elif frame_type == PING and not flags & ACK:
            self._write_frame(PING, ACK, CONNECTION_STREAM_ID, payload)
        elif frame_type == GOAWAY:
            self._fail_streams_after(int.from_bytes(payload[:4]))

    def _fail_streams_after(self, last_stream_id: int) -> None:
        """Accept no more streams, and fail those with ids above `last_stream_id`."""
        self.accepts_streams = False
        for stream_id in list(self._futures_by_stream):
            if stream_id > last_stream_id:
                future = self._futures_by_stream.pop(stream_id)
                _complete_call(future, CallStatus(StatusCode.UNAVAILABLE))


def _complete_call(future: asyncio.Future[CallStatus] | None, status: CallStatus) -> None:
    if future and not future.done():
        future.set_result(status)


def _parse_trailers(header_block: bytes) -> CallStatus:
    trailers = dict(_decode_literal_headers(header_block))
    code = STATUS_CODES_BY_TRAILER.get(trailers.get(b"grpc-status", b""), StatusCode.UNKNOWN)
    retry_milliseconds = trailers.get(b"grpc-retry-pushback-ms", b"")
    return CallStatus(code, has_retry_hint=retry_milliseconds.isdigit())


def _decode_literal_headers(header_block: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield the name and value of each HPACK field whose name is a literal.

    Huffman-coded strings are not decoded. gRPC's server uses them only for binary values, and a
    Huffman-coded status would be counted as UNKNOWN.
    """
    offset = 0

    def read_integer(prefix_mask: int) -> int:
        nonlocal offset
        value = header_block[offset] & prefix_mask
        offset += 1
        shift = 0
        has_continuation = value == prefix_mask
        while has_continuation:
            value += (header_block[offset] & 0x7F) << shift
            has_continuation = header_block[offset] > 0x7F
            offset += 1
            shift += 7
        return value

    def read_string() -> bytes:
        nonlocal offset
        length = read_integer(0x7F)
        offset += length
        return header_block[offset - length : offset]

    while offset < len(header_block):
        first_byte = header_block[offset]
        if first_byte >= 0x80:  # An indexed field.
            read_integer(0x7F)
        elif first_byte >> 5 == 1:  # A dynamic table size update.
            read_integer(0x1F)
        elif read_integer(0x3F if first_byte >= 0x40 else 0x0F):  # An indexed name.
            read_string()
        else:
            yield read_string(), read_string()
