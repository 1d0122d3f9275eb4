"""Recognizes the kinds of file that show no cause by themselves, such as totals since the boot or a layout.

These readers name the kind and what to collect instead. They give facts, and no figures for the cases.
"""

import re
from typing import ClassVar, NamedTuple

from stallwatch.probes.files.collectives.nccl_log import NcclLog
from stallwatch.probes.files.devices.output import MatchList
from stallwatch.probes.files.devices.perfquery import Perfquery
from stallwatch.probes.files.procfs.mountstats import parse_llite
from stallwatch.probes.files.reader import HEAD_CHARS, Block, CommandOutputReader, Hint, Reader, Reading
from stallwatch.signatures.tools import KILLED_FOR_MEMORY
from stallwatch.text import some_of


class OtherOutput(NamedTuple):
    """Describes a command's output that no case judges."""

    name: str
    topic: str
    """The `topic` of the reader that takes it, and so what is asked for instead."""
    word: str
    """The output holds this near its start."""
    pattern: str = ""
    """Where the word alone is too common, its line must match this too."""


# Where a file holds several, the first of these decides what is asked for.
OTHER_OUTPUTS = (
    OtherOutput("sacct", "job", "ExitCode", r"JobID\b.*\bState\b"),
    OtherOutput("squeue", "job", "NODELIST(REASON)"),
    OtherOutput("scontrol show job", "job", "JobState="),
    OtherOutput("seff", "job", "CPU Efficiency: "),
    OtherOutput("kubectl describe pod", "job", "Restart Count: "),
    OtherOutput("kubectl get pods", "job", " RESTARTS ", r"NAME +READY +STATUS"),
    OtherOutput("perftest, such as ib_write_bw", "fabric", "#iterations", r"#bytes"),
    OtherOutput("ibdev2netdev", "fabric", " ==> ", r" port \d+ ==> \S+ \((?:Up|Down)\)"),
    OtherOutput("iblinkinfo", "fabric", " ==(", r"\] ==\("),
    OtherOutput("ibqueryerrors", "fabric", "Errors for ", r'Errors for (?:0x[0-9a-f]+ )?"'),
    OtherOutput("mlxlink", "fabric", "Loopback Mode"),
    OtherOutput("rdma link", "fabric", " physical_state "),
    OtherOutput("iperf", "fabric", "bits/sec", r"Bytes +[\d.]+ [KMG]bits/sec"),
    OtherOutput("top", "load", "%Cpu", r"%Cpu(?:\(s\)|\d+ *):"),
    OtherOutput("uptime", "load", "load average: ", r"\d+ users?, +load average"),
    OtherOutput("ps", "load", "%CPU", r"\bPID .*%CPU.* (?:COMMAND|CMD|Command)"),
    OtherOutput("free", "load", " shared ", r"total +used +free +shared"),
    OtherOutput("vmstat", "load", " swpd "),
    OtherOutput("mpstat or sar", "load", "%iowait"),
    OtherOutput("df", "load", "Mounted on", r"Filesystem "),
    OtherOutput("/proc/meminfo", "load", "MemTotal: "),
    OtherOutput("gpustat", "load", " MB |", r"\[\d+\] .{1,60}\| +\d+.{1,2}C, +\d+ %"),
    OtherOutput("fio", "load", "IOPS=", r"(?:read|write) ?: IOPS="),
    OtherOutput("collect_env", "inventory", "Is debug build: "),
    OtherOutput("ds_report", "inventory", "DeepSpeed general environment info"),
    OtherOutput("nvidia-smi -L", "inventory", " (UUID: GPU-"),
    OtherOutput("nvcc --version", "inventory", "Cuda compilation tools"),
    OtherOutput("deviceQuery", "inventory", "CUDA Capability Major/Minor"),
    OtherOutput("p2pBandwidthLatencyTest", "inventory", "P2P Connectivity Matrix"),
    OtherOutput("nvbandwidth", "inventory", "nvbandwidth Version"),
    OtherOutput("dcgmi discovery", "inventory", "| Device Information"),
    OtherOutput("dcgmi dmon", "inventory", "#Entity "),
    OtherOutput("rocminfo", "inventory", "HSA System Attributes"),
    OtherOutput("lscpu", "inventory", "Thread(s) per core:"),
    OtherOutput("numactl --hardware", "inventory", "node 0 cpus:"),
    OtherOutput("lsblk", "inventory", " MAJ:MIN "),
    OtherOutput("nvme list", "inventory", " FW Rev"),
    OtherOutput("sinfo", "inventory", " TIMELIMIT ", r"PARTITION +AVAIL"),
    OtherOutput("scontrol show node", "inventory", "CPUAlloc="),
    OtherOutput("kubectl describe node", "inventory", "Allocatable:"),
    OtherOutput("pip list", "inventory", " Version", r"Package +Version *$"),
)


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


def _is_in(text: str, output: OtherOutput) -> bool:
    if output.word not in text:
        return False
    rows = (row[:400] for row in text.split("\n") if output.word in row)
    return any(re.search(output.pattern, row) for row in rows)


class _OtherOutputReader(Reader):
    """Names the commands of `OTHER_OUTPUTS` at the start of a file. It counts only if no other reader knows it."""

    topic: ClassVar[str]

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._found: list[OtherOutput] | None = None
        self._matches = MatchList()

    def wants(self, block: Block) -> bool:
        if self._found is not None:
            return False
        head = block.text[:HEAD_CHARS]
        has_own = any(_is_in(head, one) for one in OTHER_OUTPUTS if one.topic == self.topic)
        self._found = [one for one in OTHER_OUTPUTS if _is_in(head, one)] if has_own else []
        return has_own and self._found[0].topic == self.topic

    def feed(self, block: Block) -> None:
        if found := KILLED_FOR_MEMORY.regex.search(block.text, 0, HEAD_CHARS):
            line = block.before(found.start()) + found[0]
            self._matches.add(KILLED_FOR_MEMORY, self.cite(block.line_at(found.start())), line)

    def finish(self) -> Reading | None:
        names = some_of(one.name for one in self._found or ())
        return Reading({"from": names}, self._matches.samples(), is_last_resort=True)


class HostLoad(_OtherOutputReader):
    """Takes a moment's load of the whole host, which does not show what a job waits for."""

    kind = "a host's load, which is not judged"
    topic = "load"
    needs_live_check = True


class Inventory(_OtherOutputReader):
    """Takes lists of hardware and versions. The kinds with a `priority` are asked for instead."""

    kind = "hardware or versions, which are not judged"
    topic = "inventory"


class JobState(_OtherOutputReader):
    """Takes what a scheduler says of a job. Of why it ended, that shows only a kill for lack of memory."""

    kind = "a scheduler's state of a job"
    topic = "job"
    follow_up = NcclLog


class FabricTool(_OtherOutputReader):
    """Takes the fabric's benchmarks and listings, which have nothing to be compared with."""

    kind = "a network tool's output, which is not judged"
    topic = "fabric"
    follow_up = Perfquery
