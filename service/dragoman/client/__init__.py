"""The Python clients: remote (gRPC) or local (in process), and blocking or asyncio.

All four have the methods of `Translator`:

    with Client("localhost:50051") as client:
        response = client.translate(["A dog runs."], model="attention", strategy=Beam(size=12))
"""

from dragoman.client.base import AsyncTranslator, Translator
from dragoman.client.local import AsyncLocalClient, LocalClient
from dragoman.client.remote import AsyncClient, Client
from dragoman.client.repeated_strings import accept_single_strings
from dragoman.client.requests import score_request, translate_request
from dragoman.v1.translation_pb2 import (
    Arm,
    Beam,
    Candidate,
    Constraints,
    Decoding,
    Exact,
    FinishReason,
    Flag,
    Greedy,
    Mbr,
    Sample,
)

accept_single_strings(Arm)
accept_single_strings(Constraints)

__all__ = [
    "Arm",
    "AsyncClient",
    "AsyncLocalClient",
    "AsyncTranslator",
    "Beam",
    "Candidate",
    "Client",
    "Constraints",
    "Decoding",
    "Exact",
    "FinishReason",
    "Flag",
    "Greedy",
    "LocalClient",
    "Mbr",
    "Sample",
    "Translator",
    "score_request",
    "translate_request",
]
