"""The symbol reader, on a library that is compiled here and on damaged copies of it."""

import os
import random
import subprocess

import pytest

from stallwatch.config import Config
from stallwatch.probes.host import Host
from stallwatch.probes.probe import Context
from stallwatch.probes.symbols.mappings import Mapping, open_mapped
from stallwatch.probes.symbols.symbolizer import ElfSymbolizer
from support.command import wait_for
from support.marks import needs

SOURCE = """
int resize(int x) __asm__("_ZN2at6native6resizeIfEEvi");
int resize(int x) { return 3 * x; }
static int hidden(int x) { return x + 1; }
int shown(int x) { return hidden(x); }
"""


@pytest.fixture
def library(tmp_path):
    subprocess.run(
        ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "lib.so"], input=SOURCE, text=True, check=True
    )
    return tmp_path / "lib.so"


@pytest.fixture
def symbolizer():
    context = Context(Host(), Config())
    made = ElfSymbolizer(context)
    made.context = context
    yield made
    made.close()


def mapping_of(path):
    return Mapping(0, 1 << 20, 0, "00:00", path.lstat().st_ino, str(path))


def names_in(symbolizer, path):
    mapping, code = mapping_of(path), range(0x1000, 0x1200, 4)
    file = symbolizer.file(mapping)
    symbolizer.ask(os.getpid(), mapping, code)
    wait_for(lambda: file.functions or file.failures, pause_s=0.001)
    return set(filter(None, map(file.function_at, code)))


@needs("gcc")
def test_names_are_readable_and_a_stripped_function_has_none(library, symbolizer):
    assert {"at::native::resize", "hidden", "shown"} <= names_in(symbolizer, library)
    subprocess.run(["strip", library, "-o", library.with_name("bare.so")], check=True)
    assert names_in(symbolizer, library.with_name("bare.so")) == {"at::native::resize", "shown"}


@needs("gcc")
def test_damaged_files_neither_end_the_reader_nor_find_it_with_privileges(library, symbolizer):
    whole, dice = library.read_bytes(), random.Random(1)
    names_in(symbolizer, library)
    (child,) = symbolizer.context.helpers
    for number in range(200):
        data = bytearray(whole[: dice.choice([10, 5000, len(whole), len(whole), len(whole)])])
        for _ in range(20):
            data[dice.choice([1, -1]) * dice.randrange(min(len(data), 2000))] = dice.randrange(256)
        (damaged := library.with_name(f"{number}.so")).write_bytes(data)
        names_in(symbolizer, damaged)
    status = Host().text(f"/proc/{child}/status")
    assert symbolizer.context.helpers == {child} and "CapEff:\t" + "0" * 16 in status and "NoNewPrivs:\t1" in status


def test_only_the_mapped_regular_file_is_opened(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    (tmp_path / "secret").write_text("x")
    (tmp_path / "link").symlink_to("secret")
    assert [open_mapped(Host(), os.getpid(), mapping_of(tmp_path / name)) for name in ("fifo", "link")] == [None, None]
