"""Names the addresses of kernel code, from `/proc/kallsyms`."""

import re
import sys
import zlib
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import islice

from stallwatch.errors import reason
from stallwatch.probes.host import Host
from stallwatch.probes.probe import Unavailable

UNKNOWN = "[unknown]"
# Some kernels start a stack with perf's marker of its context.
FIRST_MARKER = 2**64 - 4095
MAX_FUNCTION_BYTES = 1 << 17
# These frames mean real interrupt work. A bare interrupt entry or a timer only wakes the idle task.
_INTERRUPT_WORK = ("handle_irq_event", "handle_softirqs", "__do_softirq", "__softirqentry_text_start")
# Function padding is listed as __pfx_NAME, and never runs. An address of 0 is hidden from this user.
_FUNCTION = re.compile(rb"\n(?!0+ )([0-9a-f]+) [tTwW] (?!__pfx_|\$)([^\n]+)")
LINES_AT_ONCE = 2048
NAMES_IN_BLOCK = 128
MAX_NAMED = 2048


def is_idle(frames: tuple[str, ...]) -> bool:
    """Returns whether a stack of the idle task is really idle. It is busy only while it serves an interrupt."""
    return not any(frame.startswith(_INTERRUPT_WORK) for frame in frames)


class KernelSymbols:
    """Holds the kernel's functions, with their names compressed: as Python objects they would take over 20 MiB."""

    def __init__(self, kallsyms: Iterable[bytes]) -> None:
        self._addresses = array("Q")
        self._places = array("I")
        """For each address, its name's block times `NAMES_IN_BLOCK`, plus the name's position in that block."""
        self._blocks: list[bytes] = []
        self._named: dict[int, str] = {}
        """New stacks mostly have the addresses of earlier ones."""
        lines = iter(kallsyms)
        while text := b"\n".join(islice(lines, LINES_AT_ONCE)):
            rows = _FUNCTION.findall(b"\n" + text.replace(b"\t", b" "))
            addresses, first = [int(address, 16) for address, _ in rows], NAMES_IN_BLOCK * len(self._blocks)
            places = range(first, first + len(rows))
            for start in range(0, len(rows), NAMES_IN_BLOCK):
                names = b"\n".join([name for _, name in rows[start : start + NAMES_IN_BLOCK]])
                self._blocks.append(zlib.compress(names, 1))
            # The kernel's own symbols come sorted, and those of modules have to be inserted.
            if addresses == sorted(addresses) and self._addresses[-1:].tolist() <= addresses[:1]:
                self._addresses.extend(addresses)
                self._places.extend(places)
                continue
            for address, place in zip(addresses, places, strict=True):
                index = bisect_right(self._addresses, address)
                self._addresses.insert(index, address)
                self._places.insert(index, place)

    def __len__(self) -> int:
        return len(self._addresses)

    def __contains__(self, symbol: str) -> bool:
        wanted = [f"\n{symbol}{end}".encode() for end in "\n "]
        blocks = (b"\n%b\n" % zlib.decompress(block) for block in self._blocks)
        return any(name in block for block in blocks for name in wanted)

    def frames(self, addresses: Sequence[int]) -> tuple[str, ...]:
        """Names a stack whose addresses come innermost first, and returns the frames outermost first."""
        if len(self._named) > MAX_NAMED:
            self._named = {}
        code, named = [address for address in addresses if address < FIRST_MARKER], self._named
        # A caller's address is where the call returns to, which may already be the next function.
        running = [*(address - 1 for address in code[:0:-1]), *code[:1]]
        return tuple(named.get(address) or named.setdefault(address, self.name(address)) for address in running)

    def name(self, address: int) -> str:
        """Returns `symbol` or `symbol [module]`, but never the address, which must not leave the daemon."""
        index = bisect_right(self._addresses, address) - 1
        if index < 0 or address - self._addresses[index] > MAX_FUNCTION_BYTES:
            return UNKNOWN
        block, position = divmod(self._places[index], NAMES_IN_BLOCK)
        return sys.intern(zlib.decompress(self._blocks[block]).split(b"\n")[position].decode(errors="replace"))


def shared_symbols(host: Host) -> KernelSymbols:
    """Returns the one copy that serves all probes. It is read again when modules have come or gone."""
    rows = map(str.split, (host.text("/proc/modules") or "").splitlines())
    return _read_symbols(tuple((*row[:1], *row[5:6]) for row in rows))


@lru_cache(maxsize=1)
def _read_symbols(modules: object) -> KernelSymbols:
    """Reads `/proc/kallsyms`. `modules` serves only as the cache's key."""
    try:
        with open("/proc/kallsyms", "rb") as kallsyms:
            symbols = KernelSymbols(kallsyms)
    except OSError as error:
        raise Unavailable(f"cannot read /proc/kallsyms: {reason(error)}") from None
    if not symbols:
        raise Unavailable("kernel symbols are hidden", "grant CAP_SYSLOG, and keep kernel.kptr_restrict under 2")
    return symbols
