"""Reads one rank's environment, libraries and open files, as the rank itself sees them."""

import os
import re
import struct
from contextlib import suppress
from functools import cached_property
from itertools import takewhile

from stallwatch.probes.host import Host
from stallwatch.probes.processes.table import read_uid
from stallwatch.probes.sandbox.job_root import JobRoot
from stallwatch.probes.symbols.mappings import read_mappings
from stallwatch.samples.environment import SourcedValue

# Only the values of these variables are kept, beside those that a caller asks for by name.
KEPT = (
    *("NCCL_IB_DISABLE", "NCCL_IBEXT_DISABLE", "NCCL_NET", "NCCL_NET_PLUGIN", "NCCL_NET_GDR_LEVEL"),
    "NCCL_DMABUF_ENABLE",
    *("NCCL_IB_QPS_PER_CONNECTION", "NCCL_TOPO_FILE", "NCCL_IB_HCA", "NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE"),
    # No case reads these, and `diff` compares them.
    *("NCCL_ALGO", "NCCL_PROTO", "NCCL_P2P_LEVEL", "NCCL_CROSS_NIC", "NCCL_SOCKET_IFNAME", "NCCL_BUFFSIZE"),
    *("NCCL_MIN_NCHANNELS", "NCCL_MAX_NCHANNELS", "NCCL_NVLS_ENABLE", "NCCL_PXN_DISABLE", "NCCL_COLLNET_ENABLE"),
    *("NCCL_IB_TC", "NCCL_IB_SL", "NCCL_IB_GID_INDEX", "NCCL_IB_TIMEOUT", "NCCL_IB_ADAPTIVE_ROUTING"),
    *("NCCL_IB_PCI_RELAXED_ORDERING", "NCCL_IB_SPLIT_DATA_ON_QPS", "NCCL_NET_GDR_READ", "NCCL_IGNORE_CPU_AFFINITY"),
    *("HCCL_OVER_OFI", "HCCL_GAUDI_DIRECT", "HCCL_PEER_DIRECT"),
)
MAX_VALUE = 1024
MAX_FOLDERS = 64
_LIBRARY_FOLDERS = (
    *("/usr/lib64", "/usr/lib", "/lib64", "/lib", "/usr/local/lib"),
    *(f"{top}/{machine}-linux-gnu" for top in ("/usr/lib", "/lib") for machine in ("x86_64", "aarch64")),
)
# A match may begin only where a path starts, or a job's file full of slashes would hold up the whole daemon.
_CACHED_LIBRARY = re.compile(r"(?<![\w./+-])/[\w./+-]{0,200}/lib(?:ibverbs|nccl-net)[\w.-]{0,40}")
_NODES = ("GROUP_WORLD_SIZE", "SLURM_STEP_NUM_NODES", "PET_NNODES", "NNODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES")
_WORLDS = (("WORLD_SIZE", "LOCAL_WORLD_SIZE"), ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"))
MAX_VARIABLES = 2048
MAX_VARIABLE_BYTES = 8192


class RankProcess:
    """Answers questions about one rank's process. With `environ_address`, it reads the current environment."""

    def __init__(self, host: Host, pid: int, environ_address: int | None = None) -> None:
        self.host, self.pid, self.source = host, pid, f"/proc/{pid}/environ"
        block = host.data(self.source)
        self.readable = block is not None
        current = current_environment(pid, environ_address) if environ_address else None
        self.as_started = not current
        """Whether only the environment that it started with is known."""
        self._block = b"\0" + (current or block or b"")
        self.source = f"the environment of PID {pid}" if current else self.source

    def variable(self, name: str) -> str | None:
        match = re.search(b"\0" + name.encode() + b"=([^\0]*)", self._block)
        return match[1].decode(errors="replace") if match else None

    def sets_any(self, prefix: str) -> bool:
        """Returns whether a variable with this prefix is set. `NCCL_VERSION` does not count: NVIDIA's images set it."""
        return bool(re.search(b"\0" + prefix.encode() + b"(?!VERSION=)", self._block))

    def settings(self) -> dict[str, SourcedValue]:
        values = ((name, self.variable(name)) for name in KEPT)
        return {
            name: SourcedValue(value=value[:MAX_VALUE], source=self.source)
            for name, value in values
            if value is not None
        }

    def number(self, name: str) -> int | None:
        value = self.variable(name) or ""
        return int(value) if re.fullmatch(r"[0-9]{1,9}", value) else None

    def nodes(self, local_ranks: int) -> tuple[bool | None, SourcedValue | None]:
        """Returns whether the job spans nodes, and how many.

        The launcher's variables are asked first, since a Slurm step may use one node of many.
        """
        for world_name, local_name in _WORLDS:
            if (world := self.number(world_name)) and (local := self.number(local_name)):
                return world > local, SourcedValue(value=str(-(-world // local)), source=self.source)
        for name in _NODES:
            if nodes := self.number(name):
                return nodes > 1, SourcedValue(value=str(nodes), source=self.source)
        if world := self.number("WORLD_SIZE"):
            if world <= local_ranks or self.variable("MASTER_ADDR") in ("localhost", "127.0.0.1", "::1"):
                return False, SourcedValue(value="1", source=self.source)
            if world > 16:  # more than any one node has
                return True, SourcedValue(value="more than one", source=self.source)
        return None, None

    @cached_property
    def root(self) -> JobRoot:
        return JobRoot(self.host, self.pid)

    @cached_property
    def libraries(self) -> dict[str, str]:
        """The paths of the mapped libraries, by file name."""
        return {mapping.name: mapping.path for mapping in read_mappings(self.host, self.pid)}

    def mapped(self, *prefixes: str) -> str | None:
        """Returns the path of a mapped library whose name has one of these prefixes."""
        return next((path for name, path in self.libraries.items() if name.startswith(prefixes)), None)

    @cached_property
    def open_files(self) -> list[str]:
        folder = f"/proc/{self.pid}/fd"
        return [target for fd in self.host.names(folder) if (target := self.host.link(f"{folder}/{fd}"))]

    @cached_property
    def _cached_libraries(self) -> list[str]:
        return _CACHED_LIBRARY.findall(self.root.text("/etc/ld.so.cache"))

    def finds(self, *names: str) -> str | None:
        """Returns where the dynamic linker would find one of these libraries.

        A program's own search path is guessed from the libraries that it has mapped.
        """
        listed = (self.variable("LD_LIBRARY_PATH") or "").split(":")[:MAX_FOLDERS]
        beside = (path.rpartition("/")[0] for path in map(self.mapped, ("libnccl.", "libstdc++", "libz.")) if path)
        paths = [f"{folder}/{name}" for folder in (*listed, *beside, *_LIBRARY_FOLDERS) if folder for name in names]
        paths += [path for path in self._cached_libraries[:MAX_FOLDERS] if path.rpartition("/")[2] in names]
        return next(filter(self.root.is_file, paths), None)

    def homes(self) -> list[str]:
        """Returns the home folders that NCCL may use: the one in the password file, and from NCCL 2.30 on `HOME`."""
        uid = read_uid(self.host, self.pid)
        pattern = rf"^[^:\n]*:[^:\n]*:{uid}:(?:[^:\n]*:){{2}}([^:\n]+)"
        entry = None if uid is None else re.search(pattern, self.root.text("/etc/passwd"), re.MULTILINE)
        return [home for home in (entry and entry[1], self.variable("HOME")) if home]


def current_environment(pid: int, address: int) -> bytes | None:
    """Returns the variables in the form of `/proc/PID/environ`, given the address of the C library's `environ`.

    That file shows only what the process started with, and scripts often set NCCL's variables themselves.
    """
    with suppress(OSError, OverflowError, struct.error), open(f"/proc/{pid}/mem", "rb", buffering=0) as file:
        memory = file.fileno()
        (table,) = struct.unpack("=Q", os.pread(memory, 8, address))
        entries = struct.iter_unpack("=Q", os.pread(memory, 8 * MAX_VARIABLES, table))
        pointers = takewhile(bool, (pointer for (pointer,) in entries))
        return b"\0".join(os.pread(memory, MAX_VARIABLE_BYTES, one).partition(b"\0")[0] for one in pointers)
    return None
