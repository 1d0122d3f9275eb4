"""Checks the compiled programs against the stack limit of Linux 5.10, which newer kernels count more leniently."""

import struct
from pathlib import Path

import pytest

from stallwatch.probes.bpf import maps

PROGRAMS = [source.with_suffix(".o") for source in sorted(Path(maps.__file__).parent.glob("*.bpf.c"))]
LIMIT, ROUNDING = 512, 32
SYMBOL_TABLE, RELOCATIONS, FUNCTION = 2, 9, 2
FRAME_POINTER, MOVE, ADD, CALL, LOADS_AND_STORES = 10, 0xBF, 0x07, 0x85, (1, 2, 3)


def functions_of(path):
    """Returns the bytes of stack that each function uses, and the functions that it calls."""
    data = path.read_bytes()
    start, count = struct.unpack_from("<40xQ12xH", data)
    sections = [struct.unpack_from("<4xI16xQQII", data, start + 64 * at) for at in range(count)]
    contents = [data[offset : offset + size] for _, offset, size, _, _ in sections]
    (table,) = [at for at, section in enumerate(sections) if section[0] == SYMBOL_TABLE]
    symbols, names = list(struct.iter_unpack("<IBxHQQ", contents[table])), contents[sections[table][3]]
    name_of = [names[symbol[0] :].partition(b"\0")[0].decode() for symbol in symbols]
    function_at = {one[2:4]: name for name, one in zip(name_of, symbols, strict=True) if one[1] & 15 == FUNCTION}
    targets = {
        (section[4], offset): symbol
        for section, content in zip(sections, contents, strict=True)
        if section[0] == RELOCATIONS
        for offset, symbol in struct.iter_unpack("<Q4xI", content)
    }

    def callee(section, offset, distance):
        """A call of a static function counts from itself, or from the start of another section."""
        if (symbol := targets.get((section, offset))) is None:
            return function_at[section, offset + distance]
        return function_at.get((symbols[symbol][2], symbols[symbol][3] + distance), name_of[symbol])

    found = {}
    for name, (_, kind, section, offset, size) in zip(name_of, symbols, strict=True):
        if kind & 15 != FUNCTION:
            continue
        used, calls, copy = 0, set(), None
        code = struct.iter_unpack("<BBhi", contents[section][offset : offset + size])
        for at, (operation, registers, distance, number) in enumerate(code):
            source, target = divmod(registers, 16)
            if operation & 7 in LOADS_AND_STORES and FRAME_POINTER in (source, target):
                used = max(used, -distance)
            elif operation == ADD and target == copy:
                used = max(used, -number)
            elif operation == CALL and source:
                calls.add(callee(section, offset + 8 * at, 8 * (number + 1)))
            copy = target if operation == MOVE and source == FRAME_POINTER else None
        found[name] = used, calls
    return found


@pytest.mark.parametrize("path", PROGRAMS, ids=lambda path: path.name)
def test_no_chain_of_calls_takes_more_stack_than_an_old_kernel_allows(path):
    functions = functions_of(path)

    def depth(name):
        if name.startswith("bpf_") and name not in functions:  # a function of the kernel, which has its own stack
            return 0
        used, calls = functions[name]
        return -(-max(used, 1) // ROUNDING) * ROUNDING + max(map(depth, calls), default=0)

    assert any(used for used, _ in functions.values())
    assert {name: depth(name) for name in functions if depth(name) > LIMIT} == {}
