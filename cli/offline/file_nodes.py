"""Sorts the files that `analyze` has read by the node that they tell of."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from stallwatch.cli.offline.collected import TREE
from stallwatch.cli.offline.file_names import host_in, own_words, series_of
from stallwatch.probes.files.collectives.nccl_log import NcclLog
from stallwatch.probes.files.devices.ibstat import Ibstat
from stallwatch.probes.files.host_names import Host, HostNames, is_default_name
from stallwatch.probes.files.intake.sources import MAX_SOURCES
from stallwatch.probes.files.intake.walk import Text
from stallwatch.probes.files.system.kernel_messages import KernelMessages
from stallwatch.samples import Frame
from stallwatch.text import some_of


@dataclass
class Node:
    name: str
    frames: list[Frame] = field(default_factory=list)
    """Of its trees."""
    tree: str = ""
    configuration: dict[str, str] = field(default_factory=dict)
    texts: list[Text] = field(default_factory=list)
    host: str | None = None
    """The host that its files name, or a set of hosts whose output was the same."""
    label: str | None = None
    """With no host, the rank, pod or file that its lines are marked with."""
    may_be_early_boot: bool = False
    """It goes by a name such as `localhost`, which the one host beside it may have had while it booted."""

    @property
    def kinds(self) -> set[str]:
        return {kind for text in self.texts for kind, _ in text.readings} | ({TREE} if self.frames else set())

    @property
    def hosts(self) -> tuple[str, ...]:
        if not self.host:
            return ()
        return _members(self.host) if re.search(r"[\[,]", self.host) else (self.host,)


def _members(hosts: str) -> tuple[str, ...]:
    """Returns the names in a set such as `gpu[01-04]`, or else the text as it is."""
    from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException
    from ClusterShell.RangeSet import RangeSetException

    # ClusterShell lists every member of a range as it reads it.
    ranges = re.findall(r"(\d+)-(\d+)", " ".join(re.findall(r"\[[^\]]*\]", hosts)))
    if sum(abs(int(last) - int(first)) for first, last in ranges) <= MAX_SOURCES:
        with suppress(NodeSetException, RangeSetException):
            if len(members := NodeSet(hosts, resolver=RESOLVER_NOGROUP)) <= MAX_SOURCES:
                return tuple(members)
    return (hosts,)


def sort_by_node(texts: Sequence[Text], trees: Sequence[Node], paths: Sequence[str]) -> list[Node]:
    """Returns the nodes that the trees and the texts tell of: first by where they lie, then by the hosts they name."""
    names = HostNames()
    for name in (*(tree.host for tree in trees), *(text.host for text in texts)):
        if name:
            names.host(name)
    places = _by_place(texts, trees, paths)
    nodes = [[*_by_host(place, names)] for place in places]
    kinds = Counter(kind for place in places for kind in place.kinds)
    if len(places) < 2 or max(kinds.values()) > 1:
        return [node for some in nodes for node in some]
    # Places that repeat no kind of file are parts of one collection.
    first = places[0] if trees else Node(some_of(paths))
    texts = [replace(text, host=node.host or text.host) for some in nodes for node in some for text in _own_texts(node)]
    return _by_host(replace(first, texts=texts), names)


def _own_texts(node: Node) -> list[Text]:
    return node.texts if node.host else [text for text in node.texts if not _has_host(text)]


def _has_host(text: Text) -> bool:
    return bool(text.host and not is_default_name(text.host))


def _is_kernel_log(text: Text) -> bool:
    return any(kind == KernelMessages.kind for kind, _ in text.readings)


def _by_place(texts: Sequence[Text], trees: Sequence[Node], paths: Sequence[str]) -> list[Node]:
    """Puts each file with the tree that it lies in, or else with its folder."""
    loose: defaultdict[str, list[Text]] = defaultdict(list)
    for text in texts:
        around = (node for node in trees if node.tree == "." or text.name.startswith(f"{node.tree}/"))
        node = max(around, key=lambda node: len(node.tree), default=None)
        # A report that holds a node's GPUs and more is a place by itself.
        is_report = len(text.readings) > 2 and any(kind == "nvidia-smi -q" for kind, _ in text.readings)
        (node.texts if node else loose[text.name if is_report else text.place]).append(text)
    return [*trees, *(Node(place or some_of(paths), texts=some) for place, some in loose.items())]


class _Unnamed(NamedTuple):
    """A machine that can be told from the others, though nothing names its host for certain."""

    label: str = ""
    """From the name of its file, or the rank or pod that its lines are marked with."""
    default_name: str = ""
    """Such as `localhost`."""
    part_of: str = ""
    """The file in which its lines stand among those of another kernel log."""


class _Machines:
    """Tells which machine each text of a place is from."""

    def __init__(self, place: Node, names: HostNames) -> None:
        self._names, self._is_tree = names, bool(place.frames)
        self.own = names.host(place.host) if place.host and not is_default_name(place.host) else None
        self.hosts = {names.host(text.host or "") for text in place.texts if _has_host(text)}
        self.hosts |= {self.own} if self.own else set()
        short_names = {host: host.name.partition(".")[0].lower() for host in self.hosts}
        self._by_short_name = {name: host for host, name in short_names.items() if not host.has_namesake}
        logs = [text for text in place.texts if _is_kernel_log(text)]
        self._logs_in_file = Counter(text.name for text in logs)
        self._log_names = set() if self._is_tree else {own_words(text.name) for text in logs if not _has_host(text)}
        numbered = (name for name in (*short_names.values(), *self._log_names) if re.fullmatch(r"[a-z].*\d", name))
        self._series = set(map(series_of, numbered))
        self._files_name_hosts = any(own_words(text.name) in self._by_short_name for text in logs)

    def of(self, text: Text) -> Host | _Unnamed | None:
        """Returns None if nothing tells the text from those beside it."""
        if _has_host(text):
            return self._names.host(text.host or "")
        default_name = "" if self._is_tree and not self.own else (text.host or "").partition(".")[0].lower()
        if text.label:
            return _Unnamed(text.label, default_name)
        if _is_kernel_log(text) and self._logs_in_file[text.name] > 1 and not default_name:
            return _Unnamed(part_of=text.name)
        in_name = (
            host_in(text.name, self._by_short_name, self._series)
            or self._telling_words(text)
            or host_in(text.name.rpartition("/")[0], self._by_short_name, self._series)
        )
        if in_name in self._by_short_name and not default_name:
            return self._by_short_name[in_name]
        return _Unnamed(in_name, default_name) if in_name or default_name else None

    def _telling_words(self, text: Text) -> str:
        """Returns the words of a file's name, if they may tell its machine from another."""
        words = own_words(text.name)
        if self._is_tree:
            return ""
        if words.isdecimal():  # it numbers the hosts, or else the files
            are_numbered = len(self._log_names) > 1 or any(re.search(r"\d", name) for name in self._by_short_name)
            return words if are_numbered and _is_kernel_log(text) else ""
        # A boot can make a fault seem over, and so can a query that lists the GPU.
        is_query = any(kind.startswith("nvidia-smi") for kind, _ in text.readings)
        can_end_fault = _is_kernel_log(text) or (is_query and self._files_name_hosts)
        return words if can_end_fault or words in self._log_names else ""


def _by_host(place: Node, names: HostNames) -> list[Node]:
    """Splits a place whose files tell of several machines.

    A file that tells of none goes with the place's tree or its only host. It then explains that host's files, but
    what it shows by itself is not laid to that host.
    """
    machines = _Machines(place, names)
    own, sources = machines.own, list(map(machines.of, place.texts))
    only_host = own or (next(iter(machines.hosts)) if len(machines.hosts) == 1 else None)
    texts = [
        replace(text, is_host_presumed=True) if only_host and not (source or own) else text
        for text, source in zip(place.texts, sources, strict=True)
    ]
    # A kernel log under its usual name is another machine's than one that is named after something.
    has_plain_log = any(not source and _is_kernel_log(text) for text, source in zip(texts, sources, strict=True))
    has_other_log = any(isinstance(source, _Unnamed) and (source.label or source.part_of) for source in sources)
    distinct: set[Host | _Unnamed | None] = {source for source in sources if source}
    if place.frames or (has_plain_log and has_other_log):
        distinct.add(only_host)
    if len(distinct) < 2 and not any(text.label and not text.host for text in texts):
        return [replace(place, texts=texts, host=only_host.name if only_host else None)]
    texts_of: defaultdict[Host | _Unnamed | None, list[Text]] = defaultdict(list)
    for text, source in zip(texts, sources, strict=True):
        texts_of[source or only_host].append(text)
    rest = replace(place, texts=texts_of.pop(own, []), host=own.name if own else None)
    others = [_node_of(source, some, bool(only_host)) for source, some in texts_of.items() if source]
    if NcclLog.kind in rest.kinds:  # whether the job's hosts have RDMA is shown by any of them
        rest.texts += [text for node in others for text in node.texts if set(dict(text.readings)) == {Ibstat.kind}][:1]
    return [rest, *others] if rest.texts or rest.frames else others


def _node_of(source: Host | _Unnamed, texts: list[Text], is_beside_one_host: bool) -> Node:
    if isinstance(source, Host):
        return Node(source.name, texts=texts, host=source.name)
    # A file's name is shown whole, so that nobody takes a word of it for a host.
    file_name = texts[0].name.rpartition("/")[2] if source.label else ""
    label = texts[0].label or " in ".join(filter(None, (source.default_name, file_name))) or None
    may_be_early_boot = is_beside_one_host and bool(source.default_name) and all(map(_is_kernel_log, texts))
    return Node(label or texts[0].name, texts=texts, label=label, may_be_early_boot=may_be_early_boot)
