"""Runs a command that reads files, and measures its CPU time and memory."""

import subprocess
import sys
from collections.abc import Container
from typing import NamedTuple

MB = 10**6
COUNT_LINES = "import sys; print(sum(1 for _ in open(sys.argv[1], errors='replace')))"
# A process starts with its parent's peak of memory, so a small one stands between.
_METER = """
import resource, subprocess, sys
status, used = subprocess.call(sys.argv[1:]), resource.getrusage(resource.RUSAGE_CHILDREN)
print(f"\\n{status} {used.ru_utime + used.ru_stime} {used.ru_maxrss / 1024}", end="")
"""


class Measured(NamedTuple):
    cpu_s: float
    """With its start, and with the children that it waited for."""
    peak_mib: float
    output: str


def measured(*command: object, statuses: Container[int] = (0, 3, 4)) -> Measured:
    said = subprocess.check_output([sys.executable, "-Sc", _METER, *map(str, command)], stderr=subprocess.STDOUT)
    output, _, used = said.decode().rpartition("\n")
    status, cpu_s, peak_mib = used.split()
    if int(status) not in statuses:
        sys.exit(f"{command[0]} ended with {status}: {output[-2000:]}")
    return Measured(float(cpu_s), float(peak_mib), output)
