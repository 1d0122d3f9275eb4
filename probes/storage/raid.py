"""Reads `/proc/mdstat` and, for an array that is syncing, `/sys/block/md*`, and gives `Raid` samples."""

import re
from collections.abc import Iterable

from msgspec.structs import replace

from stallwatch.probes.counters import Counters
from stallwatch.probes.devices.disk_names import whole_disk
from stallwatch.probes.files.procfs.mdstat import parse_mdstat
from stallwatch.probes.host import natural_order, to_int
from stallwatch.probes.probe import Absent, Context, Probe, Unavailable
from stallwatch.samples import Raid, RaidArray, Transfers

MDSTAT = "/proc/mdstat"
ACTIONS = ("idle", "frozen", "resync", "recover", "check", "repair", "reshape")


class RaidProbe(Probe):
    """Reports each md array's state and members, and the progress of a rebuild or check."""

    name = "raid"
    yields = Raid

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._counters: Counters[tuple[str, int]] = Counters()

    def read(self, span_s: float | None) -> Raid:
        text = self.host.text(MDSTAT, hot=True)
        listed = parse_mdstat(text or "", MDSTAT)
        arrays = {array.name: array for array in listed or ()}
        devices = self.host.names("/sys/block") if listed is None or not self.host.live else ()
        names = [name for name in devices if name.startswith("md") and name not in arrays]
        # sysfs names the member that is being rebuilt, and mdstat does not. An idle array is not worth the reads.
        names += [name for name, array in arrays.items() if array.action != "idle" and not array.postponed]
        for name in names:
            if array := self._from_sysfs(name):
                arrays[name] = array
        arrays |= {name: replace(arrays[name], served=one) for name, one in self._served(arrays.keys() & names).items()}
        if listed is None and not arrays:
            if text is not None:
                raise Unavailable(f"{MDSTAT} is empty or not in mdstat's format", "copy it with cat")
            raise self.lacking("md arrays", "/sys/block")
        if not arrays and not self.host.live:
            raise Absent("no md arrays")
        return Raid(arrays=tuple(arrays[name] for name in sorted(arrays, key=natural_order)))

    def _served(self, names: Iterable[str]) -> dict[str, Transfers]:
        """Returns the reads that each of these arrays has served since the last call."""
        rows = {name: (self.host.text(f"/sys/block/{name}/stat") or "").split()[:4] for name in names}
        rises = self._counters.advance({(name, i): to_int(n) for name, row in rows.items() for i, n in enumerate(row)})
        return {
            name: Transfers(requests=rises[name, 0], size_bytes=512 * rises[name, 2], latency_s=rises[name, 3] / 1000)
            for name in rows
            if all((name, i) in rises for i in (0, 2, 3))
        }

    def _from_sysfs(self, name: str) -> RaidArray | None:
        """Returns an array as sysfs describes it, or None if it is inactive or sysfs tells too little."""
        host, folder = self.host, f"/sys/block/{name}/md"
        action, missing = host.text(f"{folder}/sync_action"), host.number(f"{folder}/degraded")
        level, state = host.text(f"{folder}/level"), host.text(f"{folder}/array_state")
        action = action if action in ACTIONS else None
        if state in ("inactive", "clear") or (action is None and missing is None and level not in ("raid0", "linear")):
            return None
        members = {
            entry.removeprefix("dev-"): (host.text(f"{folder}/{entry}/state") or "").split(",")
            for entry in sorted(host.names(folder))
            if entry.startswith("dev-")
        }
        completed = host.text(f"{folder}/sync_completed") or ""
        progress = re.fullmatch(r"(\d{1,18})\s*/\s*([1-9]\d{0,18})", completed)
        done, total = (int(progress[1]), int(progress[2])) if progress else (0, 0)
        speed = host.text(f"{folder}/sync_speed")
        speed_kib_s = to_int(speed)
        pending = state in ("read-auto", "readonly") or (action, speed) == ("resync", "none")
        return RaidArray(
            name=name,
            source=folder,
            level=level or "",
            action=action or "idle",
            postponed=completed == "delayed" or (pending and not progress),
            missing=missing or 0,
            disks=tuple(sorted(set(map(whole_disk, members)))),
            faulty=tuple(member for member, flags in members.items() if "faulty" in flags),
            spares=tuple(member for member, flags in members.items() if "spare" in flags),
            done_share=done / total if total else None,
            speed_kib_s=speed_kib_s,
            left_s=(total - done) / 2 / speed_kib_s if total and speed_kib_s else None,
        )
