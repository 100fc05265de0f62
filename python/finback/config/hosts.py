"""Which hosts are this machine alone."""

import ipaddress


def is_loopback(host: str) -> bool:
    """No name is looked up."""
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"
