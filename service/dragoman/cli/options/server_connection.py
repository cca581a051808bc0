"""The flags for connecting to a server.

No flag takes the API key itself, because other users can read a process's arguments.
"""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from dragoman.client.channel import ConnectionOptions
from dragoman.files.line_reader import read_all_lines

DEFAULT_SERVER_HELP = (
    "send requests to this server instead of running the model in process; give several replicas "
    "as IP:PORT,IP:PORT"
)


def add_connection_arguments(
    parser: ArgumentParser, server_help: str = DEFAULT_SERVER_HELP
) -> None:
    """Add --server, and the flags that `read_connection_options` reads."""
    group = parser.add_argument_group("server connection")
    group.add_argument("--server", metavar="HOST:PORT", help=server_help)
    group.add_argument(
        "--api-key-file",
        type=Path,
        metavar="FILE",
        help="read the API key from FILE (default: the DRAGOMAN_API_KEY environment variable)",
    )
    group.add_argument(
        "--tls",
        action="store_true",
        help="use TLS, and verify the server against the system's certificate authorities",
    )
    group.add_argument(
        "--tls-ca",
        type=Path,
        metavar="FILE",
        help="use TLS, and verify the server against the CA certificate in this PEM file",
    )
    group.add_argument(
        "--tls-server-name",
        metavar="NAME",
        help="use TLS, and expect NAME in the server's certificate (default: the first host of "
        "--server)",
    )
    group.add_argument(
        "--tls-client-cert",
        type=Path,
        metavar="FILE",
        help="the client certificate for mutual TLS, in PEM format",
    )
    group.add_argument(
        "--tls-client-key",
        type=Path,
        metavar="FILE",
        help="the private key of --tls-client-cert, in PEM format",
    )


def read_connection_options(options: Namespace) -> ConnectionOptions:
    """Convert the connection flags, reading the file of --api-key-file."""
    api_key = None
    if options.api_key_file:
        api_key = " ".join(read_all_lines(options.api_key_file, "utf-8"))
    return ConnectionOptions(
        api_key=api_key,
        tls=options.tls,
        tls_ca=options.tls_ca,
        tls_server_name=options.tls_server_name,
        tls_cert=options.tls_client_cert,
        tls_key=options.tls_client_key,
    )
