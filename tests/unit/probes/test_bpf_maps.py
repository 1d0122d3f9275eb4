"""Compares the Python declarations of BPF maps with the BTF in the compiled programs. It loads nothing."""

import struct
from functools import cache
from pathlib import Path
from typing import Annotated, NamedTuple, get_type_hints

import pytest
from msgspec import defstruct

from stallwatch.probes.bpf import maps
from stallwatch.probes.bpf.structs import U32, U64, At, Codec, CStruct, members

PROGRAMS = [source.with_suffix(".o") for source in sorted(Path(maps.__file__).parent.glob("*.bpf.c"))]
SPECS = [spec for spec in vars(maps).values() if isinstance(spec, maps.MapSpec)]

# The kinds of BTF types, as in the kernel's Documentation/bpf/btf.rst.
INT, ARRAY, STRUCT, VAR = 1, 3, 4, 14
TYPEDEF_OR_QUALIFIER = (8, 9, 10, 11)
# The 32-bit words that follow a type's header: once, or for each of its members.
WORDS_ONCE = {INT: 1, ARRAY: 3, VAR: 1, 17: 1}
WORDS_PER_MEMBER = {STRUCT: 3, 5: 3, 6: 2, 13: 2, 15: 3, 19: 3}


class BtfType(NamedTuple):
    name: str
    kind: int
    size_or_type: int
    words: tuple[int, ...]


def elf_section(data, wanted):
    headers_at, count, names_index = struct.unpack_from("<40xQ12xHH", data)
    headers = list(struct.iter_unpack("<I20xQQ24x", data[headers_at : headers_at + 64 * count]))
    names = data[headers[names_index][1] :]
    return next(data[at : at + size] for name, at, size in headers if names[name:].startswith(wanted + b"\0"))


class Btf:
    def __init__(self, path):
        data = elf_section(path.read_bytes(), b".BTF")
        header_bytes, types_at, types_bytes, strings_at = struct.unpack_from("<4x4I", data)
        self._strings, self._types = data[header_bytes + strings_at :], [BtfType("void", 0, 0, ())]
        at = header_bytes + types_at
        while at < header_bytes + types_at + types_bytes:
            name, info, size_or_type = struct.unpack_from("<3I", data, at)
            kind = info >> 24 & 31
            count = WORDS_ONCE.get(kind, 0) + WORDS_PER_MEMBER.get(kind, 0) * (info & 0xFFFF)
            words = struct.unpack_from(f"<{count}I", data, at + 12)
            self._types.append(BtfType(self._string(name), kind, size_or_type, words))
            at += 12 + 4 * count

    def _string(self, at):
        return self._strings[at : self._strings.index(b"\0", at)].decode()

    def _type(self, number):
        found = self._types[number]
        return self._type(found.size_or_type) if found.kind in TYPEDEF_OR_QUALIFIER else found

    def _members(self, parent):
        rows = zip(parent.words[::3], parent.words[1::3], parent.words[2::3], strict=True)
        return {self._string(name): (self._type(number), bits // 8) for name, number, bits in rows}

    def named(self, kind, name):
        return next((one for one in self._types if (one.kind, one.name) == (kind, name)), None)

    def map_part(self, name, part):
        """Returns the type of a map's `key` or `value`."""
        pointer, _ = self._members(self._type(self.named(VAR, name).size_or_type))[part]
        return self._type(pointer.size_or_type)

    def size(self, found):
        return found.words[2] * self.size(self._type(found.words[0])) if found.kind == ARRAY else found.size_or_type

    def layout(self, found, path="", offset=0):
        """Returns the offset and size of every member at any depth, by its path."""
        places = {path.lstrip("."): (offset, self.size(found))}
        if found.kind == STRUCT:
            for name, (member, at) in self._members(found).items():
                places |= self.layout(member, f"{path}.{name}", offset + at)
        elif found.kind == ARRAY:
            element = self._type(found.words[0])
            for index in range(found.words[2]):
                places |= self.layout(element, f"{path}[{index}]", offset + index * self.size(element))
        elif self.size(found) == 8:
            places |= {f"{path}.low".lstrip("."): (offset, 4), f"{path}.high".lstrip("."): (offset + 4, 4)}
        return places


@cache
def programs_with(name):
    return [btf for btf in map(Btf, PROGRAMS) if btf.named(VAR, name)]


def mismatches(declared, btf, found):
    """Returns the members that differ from the C type. The empty name stands for the size of the whole."""
    if declared is int:
        return [] if found.kind == INT and btf.size(found) in (4, 8) else [""]
    ours = [(member, (offset, struct.calcsize(code))) for member, offset, code in members(declared)]
    theirs = btf.layout(found)
    return [member for member, place in [*ours, ("", (0, Codec(declared).size))] if theirs.get(member) != place]


@pytest.mark.parametrize("spec", SPECS, ids=lambda spec: spec.name)
def test_a_map_is_declared_as_it_was_compiled(spec):
    assert programs_with(spec.name)
    for btf in programs_with(spec.name):
        assert mismatches(spec.key, btf, btf.map_part(spec.name, "key")) == []
        assert mismatches(spec.value, btf, btf.map_part(spec.name, "value")) == []


def test_the_struct_that_maps_hold_as_bytes_is_declared_as_it_was_compiled():
    (btf,) = programs_with("waits")
    assert mismatches(maps.Spot, btf, btf.named(STRUCT, "spot")) == []


def test_no_declaration_is_left_unchecked():
    declared = {one for one in vars(maps).values() if isinstance(one, type) and issubclass(one, CStruct)}
    assert declared - {part for spec in SPECS for part in (spec.key, spec.value)} == {CStruct, maps.Spot}


def test_two_swapped_fields_are_found_although_the_size_is_the_same():
    hints = get_type_hints(maps.IssuerTotal, include_extras=True)
    fields = [(name, hints[name]) for name in ("size_bytes", "requests", "latency_ns", "comm")]
    (btf,) = programs_with("issuers")
    swapped = defstruct("Swapped", fields, bases=(CStruct,))
    assert mismatches(swapped, btf, btf.map_part("issuers", "value")) == ["size_bytes", "requests"]


def test_members_that_are_not_declared_are_skipped():
    class Sparse(CStruct):
        first: U32
        second: Annotated[U64, At("second", offset=8)]
        size = 24

    codec, data = Codec(Sparse), struct.pack("=I4xQ8x", 1, 2)
    assert codec.pack(Sparse(1, 2)) == data and codec.unpack(data) == Sparse(1, 2)
    assert list(codec.unpack_all(data * 2)) == [Sparse(1, 2)] * 2
