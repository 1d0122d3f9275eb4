"""Each target on its seeds with a few edits, and the wire format on any message."""

import random
import sys
import threading
from pathlib import Path

import msgspec
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from fuzz import damage, texts
from fuzz.cpu_cap import cpu_cap
from fuzz.targets import TARGETS, known_to
from stallwatch import probes, wire
from stallwatch.probes.files.registry import READERS
from support import job_errors, kernel_lines

seeded = settings(max_examples=40, derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck)
seeded = settings(seeded, phases=[Phase.generate])  # the edits are few, and a smaller seed makes none simpler
edits = st.lists(st.tuples(st.sampled_from(damage.EDITS), st.integers(0, 1 << 32)), min_size=1, max_size=4)


def test_every_reader_has_a_seed_of_ours():
    assert [reader.__name__ for reader in READERS if not known_to([reader], texts.TEXTS)] == []


def test_every_file_of_parsers_is_run_by_some_target(tmp_path):
    inputs, ran = [(target, data) for target in TARGETS.values() for data in target.seeds()[:1]], set()
    inputs += [(TARGETS["encodings"], text.encode()) for text in (*job_errors.SEEDS, *kernel_lines.SEEDS)]

    def note(frame, event, _):
        ran.add(frame.f_code.co_filename)

    threading.setprofile(note)
    sys.setprofile(note)
    try:
        for target, data in inputs:
            target.take(data, tmp_path)
    finally:
        sys.setprofile(None)
        threading.setprofile(None)
    root = Path(probes.__file__).parent
    sources = [*root.glob("files/**/*.py"), *root.glob("jobs/environment/*.py")]
    sources += [root / "sandbox/job_root.py", root / "sandbox/topology_xml.py"]
    parsers = {str(path) for path in sources if "def " in path.read_text()}
    assert parsers and parsers - ran == set()


@pytest.mark.parametrize("name", TARGETS)
def test_damaged_input_gives_a_result_or_a_plain_error(tmp_path, name):
    target = TARGETS[name]
    seeds = target.seeds()
    target.take(seeds[0], tmp_path)  # a whole one gives a result

    @seeded
    @given(st.integers(0, len(seeds) - 1), edits)
    def check(number, edits):
        data = seeds[number]
        for edit, seed in edits:
            data = edit(data, random.Random(f"{seed} {name} {len(edits)}"))
        with cpu_cap(30):
            target.run(data, tmp_path)

    check()


def values(kind):
    """Any that the type allows, and msgpack can hold."""
    of = msgspec.inspect
    match kind:
        case of.StructType():
            return st.builds(kind.cls, **{field.name: values(field.type) for field in kind.fields})
        case of.UnionType():
            return st.one_of(*map(values, kind.types))
        case of.VarTupleType():
            return st.lists(values(kind.item_type), max_size=2).map(tuple)
        case of.DictType():
            return st.dictionaries(values(kind.key_type), values(kind.value_type), max_size=2)
        case of.LiteralType():
            return st.sampled_from(kind.values)
        case of.FloatType():
            return st.floats(kind.ge, kind.le, allow_nan=False)
        case of.IntType():
            return st.integers(-(1 << 63) if kind.ge is None else kind.ge, kind.le or (1 << 64) - 1)
    return {of.StrType: st.text(max_size=4), of.BoolType: st.booleans(), of.NoneType: st.none()}[type(kind)]


@pytest.mark.parametrize("side", ["Request", "Reply"])
def test_any_message_reads_back(side):
    kind = getattr(wire, side)

    @settings(seeded, max_examples=100)
    @given(values(msgspec.inspect.type_info(kind)))
    def check(message):
        buffer = bytearray(wire.encode(message))
        assert msgspec.msgpack.decode(wire.take_message(buffer, wire.MAX_REPLY_BYTES), type=kind) == message
        assert not buffer

    check()
