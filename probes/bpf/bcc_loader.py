"""Loads a BPF program on a kernel without BTF, by having bcc compile its C file against the kernel's headers.

bcc takes over 100 MiB and belongs to the distribution's Python, so it runs in a child process. The child hands over the
descriptors of the programs and maps, and exits.

bcc cannot build the ledger's program: that reads the scheduler's private types, which no package of headers has.
"""

import json
import os
import re
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

from stallwatch.probes.bpf.program import BpfProgram
from stallwatch.probes.probe import Unavailable
from stallwatch.probes.sandbox.isolation import ChildGuard

PYTHON = "/usr/bin/python3"
DEADLINE_S = 300
INSTALL = "install python3-bpfcc (or python3-bcc) and this kernel's headers"
# bcc has no way to ask whether a field exists, so each set of definitions is tried in turn.
VARIANTS = {"block": [[], ["-DWITH_RQ_DISK"]]}

_HERE = Path(__file__).parent
_MAP = re.compile(r"^MAP\((\w+), .*, (\d+)\);", re.MULTILINE)
_INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)
_NOT_FOR_BCC = re.compile(r"^#ifndef BCC$.*?^#endif$", re.MULTILINE | re.DOTALL)
_FUNCTION = re.compile(r'^SEC\("([^"]+)"\)\nint (\w+)\(', re.MULTILINE)


def _source(file: str) -> str:
    """Returns the text of a C file and of its headers, without the parts that are hidden from bcc."""
    text = _NOT_FOR_BCC.sub("", (_HERE / file).read_text())
    return "".join(map(_source, _INCLUDE.findall(text))) + text


def _main_file(name: str, entries: Mapping[str, int], functions: Mapping[str, str]) -> str:
    """Returns the C text that bcc compiles: it includes our file, and wraps each function and map operation.

    bcc finds programs and map calls only in its main file, and not in macros.
    """
    lines = [f"#define {table}_ENTRIES {size}" for table, size in entries.items()]
    lines += ["#define BCC", "#define BPF_LICENSE Dual MIT/GPL", f'#include "{name}.bpf.c"']
    for table in entries:
        lines += [
            f"INLINE void *{table}_lookup(void *key) {{ return {table}.lookup(key); }}",
            f"INLINE long {table}_update(void *key, void *value) {{ return {table}.update(key, value); }}",
            f"INLINE long {table}_add(void *key, void *value) {{ return {table}.insert(key, value); }}",
            f"INLINE long {table}_delete(void *key) {{ return {table}.delete(key); }}",
        ]
    lines += [f"int bcc_{function}(void *ctx) {{ return {function}(ctx); }}" for function in functions]
    return "\n".join(lines)


def load(name: str, sizes: Mapping[str, int]) -> BpfProgram:
    """Compiles and loads `NAME.bpf.c`. `sizes` overrides the number of entries of maps, by name."""
    source = _source(f"{name}.bpf.c")
    entries = {table: sizes.get(table, int(size)) for table, size in _MAP.findall(source)}
    sections = {function: section for section, function in _FUNCTION.findall(source)}
    request = {
        "text": _main_file(name, entries, sections),
        "variants": [[f"-I{_HERE}", "-w", *flags] for flags in VARIANTS.get(name, [[]])],
        "functions": [[f"bcc_{function}", section.partition("/")[0]] for function, section in sections.items()],
        "maps": list(entries),
    }
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            _run_child(name, request, theirs.fileno())
        fds = socket.recv_fds(ours, 1, len(sections) + len(entries))[1]
    for fd in fds:
        os.set_inheritable(fd, False)
    functions, maps = fds[: len(sections)], fds[len(sections) :]
    return BpfProgram(
        "ebpf, bcc", dict(zip(sections, functions, strict=True)), sections, dict(zip(entries, maps, strict=True))
    )


def _run_child(name: str, request: object, channel: int) -> None:
    """Runs `bcc_child.py` to its end, and raises `Unavailable` with advice if it fails."""
    command = [PYTHON, "-I", str(_HERE / "bcc_child.py"), str(channel)]
    try:
        with closing(ChildGuard()) as lifeline:
            pipe = subprocess.PIPE
            done = lifeline.start(command, stdin=pipe, stdout=subprocess.DEVNULL, stderr=pipe, pass_fds=[channel])
            errors = done.communicate(json.dumps(request).encode(), DEADLINE_S)[1]
    except OSError:
        raise Unavailable("bcc is not installed", INSTALL) from None
    except subprocess.TimeoutExpired:
        raise Unavailable(f"bcc did not compile the {name} program in {DEADLINE_S} s") from None
    log = errors.decode(errors="replace")
    if os.environ.get("STALLWATCH_DEBUG"):
        sys.stderr.write(log)
    if not done.returncode:
        return
    if "No module named 'bcc'" in log or "cannot import name 'BPF'" in log:
        raise Unavailable("bcc is not installed", INSTALL)
    if "Unable to find kernel headers" in log:
        raise Unavailable("bcc finds no kernel headers", f"install the headers of Linux {os.uname().release}")
    raise Unavailable(
        f"bcc could not load the {name} program",
        "install a bcc that is as new as the kernel; STALLWATCH_DEBUG=1 shows its errors",
    )
