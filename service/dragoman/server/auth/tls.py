"""TLS for the gRPC and HTTP ports, with certificate rotation while the server runs."""

import ssl
from pathlib import Path
from typing import Any

import grpc

from dragoman.errors import InvalidArgument


class CertificateStore:
    """The server's current certificate. With `client_ca_path`, clients need one too (mutual TLS).

    Attributes:
        ssl_context: For the HTTP port. Each new connection switches to the latest context.
    """

    def __init__(self, certificate_path: Path, key_path: Path, client_ca_path: Path | None) -> None:
        self._certificate_path = certificate_path
        self._key_path = key_path
        self._client_ca_path = client_ca_path
        self.reload()

    def list_paths(self) -> list[Path]:
        paths = [self._certificate_path, self._key_path]
        if self._client_ca_path:
            paths.append(self._client_ca_path)
        return paths

    def reload(self) -> None:
        """Read the files again. Open connections are not affected.

        Raises:
            InvalidArgument: If the files are malformed or do not match. Nothing changes then.
            OSError: If a file cannot be read.
        """
        certificate = self._certificate_path.read_bytes()
        key = self._key_path.read_bytes()
        client_ca = self._client_ca_path.read_bytes() if self._client_ca_path else None
        try:
            self.ssl_context = self._create_ssl_context()
        except ssl.SSLError as error:
            paths = ", ".join(map(str, self.list_paths()))
            raise InvalidArgument(
                f"{paths} must be PEM, with an unencrypted key that matches the certificate: "
                f"{error.reason or 'unreadable'}"
            ) from None
        self._grpc_config = grpc.ssl_server_certificate_configuration(
            [(key, certificate)], root_certificates=client_ca
        )

    def create_grpc_credentials(self) -> grpc.ServerCredentials:
        """Return credentials for the gRPC port that follow later reloads."""
        active_config = self._grpc_config

        def fetch_changed_config() -> Any:
            nonlocal active_config
            if active_config is self._grpc_config:
                return None
            active_config = self._grpc_config
            return active_config

        return grpc.dynamic_ssl_server_credentials(
            active_config,
            fetch_changed_config,
            require_client_authentication=bool(self._client_ca_path),
        )

    def _create_ssl_context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self._certificate_path, self._key_path, password="")
        if self._client_ca_path:
            context.load_verify_locations(self._client_ca_path)
            context.verify_mode = ssl.CERT_REQUIRED
            # No session resumption: a resumed session would outlive the CA that verified its
            # client. Before TLS 1.3, sessions resume from a cache that Python cannot disable.
            context.minimum_version = ssl.TLSVersion.TLSv1_3
            context.num_tickets = 0
        context.sni_callback = self._switch_to_latest_context
        return context

    def _switch_to_latest_context(
        self, connection: ssl.SSLSocket | ssl.SSLObject, *_: object
    ) -> None:
        connection.context = self.ssl_context
