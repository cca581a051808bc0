"""Decides whether a connection stays on this computer, and whether it may carry a key."""

import ipaddress
import os

ALLOW_PLAINTEXT_KEYS_VARIABLE = "DRAGOMAN_ALLOW_PLAINTEXT_KEYS"
TRUE_VALUES = ("1", "on", "t", "true", "y", "yes")  # Those of the server's Boolean settings.


def is_loopback_host(host: str) -> bool:
    """Return whether `host`, a name or an IP address, is reachable only from this computer."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def are_plaintext_keys_allowed() -> bool:
    """Return whether the environment lets a client send a key over a network without TLS."""
    return os.environ.get(ALLOW_PLAINTEXT_KEYS_VARIABLE, "").lower() in TRUE_VALUES
