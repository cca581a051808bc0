"""Creates a client's gRPC channel: its target, its credentials and its service config."""

import json
import os
from importlib.resources import files
from pathlib import Path
from typing import Any, TypedDict

import grpc

from dragoman.client.address import ServerAddress
from dragoman.config.hosts import ALLOW_PLAINTEXT_KEYS_VARIABLE, are_plaintext_keys_allowed
from dragoman.config.limits import MAX_MESSAGE_BYTES
from dragoman.errors import InvalidArgument

DEFAULT_ADDRESS = "127.0.0.1:50051"
CHANNEL_OPTIONS = (
    # Otherwise a new client would share an older one's connection, and its reconnect backoff.
    ("grpc.use_local_subchannel_pool", 1),
    # gRPC retries only a call that fits, with its metadata. The default is 256 KiB.
    ("grpc.per_rpc_retry_buffer_size", 2 * MAX_MESSAGE_BYTES),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 2000),
    # Keepalive detects a frozen or unreachable replica within 30 seconds.
    ("grpc.keepalive_time_ms", 15_000),
    ("grpc.keepalive_timeout_ms", 15_000),
    ("grpc.http2.ping_timeout_ms", 15_000),
    ("grpc.http2.max_pings_without_data", 0),
)


class ConnectionOptions(TypedDict, total=False):
    """The keyword arguments of `Client` and `AsyncClient`.

    Attributes:
        api_key: The API key. The default is the variable DRAGOMAN_API_KEY.
        tls: Whether to use TLS. Any other `tls_` option implies it.
        tls_ca: A PEM file of the CAs that verify the server. The default is the system's.
        tls_cert: A PEM file of the client's certificate, for mutual TLS.
        tls_key: A PEM file of the private key of `tls_cert`.
        tls_server_name: The name that the server's certificate must have. The default is the
            address's host, or for a list of addresses, the first one's.
        allow_plaintext_keys: Whether the API key may go to another computer without TLS.
        retries: Whether to retry after UNAVAILABLE and RESOURCE_EXHAUSTED. The default is True.
    """

    api_key: str | None
    tls: bool
    tls_ca: str | Path | None
    tls_cert: str | Path | None
    tls_key: str | Path | None
    tls_server_name: str | None
    allow_plaintext_keys: bool
    retries: bool


def create_channel(grpc_module: Any, address: ServerAddress, options: ConnectionOptions) -> Any:
    """Return a channel of `grpc_module`, which is `grpc` or `grpc.aio`.

    Raises:
        InvalidArgument: If a TLS file is malformed.
    """
    service_config = _build_service_config(use_retries=options.get("retries", True))
    channel_options = [*CHANNEL_OPTIONS, ("grpc.service_config", service_config)]
    if address.is_local:  # gRPC would send even these connections to $http_proxy.
        channel_options.append(("grpc.enable_http_proxy", 0))
    if not _uses_tls(options):
        return grpc_module.insecure_channel(address.target, channel_options)
    server_name = options.get("tls_server_name")
    if not server_name and len(address.endpoints) > 1:
        server_name = address.endpoints[0]  # gRPC would expect the whole list in the certificate.
    if server_name:
        channel_options.append(("grpc.default_authority", server_name))
    return grpc_module.secure_channel(
        address.target, _load_tls_credentials(options), channel_options
    )


def build_auth_metadata(
    address: ServerAddress, options: ConnectionOptions
) -> tuple[tuple[str, str], ...]:
    """Return the metadata that carries the API key, which is empty if there is no key.

    Raises:
        InvalidArgument: If the key is malformed, or would cross a network unencrypted.
    """
    api_key = (options.get("api_key") or os.environ.get("DRAGOMAN_API_KEY", "")).strip()
    if not api_key:
        return ()
    if not (api_key.isascii() and api_key.isprintable()) or " " in api_key:
        raise InvalidArgument("the API key must be one word of ASCII: the key alone, with no name")
    allows_plaintext = options.get("allow_plaintext_keys") or are_plaintext_keys_allowed()
    if not (address.is_local or _uses_tls(options) or allows_plaintext):
        raise InvalidArgument(
            f"the API key would be sent to {address.target} unencrypted; use TLS, or if the "
            f"network encrypts it, set {ALLOW_PLAINTEXT_KEYS_VARIABLE}=true"
        )
    return (("authorization", f"Bearer {api_key}"),)


def _build_service_config(use_retries: bool) -> str:
    """Return the published service config as JSON, without its retries unless `use_retries`."""
    config = json.loads((files("dragoman.v1") / "service_config.json").read_text("utf-8"))
    if not use_retries:
        del config["methodConfig"]
        del config["retryThrottling"]
    return json.dumps(config)


def _uses_tls(options: ConnectionOptions) -> bool:
    return any(value for name, value in options.items() if name.startswith("tls"))


def _load_tls_credentials(options: ConnectionOptions) -> grpc.ChannelCredentials:
    ca_path = options.get("tls_ca")
    key_path = options.get("tls_key")
    certificate_path = options.get("tls_cert")
    if bool(key_path) != bool(certificate_path):
        raise InvalidArgument("a client's certificate and its key must be given together")
    return grpc.ssl_channel_credentials(
        root_certificates=_read_pem_file(ca_path),
        private_key=_read_pem_file(key_path),
        certificate_chain=_read_pem_file(certificate_path),
    )


def _read_pem_file(path: str | Path | None) -> bytes | None:
    if not path:
        return None
    content = Path(path).read_bytes()
    if b"-----BEGIN" not in content:
        raise InvalidArgument(f"{path} is not PEM")
    return content
