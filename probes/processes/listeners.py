"""Finds the TCP sockets on which processes listen, in any network namespace, from `/proc`."""

import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from itertools import islice
from typing import NamedTuple

from stallwatch.probes.host import Host

MAX_PIDS, MAX_DESCRIPTORS, MAX_LISTENERS = 64, 1024, 4096
_LISTEN = "0A"

Address = IPv4Address | IPv6Address


class Listener(NamedTuple):
    """Describes a listening socket, and names one process that holds it."""

    address: Address
    port: int
    pid: int


def plain_address(text: str | bytes) -> Address:
    """Parses an address. One of IPv4 that is written as IPv6 is returned as the former."""
    address = ip_address(text.partition("%")[0] if isinstance(text, str) else text)
    return (isinstance(address, IPv6Address) and address.ipv4_mapped) or address


def _listening(host: Host, pid: int) -> Iterator[tuple[str, Address, int]]:
    """Yields the inode, address and port of each listener in a process's namespace.

    The kernel lists these first, so the connections, which may be many, are not read.
    """
    for name in ("tcp", "tcp6"):
        with suppress(OSError), open(host.resolve(f"/proc/{pid}/net/{name}"), buffering=1024) as file:
            for fields in map(str.split, islice(file, 1, MAX_LISTENERS)):
                if fields[3] != _LISTEN:
                    break
                words, _, port = fields[1].partition(":")
                packed = b"".join(int(word, 16).to_bytes(4, sys.byteorder) for word in re.findall(".{8}", words))
                yield f"socket:[{fields[9]}]", plain_address(packed), int(port, 16)


def namespace_of(host: Host, pid: int | str) -> str | None:
    return host.link(f"/proc/{pid}/ns/net")


def listeners_of(host: Host, pids: Iterable[int]) -> list[Listener]:
    """Returns the sockets on which these processes listen. A server opens them early, so they have low descriptors."""
    holders: dict[str, int] = {}
    namespaces: dict[str | None, int] = {}
    for pid in islice(pids, MAX_PIDS):
        links = (host.link(f"/proc/{pid}/fd/{fd}") for fd in host.numbered(f"/proc/{pid}/fd")[:MAX_DESCRIPTORS])
        if sockets := [link for link in links if link and link.startswith("socket:")]:
            holders = dict.fromkeys(sockets, pid) | holders
            namespaces.setdefault(namespace_of(host, pid), pid)
    return [
        Listener(address, port, holders[inode])
        for pid in namespaces.values()
        for inode, address, port in _listening(host, pid)
        if inode in holders
    ]


def has_address(host: Host, pid: int | str, address: Address) -> bool:
    """Tells whether an address, as we would connect to it, leads into the network namespace of a process."""
    if address.is_loopback:
        return namespace_of(host, pid) == namespace_of(host, "self")
    if isinstance(address, IPv6Address):
        return address.packed.hex() in (host.text(f"/proc/{pid}/net/if_inet6") or "")
    routes = host.text(f"/proc/{pid}/net/fib_trie") or ""
    return bool(re.search(rf" {re.escape(str(address))}\n(?: +/.*\n)*? +/32 host LOCAL", routes))
