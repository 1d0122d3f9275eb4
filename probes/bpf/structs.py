"""Converts between the bytes of a C struct and a Python class that names its fields.

A declaration lists fields in the order of the C struct, with no implicit padding. `maps.py` holds the declarations.
"""

import struct
from collections.abc import Iterable
from itertools import starmap
from typing import Annotated, Any, ClassVar, Generic, NamedTuple, TypeVar, get_type_hints

import msgspec

T = TypeVar("T")

# The annotation of a field carries its code in the `struct` module.
U8 = Annotated[int, "B"]
U16 = Annotated[int, "H"]
U32 = Annotated[int, "I"]
U64 = Annotated[int, "Q"]


class CStruct(msgspec.Struct, gc=False):
    """Base class of each declaration. msgspec builds its instances several times faster than a named tuple's."""

    size: ClassVar[int] = 0
    """The size of the C struct, which is needed only if its last members are not declared."""


class At(NamedTuple):
    """Annotates a field that has another name in C, or that follows members which are not declared."""

    member: str
    """As `sleeper.spot` or `spent_ns[0]`. The halves of a 64-bit member are `.low` and `.high`."""
    offset: int | None = None


def members(declared: type[CStruct]) -> list[tuple[str, int, str]]:
    """Returns the C name, the offset and the `struct` code of each field."""
    hints, found, end = get_type_hints(declared, include_extras=True), [], 0
    for name in declared.__struct_fields__:
        code, *given = hints[name].__metadata__
        member, offset = given[0] if given else At(name)
        found.append((member, offset or end, code))
        end = (offset or end) + struct.calcsize(code)
    return found


class Codec(Generic[T]):
    """Packs and unpacks the keys or the values of a map. `int` stands for an unsigned number of `int_bytes`."""

    def __init__(self, declared: type[T], int_bytes: int = 8) -> None:
        self._class: Any = declared
        self._int_code: Any = "I" if int_bytes == 4 else "Q"
        codes = self._int_code
        if issubclass(declared, CStruct):
            codes = ""
            for _, offset, code in (*members(declared), ("", declared.size, "")):
                codes += "x" * (offset - struct.calcsize(f"={codes}")) + code
        self._struct = struct.Struct(f"={codes}")
        self.size = self._struct.size

    def pack(self, value: T) -> bytes:
        return self._struct.pack(*msgspec.structs.astuple(value) if isinstance(value, CStruct) else (value,))

    def unpack(self, data: bytes) -> T:
        value: T = self._class(*self._struct.unpack(data))
        return value

    def unpack_all(self, data: bytes) -> Iterable[T]:
        """Unpacks consecutive values. This runs for every map entry in every tick, so it loops in C."""
        if self._class is int:
            return memoryview(data).cast(self._int_code)
        return starmap(self._class, self._struct.iter_unpack(data))


def addresses_in(array: bytes) -> list[int]:
    """Returns the entries of a C array of 64-bit numbers, without the zeros that fill its unused part."""
    return list(filter(None, memoryview(array).cast("Q")))
