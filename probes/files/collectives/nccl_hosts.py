"""Sums up what each host of a job has logged through NCCL, and turns that into a `Collectives`."""

import re
from collections import Counter
from dataclasses import dataclass, field

from stallwatch.probes.files.host_names import Host, HostNames
from stallwatch.samples.environment import Collectives, Count, SourcedValue, TopologyFile

# A name that a torn line has damaged is on fewer lines than this share of the whole name's.
TORN_SHARE = 0.34


@dataclass
class HostLog:
    """Holds one host's NCCL settings, its counts of channels, and its first line of each kind."""

    seen: dict[str, SourcedValue] = field(default_factory=dict)
    """The first line of each kind."""
    settings: dict[str, SourcedValue] = field(default_factory=dict)
    channels: Counter[str] = field(default_factory=Counter)
    first_channel: dict[str, str] = field(default_factory=dict)
    lines: int = 0

    def add(self, other: "HostLog") -> None:
        """Merges another log into this one. Where both have a line of one kind, this one's stays."""
        self.seen, self.settings = other.seen | self.seen, other.settings | self.settings
        self.first_channel = other.first_channel | self.first_channel
        self.channels += other.channels
        self.lines += other.lines

    @property
    def network(self) -> SourcedValue | None:
        return self.seen.get("socket network") or self.seen.get("network")

    def _count(self, *kinds: str) -> Count | None:
        found = [kind for kind in kinds if self.channels[kind]]
        lines = sum(self.channels[kind] for kind in found)
        return Count(lines=lines, source=self.first_channel[found[0]]) if found else None

    def topology(self) -> TopologyFile | None:
        """Returns the topology file that NCCL was given, and whether it loaded, or None if the log names none."""
        seen, named = self.seen, self.settings.get("NCCL_TOPO_FILE")
        if failed := seen.get("unloaded"):
            path, _, why = failed.value.partition(" : ")
            return TopologyFile(path=path, source=failed.source, problem=f"cannot be opened: {why.strip()}")
        if not (named := seen.get("loaded") or named):
            return None
        if failed := seen.get("unparsed"):
            return TopologyFile(path=named.value, source=failed.source, problem="is not XML that NCCL can read")
        return TopologyFile(path=named.value, source=named.source, loaded="loaded" in seen)

    def view(self, source: str, job: "HostLog", many_nodes: bool | None) -> Collectives:
        """Returns what the cases need to know of the host. `job` is the sum of all hosts."""
        seen, direct, network = self.seen, self._count("direct"), self.network
        if not network and job.network and job.network.value != "Socket":
            network = job.network
        # Without NVLink, NCCL sends from host memory by choice, and only receives directly. One rank may only send.
        sends_count = not direct and (self.channels["bounced receive"] or "no direct" in seen)
        kinds = ("bounced receive", "bounced send") if sends_count else ("bounced receive",)
        bounced = None if "tcp provider" in seen else self._count(*kinds)
        if not job.channels["all"] and many_nodes and network and network.value != "Socket":
            rings = [
                Count(lines=0, source=seen[n].source) if n in seen else None for n in ("rings bounce", "rings direct")
            ]
            bounced, direct = rings[0], None if rings[0] else rings[1]
        ports = seen.get("ports")
        bonded = ports and re.search(r"\w*_bond_\w*", ports.value)
        return Collectives(
            library="nccl",
            source=source,
            many_nodes=many_nodes,
            # A log that shows none of a host's settings has been cut down.
            settings=self.settings or job.settings,
            topology=self.topology(),
            network=network,
            direct=direct,
            bounced=bounced,
            bounced_by_whole_ranks=self.channels["bounced by a whole rank"] if bounced else 0,
            sockets=self._count("sockets"),
            ports=ports or seen.get("unopened") or seen.get("socket on ib") or seen.get("bootstrap on ib"),
            wide_port=SourcedValue(value=bonded[0], source=ports.source) if ports and bonded else seen.get("wide"),
            no_verbs=seen.get("no verbs") or seen.get("unopened") or seen.get("no device"),
            no_plugin=seen.get("no plugin"),
            no_direct=seen.get("no direct"),
            can_direct=seen.get("can direct"),
            too_far=seen.get("too far"),
        )


def by_host(logs: dict[str, HostLog]) -> dict[str, HostLog]:
    """Returns one log for each host, in the order given. Lines that name no host come last, with no name.

    Where two writers tear each other's lines, a name gets other text glued to its front, or loses its first letters.
    """
    by_lines = sorted(logs, key=lambda name: -logs[name].lines)
    endings = {name[cut:]: name for name in reversed(by_lines) for cut in range(1, len(name))}
    names, hosts = HostNames(), dict[str, Host]()
    for name in filter(None, by_lines):
        wholes = (*(name[cut:] for cut in range(1, len(name))), endings.get(name, ""))
        whole = next((one for one in wholes if one in hosts and logs[name].lines < TORN_SHARE * logs[one].lines), None)
        hosts[name] = hosts[whole] if whole else names.host(name)
    only_host = hosts[next(iter(hosts))].name if len(names) == 1 else ""
    merged: dict[str, HostLog] = {}
    for name, log in sorted(logs.items(), key=lambda item: not item[0]):
        merged.setdefault(hosts[name].name if name else only_host, HostLog()).add(log)
    return merged
