"""Every parser, with seeds. A target takes any bytes as far as a command would, in a folder that it may write to."""

import bz2
import gzip
import io
import json
import lzma
import os
import re
import socket
import struct
import subprocess
import tarfile
import tempfile
import zipfile
from collections.abc import Callable
from contextlib import closing, suppress
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple, get_args

import msgspec
import pytest
import zstandard

from fuzz import recordings, texts, trees
from fuzz.checks import answered, no_fault, printed
from stallwatch import Client, wire
from stallwatch.analyzers.cases.below_reference import ReferenceLimits
from stallwatch.analyzers.cluster import fleet, gate, placement
from stallwatch.analyzers.history.comparison import ComparedSide, compare
from stallwatch.analyzers.registry import read_limits
from stallwatch.cli.connect import load_config
from stallwatch.cli.flames import formats, svg
from stallwatch.cli.nodes.files import read_files
from stallwatch.cli.offline.analysis import AnalyzeOptions, analyze_found, analyze_paths
from stallwatch.cli.offline.inputs import read_stacks
from stallwatch.cli.offline.results import read_runs, saved_reference
from stallwatch.cli.reports import acceptance, markdown
from stallwatch.cli.reports.changes import changes_text
from stallwatch.cli.reports.fleet import fleet_text
from stallwatch.cli.reports.incident import Incident
from stallwatch.config import Config
from stallwatch.daemon.history.excerpt import Excerpt, read_excerpt
from stallwatch.daemon.history.replay import rejudge
from stallwatch.daemon.server import Server
from stallwatch.probes.devices.pci_config import capabilities
from stallwatch.probes.files.intake.streams import Stream
from stallwatch.probes.files.intake.text import read_text
from stallwatch.probes.files.intake.walk import CopiedTree, walk
from stallwatch.probes.files.profiles.whole_stacks import StackCollector
from stallwatch.probes.files.reader import Block, ByteReader
from stallwatch.probes.files.registry import READERS
from stallwatch.probes.files.results.fio import Fio
from stallwatch.probes.files.results.nccl import NcclResults
from stallwatch.probes.files.results.step_lines import read_step_line
from stallwatch.probes.files.results.training import TrainingLog
from stallwatch.probes.symbols.elf import Elf
from stallwatch.probes.symbols.elf_child import answer as elf_answer
from stallwatch.schema.acceptance import Reference
from stallwatch.schema.resources import amounts_text, parse_amounts
from stallwatch.schema.verdicts import Answer, Pin, iso_time
from stallwatch.util.cpulist import format_cpulist, parse_cpulist
from stallwatch.util.times import Range, time_text
from support import cluster, files, wrappers
from support.archives import tar, zipped
from support.command import PROJECT
from support.samples import START, Player
from support.training_logs import STYLES, steps
from support.trees import config_space

SEED_BYTES = 6000
CONFIG = Config()


class Target(NamedTuple):
    take: Callable[[bytes, Path], None]
    seeds: Callable[[], list[bytes]]

    def run(self, data, folder):
        with no_fault():
            self.take(data, folder)


def saved(data, folder, name="input"):
    (folder / name).write_bytes(data)
    return str(folder / name)


@cache
def _corpus():
    """The heads of other people's files, if they are there."""
    paths = sorted((PROJECT.parent / "shared/corpus").glob("*/*"))
    return [path.read_bytes()[:SEED_BYTES] for path in paths if path.suffix != ".gz"]


def known_to(readers, pool):
    of_bytes = [reader for reader in readers if issubclass(reader, ByteReader)]
    if of_bytes:
        return [data for data in pool if any(reader.recognizes(data) for reader in of_bytes)]
    return [data for data in pool if read_text("input_0", Stream(io.BytesIO(data).read), readers).parts]


def of_kinds(*readers):
    return cache(lambda: known_to(readers, (*texts.TEXTS, *_corpus())))


def _analyze_as(reader, data, folder):
    paths = [saved(data, folder, "input_0")]
    answered(analyze_found(paths, list(walk(paths, [reader])), AnalyzeOptions(CONFIG)))


def _analyze(data, folder):
    answered(analyze_paths([saved(data, folder)], AnalyzeOptions(CONFIG)))


def _encodings():
    forms = (("utf-16", "\r\n"), ("utf-16-le", "\n"), ("utf-8-sig", "\r"), ("latin-1", " \x1b[0m\xa0\n"))
    text = files.FAULTS["dmesg"][1] + files.lspci(gpus=0) + files.smi(bus="10")
    return [text.replace("\n", end).encode(encoding) for encoding, end in forms]


def _wrapped():
    text = files.FAULTS["dmesg"][1] + files.MDSTAT + files.nccl(*files.channels("IB/0"))
    return [wrap(text).encode() for wrap in (wrappers.PREFIXES | wrappers.FINISHES | wrappers.WRAPS).values()]


def _archives():
    log = files.FAULTS["dmesg"][1].encode()
    members = {"a/log": log, "a/proc/mdstat": files.MDSTAT.encode(), "a/" + "long/" * 30 + "log": b"-"}
    tars = [
        tar(members | {"a/sys/block/md0": "../devices/md0"}, format=form).rstrip(b"\0") + bytes(1024)
        for form in (tarfile.GNU_FORMAT, tarfile.PAX_FORMAT)
    ]
    zips = [
        zipped(members, way) for way in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
    ]
    packers = (partial(gzip.compress, mtime=0), bz2.compress, lzma.compress, zstandard.compress)
    return [*tars, *zips, tar({"a.zip": zips[0]})[:2048], *(pack(one) for pack in packers for one in (log, tars[0]))]


def _unpack(data, folder):
    """A tar's header is given its right checksum, or no damage to it would be looked at."""
    blocks = [bytearray(data[at : at + 512]) for at in range(0, len(data), 512)]
    for block in (block for block in blocks if block[257:262] == b"ustar"):
        block[148:156] = b"%06o\0 " % (sum(block) - sum(block[148:156]) + 256)
    _analyze(b"".join(blocks), folder)


def _tree(data, _):
    found = [CopiedTree(tree.name, tree) for tree in trees.unpacked(data)]
    answered(analyze_found(["tree"], found, AnalyzeOptions(CONFIG)))


def _flame(data, folder):
    folded, unit = read_stacks(saved(data, folder))
    svg.draw(svg.graph_of(folded, unit), "title").encode()
    formats.write_speedscope(written := io.BytesIO(), folded, unit, "title")
    json.loads(written.getvalue())
    formats.write_pprof(io.BytesIO(), folded, unit, off_cpu=False)


def _accepted(reference, measures):
    accepted = gate.accept(reference, measures, Answer(host="", time=iso_time(START)), ReferenceLimits())
    printed(accepted, acceptance.acceptance_text)
    acceptance.junit(accepted)


def _step_lines(data, _folder):
    for line in data.decode(errors="replace").splitlines():
        read_step_line(line)


class _ReadSingly(TrainingLog):
    def _read_by_shape(self, *_):
        return False


def _line_shapes(data, _folder):
    """Lines that come again are read by their shapes, which has to give what reading each figure does."""
    text = data[:1500].decode(errors="replace").rstrip("\n") + "\n"
    found = []
    for log in (TrainingLog("log"), _ReadSingly("log")):
        for turn in range(3):
            log.feed(Block(text.translate(str.maketrans("0123456789", ("0123456789" * 2)[turn : turn + 10]))))
        measures = results.measures if (results := log.finish()) else []
        found.append((results and results.facts, [value for one in measures for value in one.values]))
    assert found[0] == (found[1][0], pytest.approx(found[1][1], rel=1e-9))


def _training_logs():
    logs = ("".join(line for _, line in islice(steps(style), 3)) for style in STYLES.values())
    return [texts.TRAINING.encode(), *(log[-1000:].encode() for log in logs)]


def _result(data, folder):
    runs = read_runs([saved(data, folder)], CONFIG)
    reference = runs.as_reference()
    assert msgspec.json.decode(printed(reference), type=Reference) == reference
    _accepted(reference, runs.measures)


@cache
def _reference():
    return (PROJECT / "tests/recordings/reference-1.json").read_bytes()


def _saved_reference(data, folder):
    if reference := saved_reference(saved(data, folder)):
        good = msgspec.json.decode(_reference(), type=Reference)
        _accepted(reference, good.measures)
        _accepted(reference, reference.measures)


@cache
def _answers():
    """Of a node with a stall and few devices, and of an earlier release."""
    slow = cluster.node(cluster.ranks(2, waits=0.1, quota=0.2), busy=2, drives=1)
    signals = slow["signals"]
    signals |= {name: some[:2] for name, some in signals.items() if isinstance(some, list)}
    for table in (signals["cpu"], signals["clocks"]):
        table |= {name: some[:2] for name, some in table.items() if isinstance(some, list)}
    slow["unchecked"] = slow["unchecked"][:1]
    return [msgspec.json.encode(slow), (PROJECT / "tests/recordings/format-1.json").read_bytes()]


def _saved_answer(data, folder):
    peers = [saved(_answers()[0], folder, f"peer{number}.json") for number in range(3)]
    roll = read_files([saved(data, folder), *peers], Range())[0]
    for job in (None, "8812"):
        printed(fleet.survey(roll, job), fleet_text)
    printed(placement.place(roll, {"gpus": 1, "cpu": 4, "storage": 1e6}, 1, [], {}))
    first, *_, last = roll.answers.values()
    printed(compare(ComparedSide("a", last), ComparedSide("b", first)), changes_text)
    markdown.incident_page(Incident(Excerpt(first)))


_recorded = cache(recordings.recorded)


def _read_recording(path):
    with no_fault():
        answered(rejudge(path))
    excerpt = read_excerpt(path, profiles=True)
    answered(excerpt.answer)
    markdown.incident_page(Incident(excerpt))


def _recording(data, folder):
    _read_recording(Path(saved(data, folder, "input.rec")))


def _contents(data, folder):
    recordings.refill(path := Path(saved(_recorded(), folder, "input.rec")), data)
    _read_recording(path)


def _contents_seeds():
    with tempfile.TemporaryDirectory() as folder:
        return [recordings.contents(saved(_recorded(), Path(folder)))]


def _config_space(data, _):
    printed(capabilities(lambda offset, size: data[offset : offset + size]))


def _config(data, folder):
    printed(config := load_config(Path(saved(data, folder))))
    answered(Player(config).play(2, cluster.ranks(1, waits=0.1, quota=0.2)).answer())


def _configs():
    """With every threshold, a few cases to a file."""
    (defaults, *_) = re.findall(r"```toml\n(.*?)```", (PROJECT / "docs/configuration.md").read_text(), re.DOTALL)
    tables = [
        f"[cases.{name}]\n" + "".join(f"{key} = {json.dumps(v)}\n" for key, v in msgspec.to_builtins(one).items() if v)
        for name, one in read_limits(CONFIG).items()
    ]
    more = '[probes.gpu]\ninterval_s = 2\n[capacity]\nstorage = "6GB/s"\nio_cpu = 4\n[price]\ngpu_hour = 2.5\n'
    return [text.encode() for text in (defaults, more, *("".join(tables[at::3]) for at in range(3)))]


def _times(data, _):
    since, _, until = os.fsdecode(data).partition("..")
    try:
        bounds = Range(since, until or None).at(START)
    except ValueError as error:
        assert "'" in str(error) or "before it begins" in str(error), error
    else:
        assert bounds[0] <= bounds[1] and time_text(bounds[0])


def _amounts(data, _):
    try:
        amounts = parse_amounts(os.fsdecode(data))
    except ValueError as error:
        assert "convert" not in str(error), error
    else:
        printed(amounts, amounts_text)


def _cpus(data, _):
    cpus = parse_cpulist(os.fsdecode(data))
    assert parse_cpulist(format_cpulist(cpus)) == cpus


class _Echo:
    greeted = True

    def __init__(self, connection):
        self.handle = connection.send

    def end(self):
        pass


def _framed(data):
    """With the right length, unless it begins as one."""
    return data if data.startswith(b"\0") else len(data).to_bytes(4, "big") + data


def _request(data, _):
    """The server refuses it, or takes it for a request that reads back the same."""
    data = _framed(data)[: 1 << 14]
    with closing(Server(_Echo, None)) as server, server.connect() as ours:
        ours.sendall(data)
        ours.shutdown(socket.SHUT_WR)
        server.serve(0)
        while server.connections:
            server.serve(1)
        replies = bytearray(ours.recv(1 << 20))
    while body := wire.take_message(replies, wire.MAX_REPLY_BYTES):
        assert wire.encode(msgspec.msgpack.decode(body, type=wire.Request | wire.Refused))[4:] == body


def _requests():
    given = {"protocol": 1, "job": "slurm:1", "reason": "known", "duration_s": 2.5, "id": "ab", "probe": "gpu"}
    given |= {"jobs": ("pid:7",), "pids": (7, 70_000), "cgroups": ("/a",), "since": 1e9}
    kinds = get_args(wire.Request)
    bodies = [wire.encode(kind(**{k: given[k] for k in kind.__struct_fields__ if k in given})) for kind in kinds]
    return [b"".join(bodies), *(body[4:] for body in bodies)]


def _reply(data, _):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(wire.encode(wire.Hello(1)) + _framed(data)[: 1 << 16])
        theirs.shutdown(socket.SHUT_WR)
        with Client(ours) as client:
            assert isinstance(client.check(), Answer)


def _replies():
    answer = msgspec.json.decode(_answers()[0], type=Answer)
    pin = Pin(id="a", reason="b", since=answer.time, until=answer.time, size_bytes=9)
    replies = wire.Answered(answer), wire.Changed(answer.verdicts[0]), wire.Pins((pin,)), wire.Refused("no")
    return [wire.encode(reply)[4:] for reply in replies]


def _elf(data, folder):
    """The errors are those that its process answers with an empty reply."""
    errors = ValueError, IndexError, OverflowError, OSError, struct.error
    with open(saved(data, folder), "rb") as file, suppress(*errors):
        elf = Elf(file.fileno())
        json.dumps([elf_answer(elf, None), elf_answer(elf, list(range(0, 1024, 16)))])


def _library():
    source = 'int Py_IsInitialized(void) { return 1; } int Py_Version = 0x030d0100; char _PyRuntime[640] = "xdebugpy";'
    source += 'int f(void) __asm__("_ZN2at6resizeIfEEvi"); int f(void) { return 3; }'
    with tempfile.TemporaryDirectory() as folder, suppress(FileNotFoundError):
        command = ["gcc", "-shared", "-nostdlib", "-Wl,-N", "-xc", "-", "-o", f"{folder}/lib.so"]
        subprocess.run(command, input=source.encode(), capture_output=True, check=True)
        return [Path(folder, "lib.so").read_bytes()]
    return [b"\x7fELF\x02\x01" + bytes(58)]


def _these(*seeds):
    return lambda: [seed if isinstance(seed, bytes) else seed.encode() for seed in seeds]


TARGETS = {
    **{reader.__name__: Target(partial(_analyze_as, reader), of_kinds(reader)) for reader in READERS},
    **{reader.__name__: Target(_flame, of_kinds(reader)) for reader in StackCollector().readers},
    **{reader.__name__: Target(_result, of_kinds(reader)) for reader in (NcclResults, Fio, TrainingLog)},
    **{f"tree-{name}": Target(_tree, _these(seed)) for name, seed in trees.seeds().items()},
    "step-lines": Target(_step_lines, of_kinds(TrainingLog)),
    "line-shapes": Target(_line_shapes, _training_logs),
    "encodings": Target(_analyze, _encodings),
    "wrappers": Target(_analyze, cache(_wrapped)),
    "archives": Target(_unpack, _archives),
    "config-space": Target(
        _config_space, _these(config_space(4, acs=0x1D)[:288], config_space(resizable=(8, 15))[:288])
    ),
    "reference": Target(_saved_reference, lambda: [_reference()]),
    "answer": Target(_saved_answer, _answers),
    "recording": Target(_recording, lambda: [_recorded()]),
    "recording-contents": Target(_contents, _contents_seeds),
    "config": Target(_config, _configs),
    "times": Target(
        _times, _these("1h30m ago..now", "yesterday 23:00..01:47:03.5", "2026-03-29T01:47+01:00..@1790000000")
    ),
    "amounts": Target(_amounts, _these("gpus=4,cpu=3.5,ram=256GiB", "sm=50%,net=200Gb/s,storage=2e3MB/s")),
    "cpu-list": Target(_cpus, _these("0-3,8,64-127\n")),
    "request": Target(_request, _requests),
    "reply": Target(_reply, _replies),
    "ELF": Target(_elf, _library),
}
