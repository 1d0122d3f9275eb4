"""Decides which host names refer to the same machine."""

import re
from collections import defaultdict
from dataclasses import dataclass

# What a host calls itself early in its boot, or if nobody has named it.
_DEFAULT_NAMES = ("localhost", "ubuntu", "debian", "fedora", "archlinux", "linux", "none")
_ADDRESS = re.compile(r"[\d.]+")


def is_default_name(name: str) -> bool:
    return name.partition(".")[0].lower() in _DEFAULT_NAMES


@dataclass(eq=False)
class Host:
    """Holds the shortest and the longest name under which one machine was seen."""

    shortest: str
    longest: str
    has_namesake: bool = False
    """A host in another domain has the same short name."""

    @property
    def name(self) -> str:
        return self.longest if self.has_namesake else self.shortest


class HostNames:
    """Maps names to hosts.

    A short name and a fully qualified one are one host. Equal short names in two domains are two.
    """

    def __init__(self) -> None:
        self._by_short_name: defaultdict[str, list[Host]] = defaultdict(list)

    def __len__(self) -> int:
        return sum(map(len, self._by_short_name.values()))

    def host(self, name: str) -> Host:
        """Returns the host with this name, and adds it if it is new."""
        name = name.rstrip(".")
        namesakes = self._by_short_name[name if _ADDRESS.fullmatch(name) else name.partition(".")[0].lower()]
        for host in namesakes:
            shorter, longer = sorted((name, host.longest), key=len)
            if f"{longer}.".lower().startswith(f"{shorter}.".lower()):
                host.shortest, host.longest = min(host.shortest, name, key=len), longer
                return host
        namesakes.append(Host(name, name))
        for host in namesakes[-2:]:
            host.has_namesake = len(namesakes) > 1
        return namesakes[-1]
