"""Normalizes host names, so that two spellings of one host count as the same source."""

LOOPBACK_NAMES = ("localhost", "127.0.0.1", "::1")


def canonical_host(address: str) -> str:
    """One spelling for the host that `address` starts with: lower case, and `localhost` for the loopback address."""
    host, slash, rest = address.partition("/")
    host = host.lower().strip("[]").removesuffix(".")
    return ("localhost" if host in LOOPBACK_NAMES else host) + slash + rest
