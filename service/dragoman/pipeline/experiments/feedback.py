"""The Feedback RPC: counts a user's rating for the arm that produced the translation."""

import threading
from collections import OrderedDict

from dragoman.errors import InvalidArgument
from dragoman.pipeline.experiments.metrics import ExperimentMetrics
from dragoman.pipeline.experiments.registry import ExperimentRegistry
from dragoman.v1 import translation_pb2 as pb

RATING_LABELS = {pb.RATING_GOOD: "good", pb.RATING_BAD: "bad"}
MAX_REMEMBERED_TOKENS = 100_000


class FeedbackHandler:
    """Counts one rating per token, among the last MAX_REMEMBERED_TOKENS. It is thread-safe."""

    def __init__(self, metrics: ExperimentMetrics) -> None:
        self._metrics = metrics
        self._lock = threading.Lock()
        self._rated_token_hashes: OrderedDict[int, None] = OrderedDict()  # Oldest first.

    def handle_request(
        self, request: pb.FeedbackRequest, experiments: ExperimentRegistry
    ) -> pb.FeedbackResponse:
        if request.rating not in RATING_LABELS:
            raise InvalidArgument("must be RATING_GOOD or RATING_BAD", "rating")
        assignment = experiments.find_assignment(request.feedback_token)
        if not assignment or not self._try_remember_token(request.feedback_token):
            return pb.FeedbackResponse(counted=False)
        self._metrics.record_rating(assignment, RATING_LABELS[request.rating])
        return pb.FeedbackResponse(counted=True)

    def _try_remember_token(self, token: str) -> bool:
        """Record that `token` is rated. Return False if it already was."""
        token_hash = hash(token)
        with self._lock:
            if token_hash in self._rated_token_hashes:
                return False
            self._rated_token_hashes[token_hash] = None
            if len(self._rated_token_hashes) > MAX_REMEMBERED_TOKENS:
                self._rated_token_hashes.popitem(last=False)
            return True
