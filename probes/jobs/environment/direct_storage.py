"""Reads a rank's cuFile settings and log, and from nvidia-fs whether its I/O takes the direct path."""

import re
import time
from collections.abc import Sequence

from msgspec.structs import replace

from stallwatch.probes.counters import Counters
from stallwatch.probes.files.devices.cufile import CufileLog, parse_switches
from stallwatch.probes.files.reader import Block
from stallwatch.probes.host import Host
from stallwatch.probes.jobs.environment.process import MAX_VALUE, RankProcess
from stallwatch.samples import Job
from stallwatch.samples.environment import CuFile, SourcedValue

DRIVER = "/proc/driver/nvidia-fs"
_ALWAYS_LINK = ("libtorch", "libcudf", "libkvikio", "libdali")
SYSTEM_CONF = "/etc/cufile.json"
STATS = f"{DRIVER}/stats"
# A job may read in bursts, so direct I/O that was seen counts for this long.
DIRECT_FOR_S = 300.0
# The totals are there only while the driver's parameter rw_stats_enabled is set. What is in flight always is.
_TOTAL = re.compile(r"^(Reads|Writes|Batches)\s*: n=\d+ ok=(\d+)", re.MULTILINE)
_IN_FLIGHT = re.compile(r"^Ops\s*:.*=[1-9]", re.MULTILINE)


class DirectIo:
    """Watches the counters of nvidia-fs for direct I/O.

    That a job has the driver open proves nothing, since cuFile falls back for each file separately.
    """

    def __init__(self) -> None:
        self._reset(None)

    def confirm(self, host: Host, views: Sequence[CuFile]) -> tuple[CuFile, ...]:
        """Returns the views of `describe`, with `direct` left only where the job is seen to do direct I/O."""
        users = [view.job for view in views if view.direct]
        user = users[0] if len(users) == 1 else None  # the counters are the whole node's
        if user != self._user:
            self._reset(user)
        if user and self._shows_io(host):
            self._direct_until = time.monotonic() + DIRECT_FOR_S
        seen = SourcedValue(value="nvidia-fs does I/O", source=STATS) if time.monotonic() < self._direct_until else None
        return tuple(replace(view, direct=seen if view.direct else None) for view in views)

    def _reset(self, next_user: str | None) -> None:
        self._user, self._direct_until = next_user, 0.0
        self._totals: Counters[str] = Counters()

    def _shows_io(self, host: Host) -> bool:
        stats = host.text(STATS) or ""
        rises = self._totals.advance({name: int(total) for name, total in _TOTAL.findall(stats)})
        return any(rises.values()) or bool(_IN_FLIGHT.search(stats))


def describe(process: RankProcess, job: Job) -> CuFile | None:
    """Returns a job's view of cuFile, or None if it is not seen to call it. `direct` is its open nvidia-fs device."""
    linked = process.mapped("libcufile")
    if not (linked or process.sets_any("CUFILE_")):
        return None
    log_name = (process.variable("CUFILE_LOGFILE_PATH") or "cufile.log").rpartition("/")[2]
    opened = (
        one for one in process.open_files if one.endswith(f"/{log_name}") or re.search(r"/cufile_\d+.*\.log$", one)
    )
    log_path = next(opened, None)
    device = next((one for one in process.open_files if one.startswith("/dev/nvidia-fs")), None)
    if not (log_path or device or (linked and not process.mapped(*_ALWAYS_LINK))):
        return None

    path = process.root.from_outside(log_path) if log_path else process.variable("CUFILE_LOGFILE_PATH") or log_name
    log = CufileLog(path[:MAX_VALUE], _own_pids(process))
    log.feed(Block(process.root.text(path, tail=True)))
    logged = log.view()
    forced = _switch(process, "CUFILE_FORCE_COMPAT_MODE", "force_compat_mode")
    peer = _switch(process, "CUFILE_USE_PCIP2PDMA", "use_pci_p2pdma")
    has_a_path = logged.direct or device or peer
    return CuFile(
        source=f"/proc/{process.pid}",
        job=job.id,
        forced=forced,
        compatible=logged.compatible,
        no_driver=logged.no_driver if has_a_path else _no_driver(process) or logged.no_driver,
        direct=SourcedValue(value=device, source=f"/proc/{process.pid}/fd") if device else None,
    )


def _own_pids(process: RankProcess) -> set[int]:
    """Returns the PID that cuFile logs for the process, which is the one in its own namespace."""
    match = re.search(r"^NSpid:(.*)", process.host.text(f"/proc/{process.pid}/status") or "", re.MULTILINE)
    return {int(match[1].split()[-1])} if match and match[1].split() else {process.pid}


def _switch(process: RankProcess, variable: str, key: str) -> SourcedValue | None:
    """Returns where a cuFile option is turned on, or None if it is off. The environment overrides the JSON file."""
    if (value := process.variable(variable)) is not None:
        return SourcedValue(value=variable, source=process.source) if value.lower() in ("true", "1") else None
    path = process.variable("CUFILE_ENV_PATH_JSON") or SYSTEM_CONF
    on, line = parse_switches(list(enumerate(process.root.text(path).split("\n"), 1))).get(key, (False, 0))
    return SourcedValue(value=key, source=f"{path[:MAX_VALUE]}:{line}") if on else None


def _no_driver(process: RankProcess) -> SourcedValue | None:
    """Returns the evidence that the job cannot reach nvidia-fs, if there is any."""
    host, root = process.host, process.root
    if not (host.exists(DRIVER) or host.exists("/sys/module/nvidia_fs")):
        is_certain = host.live or host.exists("/sys/module")  # a tree may just lack the folder
        return SourcedValue(value="nvidia-fs is not loaded", source=DRIVER) if is_certain else None
    if host.live and root.visible and not any(name.startswith("nvidia-fs") for name in root.names("/dev")):
        return SourcedValue(value="its container has no /dev/nvidia-fs*", source=f"{root.path}/dev")
    return None
