"""Parses a PCI function's configuration space, whether it comes from sysfs or from a hex dump."""

from collections.abc import Callable, Iterator

from msgspec import Struct

from stallwatch.samples.devices import PcieLink, Port, speed_of

Read = Callable[[int, int], bytes]
"""Takes an offset and a size. It gives fewer bytes beyond what can be read."""

PORTS: dict[int, Port] = {4: "root", 5: "upstream", 6: "downstream", 7: "legacy", 8: "legacy"}
_EXPRESS, _ACS, _RESIZABLE_BAR = 0x10, 0x0D, 0x15
_REDIRECTS = 0x04 | 0x08 | 0x20  # requests, completions, egress control
_WITHOUT_LINK = (9, 10)  # parts of the root complex
_MAX_CAPABILITIES = 128


class Capabilities(Struct, frozen=True):
    """Holds what is parsed from beyond the first 64 bytes, which take CAP_SYS_ADMIN to read."""

    port: Port | None = None
    link: PcieLink | None = None
    redirects: bool | None = None
    resizable: dict[int, tuple[int, int]] = {}
    """The present and the largest size of each resizable BAR, by its index."""


def read_register(read: Read, offset: int, size: int = 4) -> int | None:
    """Returns the little-endian register at `offset`, or None if it cannot be read."""
    data = read(offset, size)
    return int.from_bytes(data, "little") if len(data) == size else None


def _classic(read: Read) -> Iterator[tuple[int, int]]:
    """Yields the id and offset of each capability in the first 256 bytes."""
    offset = (read_register(read, 0x34, 1) or 0) & 0xFC
    for _ in range(_MAX_CAPABILITIES):
        if offset < 0x40 or (head := read_register(read, offset, 2)) is None:
            return
        yield head & 0xFF, offset
        offset = head >> 8 & 0xFC


def _extended(read: Read) -> tuple[dict[int, int], bool]:
    """Returns the offset of each extended capability by its id, and whether the list could be read to its end."""
    found: dict[int, int] = {}
    offset = 0x100
    for _ in range(_MAX_CAPABILITIES):
        if (head := read_register(read, offset)) is None or head == 0xFFFFFFFF:
            break
        found[head & 0xFFFF] = offset
        if (offset := head >> 20 & 0xFFC) < 0x100:
            return found, True
    return found, False


def _link(read: Read, at: int) -> PcieLink | None:
    capability, status = read_register(read, at + 0x0C), read_register(read, at + 0x12, 2)
    if capability is None or status is None:
        return None
    return PcieLink(
        speed_gts=speed_of(status & 15),
        width=status >> 4 & 63 or None,
        max_speed_gts=speed_of(capability & 15),
        max_width=capability >> 4 & 63 or None,
    )


def _resizable(read: Read, at: int) -> dict[int, tuple[int, int]]:
    sizes = {}
    for entry in range((read_register(read, at + 8) or 0) >> 5 & 7):
        supported, control = read_register(read, at + 4 + 8 * entry), read_register(read, at + 8 + 8 * entry)
        if supported and supported >> 4 and control is not None:
            sizes[control & 7] = 1 << 20 + (control >> 8 & 63), 1 << 19 + (supported >> 4).bit_length()
    return sizes


def capabilities(read: Read) -> Capabilities:
    """Returns the port type, link, ACS redirection and resizable BARs, as far as they can be read."""
    express = next((offset for number, offset in _classic(read) if number == _EXPRESS), None)
    kind = (read_register(read, express + 2, 2) or 0) >> 4 & 15 if express else None
    extended, is_complete = _extended(read)
    control = read_register(read, extended[_ACS] + 6, 2) if _ACS in extended else 0 if is_complete else None
    return Capabilities(
        port=PORTS.get(kind or 0),
        link=_link(read, express) if express and kind not in _WITHOUT_LINK else None,
        redirects=None if control is None else bool(control & _REDIRECTS),
        resizable=_resizable(read, extended[_RESIZABLE_BAR]) if _RESIZABLE_BAR in extended else {},
    )
