"""Recognizes the kinds of file that show no cause by themselves, such as totals since the boot or a layout.

These readers give facts, and no samples.
"""

import re

from stallwatch.probes.files.procfs.mountstats import parse_llite
from stallwatch.probes.files.reader import Block, CommandOutputReader, Hint, Reader, Reading


class Iostat(CommandOutputReader):
    """Counts the devices in the output of `iostat -x`."""

    kind = "iostat -x"
    needs_live_check = True
    marks = ("rrqm/s",)
    start = re.compile(r"Device:? +[^\n]{0,200}rrqm/s")

    def parse(self) -> Reading | None:
        columns, devices = list[str](), set()
        for _, line in self.lines():
            cells = line.split()
            if "rrqm/s" in cells:
                columns = cells
            elif cells and len(cells) == len(columns) and re.fullmatch(r"[\d.,]+", cells[-1]):
                devices.add(cells[0])
        return Reading({"devices": len(devices)})


class Mountstats(CommandOutputReader):
    """Counts the NFS mounts in a copy of `/proc/PID/mountstats`."""

    kind = "mountstats"
    needs_live_check = True
    marks = (" with fstype ",)
    start = re.compile(r"device \S+ mounted on \S+ with fstype ")

    def parse(self) -> Reading | None:
        return Reading({"nfs_mounts": sum(bool(re.search(r" fstype nfs4?\b", line)) for _, line in self.lines())})


class LustreStats(CommandOutputReader):
    """Reads the total of bytes read from a Lustre client's statistics."""

    kind = "Lustre statistics"
    needs_live_check = True
    marks = (" samples [bytes]",)
    start = re.compile(r"snapshot_time +\d|\b\w{1,64} +\d+ samples \[")

    def parse(self) -> Reading | None:
        totals = parse_llite("\n".join(line for _, line in self.lines()))
        return Reading({"read_bytes": totals.read_bytes} if totals else {})


class SmiTopology(CommandOutputReader):
    """Counts the GPUs in the matrix of `nvidia-smi topo -m`."""

    kind = "nvidia-smi topo -m"
    lists_gpus = True
    marks = ("CPU Affinity",)
    start = re.compile(r"GPU0\s[^\n]{0,2000}CPU Affinity")

    def parse(self) -> Reading | None:
        rows = (re.match(r"\s*(GPU\d+)\s.*\bX\b", line) for _, line in self.lines())
        return Reading({"gpus": len({row[1] for row in rows if row})})


class BugReport(Reader):
    """Recognizes nvidia-bug-report.log. Its sections have readers of their own."""

    kind = "nvidia-bug-report"
    hint = Hint("bug report", "nvidia-bug-report", "it has to be whole", r"nvidia-bug-report\.sh")
    marks = ("Start of NVIDIA bug report", "nvidia-bug-report.sh Version:")
    start = re.compile("|".join(marks))
    of_node = True

    def feed(self, block: Block) -> None:
        pass

    def finish(self) -> Reading | None:
        return Reading()
