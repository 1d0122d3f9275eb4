"""Attaches and detaches the functions of a loaded BPF program, and gives access to its maps."""

import errno
import os
from dataclasses import dataclass, field
from functools import lru_cache

from stallwatch.probes.bpf import kernel, perf
from stallwatch.probes.bpf.maps import DROPPED, K, MapSpec, V
from stallwatch.probes.probe import Unavailable


def refusal(what: str, code: int | None) -> Unavailable:
    """Returns the error to raise when the kernel refuses `what` with this error number."""
    denied = code in (errno.EPERM, errno.ENOSYS)
    enable = "allow bpf() in this container or lockdown mode" if denied else "set STALLWATCH_DEBUG=1 to see why"
    return Unavailable(f"the kernel refused {what}: {os.strerror(code or 0).lower()}", enable)


@lru_cache(maxsize=1024)
def c_text(raw: bytes) -> str:
    """Decodes a C string from a fixed-size array."""
    return raw.partition(b"\0")[0].decode(errors="backslashreplace")


@dataclass
class BpfProgram:
    """Owns the descriptors of the functions, maps and links of one loaded C file.

    Nothing is pinned, so the kernel frees all of them when the process ends.
    """

    loader: str
    functions: dict[str, int] = field(default_factory=dict)
    sections: dict[str, str] = field(default_factory=dict)
    maps: dict[str, int] = field(default_factory=dict)
    _links: list[int] = field(default_factory=list)
    _temporary_links: dict[str, int] = field(default_factory=dict)
    _dropped: kernel.Map[int, int] | None = None

    def __del__(self) -> None:
        self.close()

    def map(self, spec: MapSpec[K, V]) -> kernel.Map[K, V]:
        return kernel.Map(self.maps[spec.name], spec)

    def dropped(self) -> int:
        """Returns how many events were lost to full maps since loading."""
        self._dropped = self._dropped or self.map(DROPPED)
        return self._dropped.get(0) or 0

    def attach(self, *choices: str) -> None:
        """Attaches the first of the functions that the kernel accepts."""
        code = None
        for name in choices:
            kind, _, tracepoint = self.sections[name].partition("/")
            try:
                self._links.append(
                    kernel.open_tracepoint(self.functions[name], tracepoint if kind == "raw_tp" else None)
                )
                return
            except OSError as error:
                code = error.errno
        raise refusal(f"to attach {choices[-1]}", code)

    def set_attached(self, name: str, wanted: bool) -> None:
        """Attaches or detaches a function that is needed only at times. `detach` leaves it alone."""
        if wanted and name not in self._temporary_links:
            self.attach(name)
            self._temporary_links[name] = self._links.pop()
        elif not wanted and name in self._temporary_links:
            os.close(self._temporary_links.pop(name))

    def attach_perf_event(self, name: str, fd: int) -> None:
        """Attaches a function to a perf event and enables it. It takes over `fd`, which `detach` closes."""
        self._links.append(fd)
        try:
            try:
                self._links.append(kernel.link_perf_event(self.functions[name], fd))
            except OSError:
                perf.set_program(fd, self.functions[name])
            perf.enable(fd)
        except OSError as error:
            raise refusal(f"to attach {name}", error.errno) from None

    def iterate(self, name: str) -> None:
        """Runs an iterator program to its end."""
        try:
            kernel.run_iterator(self.functions[name])
        except OSError as error:
            raise refusal(f"to run {name}", error.errno) from None

    def detach(self) -> None:
        while self._links:
            os.close(self._links.pop())

    def close(self) -> None:
        self.detach()
        for descriptors in (self._temporary_links, self.functions, self.maps):
            while descriptors:
                os.close(descriptors.popitem()[1])
