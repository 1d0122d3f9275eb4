"""Reads `/proc/PID/mountstats` for NFS and `llite/*/stats` for Lustre, and gives `Mounts` samples.

Reading these counters never touches the mount, so a dead server cannot hang the probe.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from stallwatch.probes.counters import Counters
from stallwatch.probes.files.procfs.mountstats import MountTotals, parse_llite, parse_mountstats
from stallwatch.probes.probe import Context, Probe, Unavailable
from stallwatch.samples import Jobs, Mount, Mounts

LLITE = ("/sys/kernel/debug/lustre/llite", "/proc/fs/lustre/llite", "/sys/fs/lustre/llite")
MAX_PIDS = 8


class MountsProbe(Probe):
    """Reports the requests, latency and retransmits of each remote mount that was used."""

    name = "mounts"
    yields = Mounts
    needs = (Jobs,)
    loader = "procfs"

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._counters = Counters[tuple[str, str, str, str]]()

    def read(self, span_s: float | None) -> Mounts:
        found = {(mount.system, mount.path, mount.server): (mount, totals) for mount, totals in self._totals()}
        rises = self._counters.advance(
            {(*key, name): total for key, (_, totals) in found.items() for name, total in totals._asdict().items()}
        )
        mounts = []
        for key, (mount, _) in found.items():
            rise = {name: rises.get((*key, name)) for name in MountTotals._fields}
            if rise["requests"]:
                mounts.append(
                    replace(
                        mount,
                        requests=rise["requests"],
                        latency_s=None if rise["latency_us"] is None else rise["latency_us"] / 1e6,
                        write_latency_s=(rise["write_latency_us"] or 0) / 1e6,
                        read_bytes=rise["read_bytes"] or 0,
                        retransmits=rise["retransmits"],
                    )
                )
        return Mounts(mounts=tuple(mounts))

    def _totals(self) -> Iterator[tuple[Mount, MountTotals]]:
        """Yields each mount with its totals. On a live node it does so only while a job waits for NFS or Lustre."""
        host = self.host
        ranks = [rank for job in self.jobs for rank in job.ranks]
        threads = (one for job in self.jobs for one in job.threads)
        waiting = {one.pid for one in threads if any(wait.system in ("NFS", "Lustre") for wait in one.waits)}
        if host.live and not waiting:
            return
        # Each mount namespace has a list of its own.
        pids = sorted(waiting)[:MAX_PIDS] if host.live else ["self", "1", *(rank.pid for rank in ranks[:MAX_PIDS])]
        texts = {path: text for pid in pids if (text := host.text(path := f"/proc/{pid}/mountstats"))}
        texts |= {path: text for path in ["/proc/mountstats"] if not host.live and (text := host.text(path))}
        for source, text in texts.items():
            for (path, server), totals in parse_mountstats(text).items():
                yield Mount(path=path, system="NFS", source=source, server=server), totals
        files = ((name, f"{folder}/{name}/stats") for folder in LLITE for name in host.names(folder))
        clients = {name: file for name, file in files if host.exists(file)}
        for name, source in clients.items():
            if llite := parse_llite(host.text(source) or ""):
                yield Mount(path=name.rpartition("-")[0] or name, system="Lustre", source=source, server=name), llite
        if not (host.live or texts or clients):
            advice = "copy /proc/self/mountstats, and Lustre's llite/*/stats"
            raise Unavailable("no counters of mounts in sight", advice)
