"""Reads what NCCL logs with `NCCL_DEBUG=INFO`, among a job's other output.

It gives a `Views` sample with one `Collectives` for each host.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import lru_cache
from itertools import starmap

from msgspec.structs import replace

from stallwatch.probes.files.collectives.nccl_hosts import HostLog, by_host
from stallwatch.probes.files.reader import Block, Hint, Reader, Reading, known
from stallwatch.samples.environment import SourcedValue, Views

MAX_NAMES, MAX_HOSTS, MAX_SETTINGS = 4096, 50_000, 256
# What stands between the host's name and a message. Another writer can tear a line anywhere.
_AFTER_HOST = r":\d{1,8}:\d{1,8} \[\d{1,3}\] "
_HOST = re.compile(rf"(?s:.*)(?<![\w.-])([\w.-]{{1,253}}){_AFTER_HOST}")
_CHANNEL = re.compile(r"\] via NET/(?<=(.)\] via NET/)([^\n]{1,80}\n?)")
# Only a line that ends well can show that GDRDMA is lacking.
_ROUTE = re.compile(r"([\w -]+)/\d+(?:\(\d+\))?(?:(/GDRDMA)|(?:/Shared)?[ \t]*(?:\n|\\n|\"|\[repeated ))")
_RECEIVER = re.compile(r"-> (\d{1,7})\[")
_TCP_PLUGIN = re.compile(r".Socket|TCP")
_NODES = re.compile(r" nRanks (\d{1,7}) nNodes (\d{1,7}) ")
_RANK = re.compile(r" nranks (?<=\d nranks )(\d{1,7}) cudaDev [^\n]{0,100}Init COMPLETE")
_HOST_AND_RANK = re.compile(r"([\w.-]{1,64}):(\d{1,8}):\d{1,8} \[\d{1,3}\] NCCL INFO [^\n]* rank (\d{1,7})$")
_SETTING = re.compile(r"NCCL INFO (NCCL_\w{1,60}) set (?:by environment )?to ([^\n]{1,300}?)\.? *\n")
# The first line of each kind, by words that it holds. The value is the group, or else the whole match.
_FIRSTS = {
    "version": ("NCCL version ", r"NCCL version (\d[\d.]*\d)\b"),
    "network": ("Using network ", r"Using network ([\w -]{1,40}?) *\n"),
    "socket network": ("Using network Socket", r"Using network (Socket)\b"),
    "tcp provider": ("is tcp", r"NET/OFI Selected [Pp]rovider is tcp"),
    "nvlink fabric": ("MNNVL 1", r"localRank \d+ MNNVL 1"),
    "ports": ("NET/IB : Using [", r"NET/IB : Using (\[[^\n;]{1,400}?)(?: \[RO\]| ?;)"),
    "socket on ib": ("]ib", r"NET/Socket : Using [^\n]{0,300}?\](ib[\w.]+):"),
    "bootstrap on ib": ("Using ib", r"Bootstrap ?: Using (ib[\w.]+):"),
    "unopened": ("Unable to open device", r"NET/IB : Unable to open device \S+"),
    "no verbs": ("Failed to open libibverbs", r"Failed to open libibverbs\S*"),
    "no device": ("No device found", r"NET/IB : No device found"),
    "no plugin": (
        "NCCL WARN NET/OFI ",
        r"NET/OFI (?:aws-ofi-nccl initialization failed|Initializing plugin failed|Failed to initialize \w+ protocol)",
    ),
    "no direct": ("RDMA Disabled for HCA", r"GPU Direct RDMA Disabled for HCA \d+ '[^'\n]{1,64}'"),
    "can direct": ("RDMA Enabled for ", r"GPU Direct RDMA Enabled for [^\n]{1,60}"),
    # 2.29 has a slash after GPU, and may name a PXN hop. From 2.30 on, only trace builds log this line.
    "too far": ("RDMA Disabled for GPU", r"GPU Direct RDMA Disabled for GPU[ /][^\n]{1,120}?distance \d+ >=? \d+\)"),
    "rings bounce": ("GDR 0", r"use ring PXN \d GDR 0"),
    "rings direct": ("GDR 1", r"use ring PXN \d GDR 1"),
    "wide": (" speed=800000", r"(\w{1,32})(?::uverbs[^\n]{1,60}) speed=800000"),
    "loaded": ("Loading topology file ", r"Loading topology file ([^\n]{1,300}?) *\n"),
    "unloaded": ("Could not open XML", r"Could not open XML topology file ([^\n]{1,300}? : [^\n]{1,80})"),
    "unparsed": ("XML Parse", r"NCCL WARN (XML Parse)"),
}
_PATTERNS = {name: (words, re.compile(pattern)) for name, (words, pattern) in _FIRSTS.items()}


@lru_cache(maxsize=1024)
def _kind_of_channel(side: str, route: str) -> str:
    """Returns how a channel moves its data. `side` is the last letter of `send` or `receive`."""
    match = _ROUTE.match(route)
    if not match or (not match[2] and _TCP_PLUGIN.search(match[1])):
        return "other"
    bounced = "bounced send" if side == "d" else "bounced receive"
    return "direct" if match[2] else "sockets" if match[1] == "Socket" else bounced


@lru_cache(maxsize=1 << 14)
def _host_in(line_start: str) -> str:
    match = _HOST.match(line_start)
    return match[1] if match else ""


class NcclLog(Reader):
    """Finds each host's network, settings and channels in a job's log, and how many nodes the job has."""

    kind = "NCCL log"
    command = "the job, run with `NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=INIT,ENV,NET,GRAPH`"
    source_of = Views
    hint = Hint(
        "NCCL log",
        r"NCCL_DEBUG=INFO|a job's NCCL log",
        "it has to be whole, from all ranks, and at level INFO with NCCL_DEBUG_SUBSYS=INIT,ENV,NET,GRAPH",
    )
    priority = 4
    marks = ("NCCL INFO", "NCCL WARN")
    words = (
        "] via NET/",
        " nNodes ",
        "Init COMPLETE",
        " set to ",
        " set by ",
        *(words for words, _ in _FIRSTS.values()),
    )
    start = re.compile(rf"(?<![\w.-])[\w.-]{{1,253}}{_AFTER_HOST}")
    needs_line_starts = False

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._logs: defaultdict[str, HostLog] = defaultdict(HostLog)
        self._seen: dict[str, SourcedValue] = {}
        """The lines that describe the job as a whole."""
        self._nodes = self._ranks = 0
        self._hosts: set[str] = set()
        self._known_ranks: set[str] = set()

    def _at(self, block: Block, match: re.Match[str], value: str) -> SourcedValue:
        return SourcedValue(value=value, source=self.cite(block.line_at(match.start())))

    def _log(self, line_start: str, lines: int = 1) -> HostLog:
        """Returns the log of the host that this text names last."""
        host = _host_in(line_start[-400:])
        log = self._logs[host if host in self._logs or len(self._logs) < MAX_HOSTS else ""]
        log.lines += lines
        return log

    def _log_of(self, writer: str, lines: int = 0) -> HostLog:
        """Returns the log of the host whose name this text ends with."""
        return self._log(f"{writer}:0:0 [0] ", lines)

    def _log_at(self, block: Block, offset: int) -> HostLog:
        before = block.before(offset)
        return self._log(before[: before.rfind(" NCCL ") + 1] or before)

    def _note_firsts(self, block: Block) -> None:
        """Keeps each host's first line of each kind in `_FIRSTS`."""
        text = block.text
        for name, (words, pattern) in _PATTERNS.items():
            at = text.find(words) if block.has(words) else -1
            while at >= 0:
                end = text.find("\n", at) + 1 or len(text)
                log = self._log_at(block, at)
                if name not in log.seen and (match := pattern.search(text, at - len(block.before(at)), end)):
                    log.seen[name] = self._at(block, match, match[match.lastindex or 0])
                at = text.find(words, end)

    def _note_channels(self, block: Block) -> None:
        """Counts each host's network channels by kind."""
        text = block.text
        matches = list(_CHANNEL.finditer(text))
        offsets = list(map(re.Match.start, matches))
        # Each line's start up to the host's name, without the numbers of its process and thread.
        starts = (
            text[text.rfind("\n", at - 400 if at > 400 else 0, at) + 1 or max(0, at - 400) : at] for at in offsets
        )
        writers = [start.rpartition(" NCCL INFO ")[0].rsplit(":", 2)[0] for start in starts]
        channels = list(zip(writers, starmap(_kind_of_channel, map(re.Match.groups, matches)), strict=True))
        first_offsets = dict(zip(reversed(channels), reversed(offsets), strict=True))
        counts = Counter(channels)
        for (writer, kind), count in counts.items():
            log = self._log_of(writer, count)
            log.channels[kind] += count
            log.channels["all"] += count
            if kind not in log.first_channel and kind != "other":
                log.first_channel[kind] = self.cite(block.line_at(first_offsets[writer, kind]))
        bouncing = {writer for writer, kind in first_offsets if kind == "bounced receive"}
        mixed = {writer for writer in bouncing if (writer, "direct") in first_offsets}
        for writer in bouncing - mixed:
            self._log_of(writer).channels["bounced by a whole rank"] += counts[writer, "bounced receive"]
        if mixed:
            self._note_ranks_that_bounce(
                block, (one for one in zip(offsets, channels, strict=True) if one[1][0] in mixed)
            )

    def _note_ranks_that_bounce(self, block: Block, channels: Iterable[tuple[int, tuple[str, str]]]) -> None:
        """Counts the channels of the ranks that receive nothing directly. Each has its offset, host and kind."""
        kinds_of_rank: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        for offset, (writer, kind) in channels:
            start = block.before(offset)[-60:]
            if start.endswith("[receive") and (receiver := _RECEIVER.search(start)):
                kinds_of_rank[writer, receiver[1]][kind] += 1
        for (writer, _), kinds in kinds_of_rank.items():
            if not kinds["direct"]:
                self._log_of(writer).channels["bounced by a whole rank"] += kinds["bounced receive"]

    def feed(self, block: Block) -> None:
        text, self.claimed = block.text, True
        self._note_firsts(block)
        if block.has("] via NET/"):
            self._note_channels(block)
        for ranks, nodes in set(_NODES.findall(text) if block.has(" nNodes ") else ()):
            self._ranks = max(self._ranks, int(ranks))
            if int(nodes) > self._nodes:
                line = block.line_at(text.find(f" nRanks {ranks} nNodes {nodes} "))
                self._nodes, self._seen["nodes"] = int(nodes), SourcedValue(value=nodes, source=self.cite(line))
        for match in _RANK.finditer(text) if block.has("Init COMPLETE") else ():
            self._note_rank(block, match)
        for match in _SETTING.finditer(text) if block.has(" set to ", " set by ") else ():
            settings = self._log_at(block, match.start()).settings
            if match[1] not in settings and len(settings) < MAX_SETTINGS:
                settings[match[1]] = self._at(block, match, match[2])

    def _note_rank(self, block: Block, match: re.Match[str]) -> None:
        """Notes a rank and its host, to count the nodes for the old versions of NCCL that do not log their number."""
        self._ranks = max(self._ranks, int(match[1]))
        if self._nodes or block.text[match.start() - 8 : match.start()].rpartition(" ")[2] in self._known_ranks:
            return
        before = block.before(match.start())
        at = before.rfind(" NCCL INFO ")
        if len(self._known_ranks) < MAX_NAMES and (writer := _HOST_AND_RANK.search(before, max(0, at - 90))):
            self._known_ranks.add(writer[3])
            if writer[1] not in self._hosts and len(self._hosts) < MAX_NAMES:
                self._hosts.add(writer[1])
                self._seen["host"] = self._at(block, match, "")

    def _host_count(self) -> int:
        """Returns the number of hosts, without the names to whose front a torn line has glued other text."""
        hosts = self._hosts
        return sum(not any(name[cut:] in hosts for cut in range(1, len(name))) for name in hosts)

    def _spans_nodes(self, job: HostLog) -> tuple[bool | None, SourcedValue | None]:
        """Returns whether the job spans several nodes, if that is known, and the line that shows how many."""
        hosts, over_network = self._host_count(), next(iter(job.first_channel.values()), None)
        if "nvlink fabric" in job.seen and not job.channels["all"]:  # its nodes are one NVLink domain
            return False, None
        if self._nodes:
            return self._nodes > 1, self._seen["nodes"]
        if hosts > 1:
            return True, SourcedValue(value=str(hosts), source=self._seen["host"].source)
        if over_network and not {"NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE"} & job.settings.keys():
            return True, SourcedValue(value="more than one", source=over_network)
        if hosts and len(self._known_ranks) >= self._ranks:
            return False, SourcedValue(value="1", source=self._seen["host"].source)
        return None, None

    def finish(self) -> Reading | None:
        if not self.claimed:
            return None
        logs, job = by_host(self._logs) or {"": HostLog()}, HostLog()
        for log in logs.values():
            job.add(log)
        (many_nodes, nodes), topology = self._spans_nodes(job), job.topology()
        views = tuple(
            replace(log.view(self.name, job, many_nodes), nodes=nodes, host=host or None) for host, log in logs.items()
        )
        facts = known(
            version=job.seen["version"].value if "version" in job.seen else None,
            nodes=self._nodes or self._host_count() or None,
            ranks=self._ranks or None,
            network=job.network.value if job.network else None,
            network_channels=job.channels["all"],
            direct_channels=job.channels["direct"],
            topology_file=topology.path if topology else None,
        )
        return Reading(facts, [Views(source=self.name, collectives=views)])
