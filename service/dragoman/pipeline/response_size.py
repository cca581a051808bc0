"""Rejects a response that would exceed gRPC's message limit, before decoding if it can."""

from dataclasses import dataclass

from google.protobuf.message import Message

from dragoman.config.limits import MAX_MESSAGE_BYTES
from dragoman.decoding.search.base import DecodeRequest
from dragoman.decoding.search.forced import ForcedDecodingParams
from dragoman.engine.job import Job
from dragoman.errors import InvalidArgument

# Lower bounds on the serialized size of each part of a response.
TOKEN_BYTES = 3  # Its id and its piece.
TOKEN_SCORE_BYTES = 7
ALIGNMENT_LINK_BYTES = 12
ATTENTION_WEIGHT_BYTES = 4
HYPOTHESIS_BYTES = 36  # Its two scores, and its share of the enclosing messages.
# Upper bounds on what is added to a response after its size is checked.
STREAM_ENVELOPE_BYTES = 64
ASSIGNMENT_BYTES = 320


@dataclass(frozen=True)
class ResponseSizeLimit:
    """The checks raise InvalidArgument.

    They do nothing if `is_enforced` is false, as for a LocalClient.
    """

    is_enforced: bool

    def check_estimate(
        self, job: Job, hypothesis_count: int = 1, needs_hypotheses: bool = True
    ) -> None:
        """Check a lower bound for the response to `job`.

        Args:
            job: The job, before submission.
            hypothesis_count: Hypotheses per sequence.
            needs_hypotheses: False if the response can omit them, as a `brief` one does.
        """
        if not self.is_enforced:
            return
        byte_count = sum(
            _estimate_token_bytes(sequence.request, hypothesis_count) for sequence in job.sequences
        )
        if needs_hypotheses:
            byte_count += len(job.sequences) * hypothesis_count * HYPOTHESIS_BYTES
        _check_byte_count(byte_count)

    def check_messages(self, *messages: Message) -> None:
        """Check the total size of `messages`, which will be sent in one response."""
        if self.is_enforced:
            byte_count = sum(message.ByteSize() for message in messages)
            _check_byte_count(byte_count + STREAM_ENVELOPE_BYTES)

    def can_send(self, response: Message) -> bool:
        """Return whether `response` will fit once its assignment and timing are added."""
        max_bytes = MAX_MESSAGE_BYTES - ASSIGNMENT_BYTES - STREAM_ENVELOPE_BYTES
        return not self.is_enforced or response.ByteSize() <= max_bytes


def _estimate_token_bytes(request: DecodeRequest[object], hypothesis_count: int) -> int:
    if isinstance(request.search_params, ForcedDecodingParams):
        token_count = request.search_params.token_count
    else:
        # Half the expected length, so that a response that would fit is almost never rejected.
        output_length = max(request.min_length, request.estimated_output_length // 2)
        token_count = hypothesis_count * output_length
    bytes_per_token = TOKEN_BYTES
    if request.with_token_scores:
        bytes_per_token += TOKEN_SCORE_BYTES
    if request.with_alignment:
        bytes_per_token += ALIGNMENT_LINK_BYTES
    if request.with_attention:
        bytes_per_token += ATTENTION_WEIGHT_BYTES * len(request.source_tokens[request.text_slice])
    return token_count * bytes_per_token


def _check_byte_count(byte_count: int) -> None:
    if byte_count > MAX_MESSAGE_BYTES:
        raise InvalidArgument(
            f"the response would have {byte_count} bytes or more, and gRPC's limit on a message "
            f"(max_receive_message_length) is {MAX_MESSAGE_BYTES}; "
            "send fewer texts, or request fewer hypotheses"
        )
