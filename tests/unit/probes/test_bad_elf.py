"""Libraries that a job made to harm their reader, or put on a mount that never answers."""

import os
import struct
from contextlib import suppress

from hypothesis import given, settings
from hypothesis import strategies as st

from stallwatch.config import Config
from stallwatch.probes.host import Host
from stallwatch.probes.probe import Context
from stallwatch.probes.symbols import elf_child, interpreters, symbolizer
from stallwatch.probes.symbols.elf import MAX_OCCURRENCES, Elf
from stallwatch.probes.symbols.mappings import Mapping
from support.command import wait_for
from support.faults import dead_mount
from support.marks import needs, needs_root

NAMES = b"\0Py_IsInitialized\0_PyRuntime\0Py_Version\0_ZN2at6resizeEi\0"
CODE_AT, RUNTIME_AT, VERSION_AT, SYMBOLS_AT = 0x100, 0x200, 0x600, 0x700
EDGES = (0, 1, 23, 64, 2**15, 2**16 - 1, 2**31, 2**32 - 1, 2**62, 2**63, 2**64 - 1)


def library(names=NAMES):
    """The least that passes for a Python 3.13, with one function."""
    rows = [
        (b"Py_IsInit", 1, 0x80),
        (b"_PyRuntime", 1, RUNTIME_AT),
        (b"Py_Version", 1, VERSION_AT),
        (b"_ZN", 2, CODE_AT),
    ]
    symbols = b"".join(struct.pack("<IBxHQQ", names.index(name), kind, 1, at, 16) for name, kind, at in rows)
    data = bytearray(SYMBOLS_AT) + symbols + names
    struct.pack_into("<6s26xQQ8xH2xH2x", data, 0, b"\x7fELF\2\1", 64, 120, 1, 2)
    struct.pack_into("<IIQQ8xQ", data, 64, 1, 5, 0, 0, SYMBOLS_AT)
    struct.pack_into("<4xI16xQQI", data, 120, 2, SYMBOLS_AT, len(symbols), 1)
    struct.pack_into("<4xI16xQQ", data, 184, 3, SYMBOLS_AT + len(symbols), len(names))
    struct.pack_into("8s", data, RUNTIME_AT, b"xdebugpy")
    struct.pack_into("<Q", data, RUNTIME_AT + interpreters.DEBUG_OFFSET_POSITIONS[13].gc, 1000)
    struct.pack_into("4B", data, VERSION_AT, 0, 0, 13, 3)
    return data


def answers(data, offsets):
    with open(os.memfd_create("library"), "wb", buffering=0) as file:
        file.write(data)
        parsed = Elf(file.fileno())
        return elf_child.answer(parsed, None)["python"], elf_child.answer(parsed, offsets)["functions"]


def test_the_unspoilt_library_is_read():
    python, functions = answers(library(), [CODE_AT + 3])
    assert python["version"] == "Python 3.13" and functions == [(CODE_AT, CODE_AT + 16, "at::resize")]


FIELDS = [
    *range(32, 248, 4),
    *range(RUNTIME_AT, RUNTIME_AT + 96, 8),
    VERSION_AT,
    *range(SYMBOLS_AT, SYMBOLS_AT + 96, 4),
]
CHANGE = st.tuples(st.sampled_from(FIELDS), st.sampled_from(EDGES) | st.integers(0, 4096), st.sampled_from([2, 4, 8]))


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(CHANGE, min_size=1, max_size=4), st.none() | st.integers(0, 2000), st.integers(0, 2048))
def test_a_spoilt_library_is_refused_or_gives_an_answer_that_fits(changes, cut, offset):
    data = library()
    for at, value, size in changes:
        data[at : at + size] = value.to_bytes(8, "little")[:size]
    with suppress(*elf_child.MALFORMED_FILE_ERRORS):
        python, functions = answers(data[:cut], [CODE_AT, offset])
        for asked, (start, end, name) in zip([CODE_AT, offset], functions, strict=True):
            assert start <= asked < end and len(name) <= elf_child.MAX_NAME  # or it would be asked on every tick
        assert all(0 <= field < interpreters.MAX_OFFSET for field in (python or {}).get("layout", ()))


def test_a_name_is_looked_for_only_so_often():
    def identified(copies):
        data = library(
            NAMES.replace(b"Py_IsInit", b"x").replace(b"\0x", b"\0Py_IsInitialized" * copies + b"\0Py_IsInit")
        )
        struct.pack_into("<I", data, SYMBOLS_AT, 1 + 17 * copies)
        return bool(answers(data, [])[0])

    assert identified(MAX_OCCURRENCES - 1) and not identified(MAX_OCCURRENCES)


def test_a_name_that_doubles_at_each_step_stays_mangled():
    name = "_Z1f1pIiiE" + "".join(f"S_IS{step}_S{step}_E" for step in "0123456789ABCD")
    assert elf_child.readable(name.encode()) == name[: elf_child.MAX_NAME]
    assert elf_child.readable(name[:20].encode()) == "f"


@needs_root
@needs("unshare")
def test_a_dead_mount_costs_only_the_symbols_of_its_own_files(stage, monkeypatch):
    job, reader = dead_mount(stage), symbolizer.ElfSymbolizer(Context(Host(), Config()))
    stage.callback(reader.close)
    (path := stage.folder / "sound.so").write_bytes(library())
    dead = Mapping(0, 4096, 0, "00:fe", 2, f"{job.folder}/dead.so")
    sound = Mapping(0, 4096, 0, "00:ff", path.stat().st_ino, str(path))
    reader.ask(job.pid, dead, [CODE_AT])
    job.said.wait_for(taken=True)
    monkeypatch.setattr(symbolizer, "STUCK_AFTER_S", 0)
    reader.ask(job.pid, sound, [CODE_AT])
    assert wait_for(lambda: reader.file(sound).function_at(CODE_AT)) == "at::resize"
    wait_for(lambda: reader.stuck_on == "dead.so")
    stage.stop(job)
    wait_for(lambda: reader.stuck_on is None)
