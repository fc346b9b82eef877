"""Finds the network interface over which gloo reaches the other machines.

gloo takes the one that this machine's name leads to, which is often the loopback.
"""

import ipaddress
import os
import socket
from collections.abc import Callable
from typing import Any

import psutil

_SETTING = "GLOO_SOCKET_IFNAME"


def choose_for_gloo(exchange: Callable[[Any], list[Any]]) -> None:
    """Set it, unless the user has. `exchange` gives every rank's value. All ranks call this."""
    own = _address_towards(os.environ["MASTER_ADDR"])
    outer = [each for each in exchange(own) if not ipaddress.ip_address(each).is_loopback]
    if _SETTING in os.environ or not outer:
        return
    own = (
        own if own in outer else _address_towards(outer[0])
    )  # Rank 0's machine reaches itself by the loopback.
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address.partition("%")[0] == own for each in addresses):
            os.environ[_SETTING] = name


def _address_towards(host: str) -> str:
    family, kind, _, _, address = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM))  # IPv4, if it has.
    with socket.socket(family, kind) as probe:
        probe.connect(address)  # It picks a route, and sends nothing.
        return str(probe.getsockname()[0]).partition("%")[0]
