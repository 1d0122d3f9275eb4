"""Input just past each limit that the manual states, given to the real command under a cap on memory and CPU time."""

import bz2
import gzip
import lzma
import os
import random
import sqlite3
import struct
import subprocess
import sys
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

import zstandard

from support import job_files
from support.archives import tar, zipped
from support.command import PROJECT, STALLWATCH
from support.files import FAULTS, MDSTAT, lspci
from support.trees import process, write

MIB = 1 << 20
MEMORY_BYTES = 1 << 30
XID = FAULTS["dmesg"][1].encode()


class Limit(NamedTuple):
    make: Callable[[Path], object]
    """Writes the input there, or returns its bytes."""
    words: str
    """That the command has to say."""
    command: tuple[str, ...] = (STALLWATCH, "analyze")
    cpu_s: int = 60
    quick: bool = False


class Tried(NamedTuple):
    held: bool
    said: str
    cpu_s: float
    peak_mib: float


# A process starts with its parent's peak of memory, so a small one stands between.
_CAPPED = """
import resource, subprocess, sys
for kind, cap in zip((resource.RLIMIT_AS, resource.RLIMIT_CPU, resource.RLIMIT_CORE), map(int, sys.argv[1:4])):
    resource.setrlimit(kind, (cap, cap))
status, used = subprocess.call(sys.argv[4:]), resource.getrusage(resource.RUSAGE_CHILDREN)
print(f"status {status}\\n{used.ru_utime + used.ru_stime} {used.ru_maxrss / 1024}", end="")
"""


def capped(command, cpu_s):
    """What it said, with its exit status; its CPU seconds; and its peak in MiB."""
    command = [sys.executable, "-Sc", _CAPPED, *map(str, (MEMORY_BYTES, cpu_s, 0, *command))]
    said, _, used = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True).rpartition("\n")
    return " ".join(said.split()), *map(float, used.split())


def tried(limit, folder):
    if isinstance(data := limit.make(path := folder / "input"), bytes):
        path.write_bytes(data)
    said, *used = capped([*limit.command, path], limit.cpu_s)
    return Tried(limit.words in said and "failed: " not in said, said, *used)


def _letters(noise_bytes=0):
    """A MiB of text with no line end. The noise keeps it from being packed 1,000 times."""
    return random.Random(1).randbytes(noise_bytes).hex().encode().ljust(MIB, b"a")


def _frames(mib, noise_bytes=0):
    return zstandard.compress(_letters(noise_bytes)) * mib


def _header(name, size, kind=tarfile.REGTYPE, **pax):
    header = tarfile.TarInfo(name)
    header.size, header.type, header.pax_headers = size, kind, pax
    return header.tobuf()


def _zip_of(method, mib):
    def make(path):
        with zipfile.ZipFile(path, "w", method) as archive, archive.open("log", "w") as member:
            for _ in range(mib):
                member.write(b"a" * MIB)

    return make


def _zip_index(entries):
    """One that understates their number."""
    data = zipped({"log": XID})
    start, end = data.index(b"PK\1\2"), data.index(b"PK\5\6")
    index = data[start:end] * entries
    return data[:start] + index + struct.pack("<4s4H2IH", b"PK\5\6", 0, 0, 1, 1, len(index), start, 0)


def _nested(layers):
    return gzip.compress(_nested(layers - 1)) if layers else XID


def _tree(mib):
    return b"".join(zstandard.compress(_header(f"proc/f{n}", 10 * MIB)) + _frames(10, 2000) for n in range(mib // 10))


def _sparse(size, pieces=0):
    """A file of one hole, or with a long map of its pieces."""
    pax = {"GNU.sparse.major": "1", "GNU.sparse.minor": "0", "GNU.sparse.realsize": str(size)}
    head = _header("log", 1024 + 4 * pieces, **pax) + f"{pieces + 1}\n0\n512\n".encode()
    return head + b"1\n0\n" * pieces + bytes(-len(head) % 512) + XID.ljust(512) + bytes(1024)


def _folder(path):
    for number in range(200_001):
        if not number % 1000:
            (folder := path / str(number)).mkdir(parents=True)
        (folder / str(number)).touch()


def _repeated(head, piece, mib):
    def make(path):
        with path.open("wb") as file:
            for _ in range(mib):
                file.write(head + piece * (MIB // len(piece)))

    return make


def _recording_bomb(path):
    path.write_bytes((PROJECT / "tests/recordings/format-1.rec").read_bytes())
    packer = zstandard.ZstdCompressor(level=1).compressobj()
    bomb = b"".join(packer.compress(b" " * MIB) for _ in range(1100)) + packer.flush()
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("UPDATE runs SET run = ?", (bomb,))


# A daemon's server with a handler that only counts, and a client that sends the file.
_SERVE = """
import sys, types
from stallwatch.daemon.server import Server
taken = []
server = Server(lambda _: types.SimpleNamespace(greeted=True, handle=taken.append, end=lambda: None), None)
client = server.connect()
client.sendall(open(sys.argv[1], "rb").read())
server.serve(0)
while server.connections:
    server.serve(1)
print(len(taken), "taken,", client.recv(4096))
"""


def _requests(last_bytes):
    """One of the largest size, and then the start of a larger one."""
    body = b"\x82\xa4type\xaaremove_pin\xa2id\xda"
    body += ((64 << 10) - len(body) - 2).to_bytes(2, "big")
    return (64 << 10).to_bytes(4, "big") + body.ljust(64 << 10, b"a") + last_bytes.to_bytes(4, "big")


# A server with so many clients, of which each sends 100 requests and reads no reply.
_CROWD = """
import socket, sys, types
from stallwatch import wire
from stallwatch.daemon.server import Server
count, reply_bytes = map(int, open(sys.argv[1]).read().split())
def handler(connection):
    reply = wire.Refused("a" * reply_bytes)
    return types.SimpleNamespace(greeted=True, handle=lambda _: connection.send(reply), end=lambda: None)
(listener := socket.socket(socket.AF_UNIX)).bind(sys.argv[1] + ".sock")
server, clients = Server(handler, listener), [socket.socket(socket.AF_UNIX) for _ in range(count)]
for client in clients:
    client.connect(sys.argv[1] + ".sock")
    client.sendall(wire.encode(wire.End()) * 100)
    server.serve(0)
while server.selector.select(0):
    server.serve(1)
print(len(server.connections), "clients are left")
"""


def _xz_window(gib):
    filters = [{"id": lzma.FILTER_LZMA2, "dict_size": 1 << 16}]
    data = bytearray(lzma.compress(XID, filters=filters))
    data[16] = 36 + 2 * (gib.bit_length() - 1)
    data[20:24] = zlib.crc32(data[12:20]).to_bytes(4, "little")
    return bytes(data)


def _job_with_topology(path):
    job = process(70, gpus=(0,))(0) | {"proc/70/environ": b"WORLD_SIZE=16\0NCCL_TOPO_FILE=/t.xml\0"}
    os.truncate(write(path, job | {"proc/70/root/t.xml": "<system>"}) / "proc/70/root/t.xml", 8 << 30)


def _with_a_hole(head, size):
    def make(path):
        path.write_bytes(head)
        os.truncate(path, size)

    return make


def _tracebacks(_):
    return "".join(job_files.traceback("KeyError: 7", rank) for rank in range(4096)).encode() * 90


RATIO, MEMBERS, LARGE = "more than 1,000 times its size", "more than 200,000 members", "more than 4 GiB"
FLEET, CONFIG = (STALLWATCH, "fleet"), (STALLWATCH, "analyze", os.devnull, "--config")
ACCEPT = (STALLWATCH, "accept", os.devnull, "--reference")
PIPED = ("sh", "-c", f'cat "$0" | {STALLWATCH} analyze')
DUMP, TRACE = b'{"version": "2.10", "pg_config": {}, "entries": [', b'{"schemaVersion": 1, "traceEvents": [{"ph": "X", '
SCRAPE = b'# HELP vllm:num_requests_running Requests.\nvllm:num_requests_running{model_name="m"} 3\n'
SERVE, CROWD = ((sys.executable, "-c", script) for script in (_SERVE, _CROWD))
LIMITS = {
    "a member of 5 GiB": Limit(lambda _: _header("log", 5 << 30), LARGE, quick=True),
    "a stream of 4 GiB": Limit(lambda _: _frames(4100, 2000), LARGE),
    "4 GiB in packed members": Limit(lambda _: tar({f"{n}.zst": _frames(205, 2000) for n in range(21)}), LARGE),
    "gzip bomb": Limit(lambda _: gzip.compress(b"a" * (32 * MIB)) * 32, RATIO),
    "bzip2 bomb": Limit(lambda _: bz2.compress(b"a" * (32 * MIB)) * 1000, RATIO),
    "xz bomb": Limit(lambda _: lzma.compress(b"a" * (32 * MIB)) * 1000, RATIO),
    "zstd bomb": Limit(lambda _: _frames(100_000), RATIO),
    "many small bombs": Limit(lambda _: tar({f"{n}.zst": _frames(100) for n in range(300)}), RATIO),
    "bzip2 bomb in a zip": Limit(_zip_of(zipfile.ZIP_BZIP2, 1100), RATIO),
    "an xz window of 2 GiB": Limit(lambda _: _xz_window(2), "Memory usage limit", quick=True),
    "sparse member": Limit(lambda _: _sparse(3 << 30), RATIO),
    "sparse map": Limit(lambda _: zstandard.compress(_sparse(1 << 30, 60_000_000), 1), "a header in it is over"),
    "long name": Limit(lambda _: gzip.compress(tar({"n" * (2 * MIB): XID})), "a header in it is over", quick=True),
    "members of a tar": Limit(lambda _: zstandard.compress(_header("a", 0) * 200_001), MEMBERS),
    "members of a zip": Limit(lambda _: _zip_index(3_000_000), MEMBERS),
    "members of a folder": Limit(_folder, MEMBERS),
    "6 layers": Limit(lambda _: _nested(6), "gpu-fault", quick=True),
    "7 layers": Limit(lambda _: _nested(7), "more than 6 deep", quick=True),
    "a tree in memory": Limit(lambda _: _tree(270), "take more than 256 MiB", quick=True),
    "trees in memory": Limit(lambda _: tar({f"{n}.tar.zst": _tree(250) for n in range(6)}), "take more than 256 MiB"),
    "a zip in memory": Limit(lambda _: zstandard.compress(b"PK\3\4") + _frames(257, 2000), "a file of its own"),
    "a log of 2 GiB on one line": Limit(lambda _: zstandard.compress(XID) + _frames(2048, 2000), "gpu-fault"),
    "40 MiB of lspci": Limit(_repeated(b"", lspci(acs="+").encode(), 40), "pcie-acs"),
    "40 MiB of empty lines": Limit(_repeated(MDSTAT.encode(), b"\n", 40), "raid-rebuild"),
    "5,000 logs": Limit(lambda _: tar({f"{n}.log": b"Linux version 6.8\n" + XID for n in range(5000)}), "gpu-fault"),
    "an answer of 80 MiB": Limit(_repeated(b'{"schema": 1, "x": [', b"{},", 80), "over 64 MiB", FLEET),
    "files of a fleet": Limit(_folder, "more than 200,000 files", FLEET),
    "a log of 65 GiB": Limit(_with_a_hole(XID, 65 << 30), "over 64 GiB", quick=True),
    "a bomb in a pipe": Limit(lambda _: _frames(100_000), RATIO, PIPED),
    "60 MB of tracebacks": Limit(_tracebacks, "150,000 errors"),
    "a dump of 40 MiB": Limit(_with_a_hole(DUMP, 40 * MIB), "may have 32 MiB"),
    "lists in a dump": Limit(lambda _: DUMP + b"[]," * 4_000_000, "3,000,000 lists"),
    "a trace of 5 GiB": Limit(_with_a_hole(TRACE, 5 << 30), "4 GiB"),
    "an event of 40 MiB": Limit(lambda _: TRACE + b'"name": "' + b"a" * (40 * MIB), "may have 16 MiB"),
    "100 MiB of scrapes": Limit(_repeated(b"", SCRAPE, 100), "first 50,000 lines of metrics"),
    "a result of 300 MiB on one line": Limit(_repeated(b"", b"step 1 time 0.25 ", 300), "over 8 MiB", ACCEPT),
    "a reference of 80 MiB": Limit(_with_a_hole(b'{"stallwatch_reference": 1', 80 * MIB), "over 64 MiB", ACCEPT),
    "a bomb in a recording": Limit(_recording_bomb, "too large"),
    "a job's file of 8 GiB": Limit(_job_with_topology, "is over 4 MiB", quick=True),
    "a config of 80 MiB": Limit(_repeated(b"", b"#\n", 80), "over 256 KiB", CONFIG),
    "300 clients": Limit(lambda _: b"300 0", "256 clients are left", CROWD),
    "clients that never read": Limit(lambda _: b"200 65536", "0 clients are left status 0", CROWD),
    "a request of 64 KiB and a byte": Limit(lambda _: _requests((64 << 10) + 1), "1 taken", SERVE, quick=True),
    "a request of 4 GiB": Limit(lambda _: _requests((1 << 32) - 1), "over the limit", SERVE, quick=True),
}


def try_all(names):
    """Returns whether all held."""
    held = True
    for name in names:
        with tempfile.TemporaryDirectory(prefix="limit-") as folder:
            one = tried(LIMITS[name], Path(folder))
        print(
            f"{name:32}{one.cpu_s:6.1f} s{one.peak_mib:6.0f} MiB  {'held' if one.held else one.said[:300]}", flush=True
        )
        held &= one.held
    return held
