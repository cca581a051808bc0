"""Parses the server address that a client is given."""

import ipaddress
from typing import NamedTuple

from dragoman.config.hosts import is_loopback_host
from dragoman.errors import InvalidArgument

UNIX_SOCKET_SCHEMES = ("unix:", "unix-abstract:")
ADDRESS_LIST_SCHEMES = ("ipv4:", "ipv6:")
URL_SCHEMES = ("http://", "https://", "grpc://", "grpcs://")


class ServerAddress(NamedTuple):
    """A gRPC `target`, and its `endpoints` as HOST:PORT. A Unix socket has none."""

    target: str
    endpoints: list[str]

    @property
    def is_local(self) -> bool:
        """Whether connections stay on this computer."""
        return all(is_loopback_host(_get_host(endpoint)) for endpoint in self.endpoints)


def parse_server_address(address: str) -> ServerAddress:
    """Parse a gRPC target, or a comma-separated list of IP addresses with ports.

    Raises:
        InvalidArgument: If `address` is a URL, or a malformed list.
    """
    address = address.strip()
    if address.lower().startswith(URL_SCHEMES):
        scheme = address.partition(":")[0]
        raise InvalidArgument(
            f"the server address must be HOST:PORT with the gRPC port, and not start with "
            f"{scheme}://; TLS is a separate option"
        )
    if address.startswith(UNIX_SOCKET_SCHEMES):
        return ServerAddress(address, endpoints=[])
    if address.startswith(ADDRESS_LIST_SCHEMES):
        return ServerAddress(address, address.partition(":")[2].lstrip("/").split(","))
    if "," in address:
        endpoints = [endpoint.strip() for endpoint in address.split(",")]
        return ServerAddress(_build_list_target(endpoints), endpoints)
    # In "dns://RESOLVER/HOST:PORT", the endpoint follows the last slash.
    return ServerAddress(address, [address.removeprefix("dns:").rpartition("/")[2]])


def _build_list_target(endpoints: list[str]) -> str:
    """Convert `endpoints` to gRPC's `ipv4:` or `ipv6:` syntax, which takes no hostnames."""
    endpoints = [endpoint.replace("localhost:", "127.0.0.1:") for endpoint in endpoints]
    try:
        # The unpacking also raises ValueError, if the versions differ.
        [ip_version] = {ipaddress.ip_address(_get_host(endpoint)).version for endpoint in endpoints}
    except ValueError:
        raise InvalidArgument(
            "a list of servers must be all IPv4 or all IPv6 addresses, with ports; "
            "or give one hostname that resolves to them all"
        ) from None
    return f"ipv{ip_version}:{','.join(endpoints)}"


def _get_host(endpoint: str) -> str:
    if endpoint.startswith("["):
        return endpoint[1:].partition("]")[0]
    return endpoint.rsplit(":", maxsplit=1)[0]
