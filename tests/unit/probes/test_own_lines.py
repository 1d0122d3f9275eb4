"""Which code is a job's own, and which line an instruction belongs to."""

import json
import random
import subprocess

import pytest
from msgspec.structs import replace

from lab import pythons
from stallwatch.probes.profiling.spy_output import parse_raw
from stallwatch.probes.symbols.line_tables import LineTable
from stallwatch.probes.symbols.own_code import origin_of, own_frame
from stallwatch.samples import Jobs, Stack
from stallwatch.util.profiles import sum_stacks
from support.source_paths import ORIGINS, SITE

# Prints the table and the lines of each function in some large modules, and in one with great leaps between lines.
DUMP = """
import argparse, asyncio.base_events, json, sys
def walk(code):
    yield code.co_linetable.hex(), code.co_firstlineno, list(code.co_lines())
    for inner in code.co_consts:
        yield from walk(inner) if hasattr(inner, "co_lines") else ()
leaps = "for a in b:" + "\\n" * 5000 + " c = [" + "a, " * 400 + "\\n" * 200 + "]"
sources = [leaps, *(open(module.__file__).read() for module in (argparse, asyncio.base_events))]
print(json.dumps([sys.version_info >= (3, 11), [one for text in sources for one in walk(compile(text, "", "exec"))]]))
"""


@pytest.mark.parametrize("python", pythons.at_hand())
def test_each_instruction_has_the_line_that_python_gives_it(python):
    has_columns, functions = json.loads(subprocess.check_output([python, "-c", DUMP]))
    assert len(functions) > 200
    for data, first_line, ranges in functions:
        table = LineTable(bytes.fromhex(data), first_line, has_columns)
        expected = [line or None for start, end, line in ranges for _ in range(start, end, 2)]
        assert [table.line_of(at) for at in range(len(expected) + 1)] == [*expected, None]


@pytest.mark.parametrize("has_columns", [False, True])
def test_a_table_of_garbage_gives_lines_or_none(has_columns):
    draw = random.Random(0)
    for data in (b"", b"\xff", b"\xf0" + b"\x7f" * 999, b"\xf0\x7e\x7f\x7f\x7f\x3f" * 99, draw.randbytes(9999)):
        for first_line in (0, 1, 2**32 - 1):
            table = LineTable(data, first_line, has_columns)
            assert all(line is None or 0 < line < 2**31 for line in map(table.line_of, range(2000)))


@pytest.mark.parametrize(("path", "origin"), ORIGINS.items(), ids=range(len(ORIGINS)))
def test_a_files_path_tells_whose_code_it_holds(path, origin):
    assert origin_of(path) == origin


def test_an_installed_package_counts_only_where_the_job_has_no_other_code():
    inner = [f"{SITE}/mine/loop.py", f"{SITE}/mine/data.py", f"{SITE}/torch/serialization.py"]
    assert own_frame(["/srv/run.py", "/srv/train.py", *inner]) == 1
    assert own_frame(["/venv/bin/train", *inner]) == 2
    assert own_frame(["/usr/lib/python3.11/threading.py", f"{SITE}/tqdm/_monitor.py"]) is None
    assert own_frame([]) is None


def test_py_spy_s_samples_are_shared_among_the_lines_that_make_the_same_call():
    def raw(*rows):
        return "".join(f"thread (7);run (/app/a.py:{line}){callees} {count}\n" for line, callees, count in rows)

    get, save = f";get ({SITE}/torch/q.py:1)", f";save ({SITE}/torch/s.py:1)"
    functions = raw((3, get, 10), (3, f"{get};wait (<string>:1)", 30), (3, save, 9), (3, "", 2))
    counts = parse_raw(functions, 7, raw((5, get, 6), (6, get, 2), (8, save, 1)))
    run, get = "run (app/a.py:3)", "get (torch/q.py:1)"
    assert {key[2:]: count for key, count in counts.items()} == {
        ((run, get), "run (app/a.py:5)"): 10,
        ((run, get, "wait (<string>:1)"), "run (app/a.py:5)"): 20,
        ((run, get, "wait (<string>:1)"), "run (app/a.py:6)"): 10,
        ((run, "save (torch/s.py:1)"), "run (app/a.py:8)"): 9,
        ((run,), None): 2,
    }


def test_stacks_that_differ_only_in_their_line_are_summed():
    stack = Stack(pid=1, tid=0, name="python", frames=(), python=("run (a.py:3)",), count=2)
    waiting = tuple(replace(stack, own_line=f"run (a.py:{line})") for line in (4, 5))
    assert sum_stacks([Jobs(source="", waiting=waiting)], off_cpu=True) == [replace(stack, count=4)]
