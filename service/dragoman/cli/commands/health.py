"""`dragoman health`: a readiness or liveness probe, by the gRPC health checking protocol."""

from argparse import ArgumentParser, Namespace
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

from dragoman.cli.options.server_connection import add_connection_arguments, read_connection_options
from dragoman.client.address import parse_server_address
from dragoman.client.channel import DEFAULT_ADDRESS, create_channel
from dragoman.client.rpc_errors import convert_rpc_errors
from dragoman.protocol.status_codes import LIVENESS_SERVICE_NAME

TIMEOUT_SECONDS = 5
EXIT_NOT_SERVING = 1


def add_arguments(parser: ArgumentParser) -> None:
    add_connection_arguments(
        parser, server_help=f"the server's gRPC port or health port (default: {DEFAULT_ADDRESS})"
    )
    parser.add_argument(
        "--liveness",
        action="store_true",
        help="check liveness (no decoding step is stuck) instead of readiness",
    )


def run(options: Namespace) -> int:
    address = options.server or DEFAULT_ADDRESS
    channel = create_channel(grpc, parse_server_address(address), read_connection_options(options))
    request = HealthCheckRequest(service=LIVENESS_SERVICE_NAME if options.liveness else "")
    with channel, convert_rpc_errors(address):
        stub: Any = HealthStub(channel)
        status = stub.Check(request, timeout=TIMEOUT_SECONDS).status
    print(HealthCheckResponse.ServingStatus.Name(status))
    return 0 if status == HealthCheckResponse.SERVING else EXIT_NOT_SERVING
