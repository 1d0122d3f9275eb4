"""Names of kernel code addresses, packed into arrays: as Python objects they would take over 20 MiB."""

from array import array
from bisect import bisect_right
from collections.abc import Iterable

UNKNOWN = "[unknown]"
MAX_FUNCTION_BYTES = 1 << 17


class KernelSymbols:
    def __init__(self, kallsyms: Iterable[bytes]) -> None:
        self._addresses = array("Q")
        self._offsets = array("I")
        self._names = bytearray()
        for line in kallsyms:
            fields = line.split()
            # Function padding is listed as __pfx_NAME, and never runs.
            if len(fields) < 3 or fields[1] not in b"tTwW" or fields[2].startswith((b"__pfx_", b"$")):
                continue
            address = int(fields[0], 16)
            if not address:  # hidden from this user
                continue
            # The kernel's own come sorted; each module's are put in their place.
            index = bisect_right(self._addresses, address)
            self._addresses.insert(index, address)
            self._offsets.insert(index, len(self._names))
            self._names += b" ".join(fields[2:4]) + b"\n"

    def __len__(self) -> int:
        return len(self._addresses)

    def name(self, address: int) -> str:
        """`symbol`, or `symbol [module]`. Never the address, which must not leave the daemon."""
        index = bisect_right(self._addresses, address) - 1
        if index < 0 or address - self._addresses[index] > MAX_FUNCTION_BYTES:
            return UNKNOWN
        start = self._offsets[index]
        return self._names[start : self._names.index(b"\n", start)].decode(errors="replace")
