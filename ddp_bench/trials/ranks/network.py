"""Choosing the network interface for gloo in a job of several nodes.

gloo binds to the address of the host's name, which is often loopback, and ignores NCCL's choice.
The interface by which a node reaches the job's store is known to work.
"""

import ipaddress
import socket
from collections.abc import Iterable

import psutil

from ddp_bench.base.suppression import suppress


def address_towards(host: str) -> str | None:
    """This node's address on the route to `host`; None if that is loopback. It sends nothing."""
    with suppress(OSError):
        for family, kind, _, _, target in socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM):
            with socket.socket(family, kind) as probe:
                if probe.connect_ex(target) == 0:
                    address: str = probe.getsockname()[0]
                    return None if ipaddress.ip_address(address).is_loopback else address
    return None


def interface_towards(hosts: Iterable[str]) -> str | None:
    """The interface on the route to the first of `hosts` that is not reached by loopback."""
    address = next(filter(None, map(address_towards, hosts)), None)
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address.partition("%")[0] == address for entry in entries):
            return name
    return None
