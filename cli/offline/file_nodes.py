"""Sorts the files that `analyze` has read by the node that they describe.

`gpu17` and `gpu17.example.org` are one host. A default name such as `localhost` is another, and is never given in a
verdict's `hosts`. Folders that repeat a kind of file are different nodes. For input that names no host:

- A file inside a copied tree belongs to that tree's host.
- A file with a host in its name or its folder's, as in `smi-gpu17.txt`, goes with that host if other input names it.
  Otherwise it is only kept apart from the other hosts of its series, such as gpu18.
- Kernel logs whose names differ are kept apart, unless those are the usual ones, such as `kern.log.1` and `dmesg.txt`.
  So are the lines of different tasks, ranks or pods, and a kernel's unnamed lines among those of a named host.
- Any other file is of one node with the files beside it, unless those are of several nodes.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import NamedTuple

from msgspec import structs

from stallwatch.cli.offline.file_names import host_in, own_words, series_of
from stallwatch.probes.files.host_names import Host, HostNames, is_default_name
from stallwatch.probes.files.intake.sources import MAX_SOURCES
from stallwatch.probes.files.intake.walk import FilePart
from stallwatch.probes.files.reader import BaseReader
from stallwatch.samples import AnySample, Frame, Rdma
from stallwatch.text import some_of


@dataclass
class Node:
    """Holds the copied trees and the files of one machine, which are judged together."""

    name: str
    frames: list[Frame] = field(default_factory=list)
    """The sample batches of its trees, one for each snapshot."""
    tree: str = ""
    configuration: dict[str, str] = field(default_factory=dict)
    parts: list[FilePart] = field(default_factory=list)
    host: str | None = None
    """The host that its files name, or a set of hosts whose output was the same."""
    label: str | None = None
    """The rank, pod or file that its lines are marked with, if they name no host."""
    may_be_early_boot: bool = False
    """It goes by a name such as `localhost`, which the one host beside it may have had while it booted."""

    @property
    def readers(self) -> set[type[BaseReader]]:
        return {reader for part in self.parts for reader in part.readers}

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


def sort_by_node(parts: Sequence[FilePart], trees: Sequence[Node], paths: Sequence[str]) -> list[Node]:
    """Groups the trees and the files into nodes: first by their folder or archive, then by the hosts they name."""
    names = HostNames()
    for name in (*(tree.host for tree in trees), *(part.host for part in parts)):
        if name:
            names.host(name)
    places = _by_place(parts, trees, paths)
    nodes = [[*_by_host(place, names)] for place in places]
    places_by_reader = Counter(reader for place in places for reader in place.readers)
    if len(places) < 2 or len(trees) > 1 or any(count > 1 for count in places_by_reader.values()):
        return [node for some in nodes for node in some]
    # Places that repeat no kind of file are parts of one collection.
    first = places[0] if trees else Node(some_of(paths))
    parts = [replace(part, host=node.host or part.host) for some in nodes for node in some for part in _own_parts(node)]
    return _by_host(replace(first, parts=parts), names)


def _own_parts(node: Node) -> list[FilePart]:
    """Returns the node's files. If it has no host, those that name one are left out: they were only shared with it."""
    return node.parts if node.host else [part for part in node.parts if not _has_host(part)]


def _has_host(part: FilePart) -> bool:
    return bool(part.host and not is_default_name(part.host))


def _is_kernel_log(part: FilePart) -> bool:
    return any(reader.shows_boots for reader in part.readers)


def _folders_around(path: str) -> Iterator[str]:
    """Yields the folders and archives that a file lies in, the innermost first."""
    while "/" in path:
        yield (path := path.rpartition("/")[0])


def _by_place(parts: Sequence[FilePart], trees: Sequence[Node], paths: Sequence[str]) -> list[Node]:
    """Puts each file with the tree that it lies in, or else with its folder."""
    loose: defaultdict[str, list[FilePart]] = defaultdict(list)
    by_root = {node.tree: node for node in reversed(trees)}
    for part in parts:
        node = next((by_root[folder] for folder in (*_folders_around(part.name), ".") if folder in by_root), None)
        # A report that holds a node's GPUs and more is a place by itself.
        is_report = len(part.readings) > 2 and any(reader.marks_node_report for reader in part.readers)
        (node.parts if node else loose[part.name if is_report else part.place]).append(part)
    return [*trees, *(Node(place or some_of(paths), parts=some) for place, some in loose.items())]


class _UnnamedMachine(NamedTuple):
    """Identifies a machine that differs from the others, though nothing names its host for certain."""

    label: str = ""
    """Words of its file's name, or the rank or pod that its lines are marked with."""
    default_name: str = ""
    """The name that it gives itself, such as `localhost`."""
    part_of: str = ""
    """The file in which its lines stand among those of another kernel log."""


class _Machines:
    """Decides which machine each file in one folder or archive is from."""

    def __init__(self, place: Node, names: HostNames) -> None:
        self._names, self._is_tree = names, bool(place.frames)
        self.own = names.host(place.host) if place.host and not is_default_name(place.host) else None
        self.hosts = {names.host(part.host or "") for part in place.parts if _has_host(part)}
        self.hosts |= {self.own} if self.own else set()
        short_names = {host: host.name.partition(".")[0].lower() for host in self.hosts}
        self._by_short_name = {name: host for host, name in short_names.items() if not host.has_namesake}
        logs = [part for part in place.parts if _is_kernel_log(part)]
        self._logs_in_file = Counter(part.name for part in logs)
        self._log_names = set() if self._is_tree else {own_words(part.name) for part in logs if not _has_host(part)}
        numbered = (name for name in (*short_names.values(), *self._log_names) if re.fullmatch(r"[a-z].*\d", name))
        self._series = set(map(series_of, numbered))
        self._files_name_hosts = any(own_words(part.name) in self._by_short_name for part in logs)

    def of(self, part: FilePart) -> Host | _UnnamedMachine | None:
        """Returns the machine that the file is from, or None if nothing distinguishes it from the files beside it."""
        if _has_host(part):
            return self._names.host(part.host or "")
        default_name = "" if self._is_tree and not self.own else (part.host or "").partition(".")[0].lower()
        if part.label:
            return _UnnamedMachine(part.label, default_name)
        if _is_kernel_log(part) and self._logs_in_file[part.name] > 1 and not default_name:
            return _UnnamedMachine(part_of=part.name)
        in_name = (
            host_in(part.name, self._by_short_name, self._series)
            or self._distinguishing_words(part)
            or host_in(part.name.rpartition("/")[0], self._by_short_name, self._series)
        )
        if in_name in self._by_short_name and not default_name:
            return self._by_short_name[in_name]
        return _UnnamedMachine(in_name, default_name) if in_name or default_name else None

    def _distinguishing_words(self, part: FilePart) -> str:
        """Returns the words of a file's name, if they may tell its machine from another."""
        words = own_words(part.name)
        if self._is_tree:
            return ""
        if words.isdecimal():  # it numbers the hosts, or else the files
            are_numbered = len(self._log_names) > 1 or any(re.search(r"\d", name) for name in self._by_short_name)
            return words if are_numbered and _is_kernel_log(part) else ""
        # A boot can make a fault seem over, and so can a query that lists the GPU.
        is_query = any(reader.lists_gpus for reader in part.readers)
        can_end_fault = _is_kernel_log(part) or (is_query and self._files_name_hosts)
        return words if can_end_fault or words in self._log_names else ""


def _by_host(place: Node, names: HostNames) -> list[Node]:
    """Splits a folder or archive whose files describe several machines.

    A file that names no machine goes with the folder's tree or its only host. It then explains that host's files, but
    what it shows by itself is not attributed to that host.
    """
    machines = _Machines(place, names)
    own, sources = machines.own, list(map(machines.of, place.parts))
    only_host = own or (next(iter(machines.hosts)) if len(machines.hosts) == 1 else None)
    parts = [
        replace(part, is_host_presumed=True) if only_host and not (source or own) else part
        for part, source in zip(place.parts, sources, strict=True)
    ]
    # A kernel log under its usual name is another machine's than one that is named after something.
    has_plain_log = any(not source and _is_kernel_log(part) for part, source in zip(parts, sources, strict=True))
    has_other_log = any(isinstance(source, _UnnamedMachine) and (source.label or source.part_of) for source in sources)
    distinct: set[Host | _UnnamedMachine | None] = {source for source in sources if source}
    if place.frames or (has_plain_log and has_other_log):
        distinct.add(only_host)
    if len(distinct) < 2 and not any(part.label and not part.host for part in parts):
        return [replace(place, parts=parts, host=only_host.name if only_host else None)]
    parts_of: defaultdict[Host | _UnnamedMachine | None, list[FilePart]] = defaultdict(list)
    for part, source in zip(parts, sources, strict=True):
        parts_of[source or only_host].append(part)
    rest = replace(place, parts=parts_of.pop(own, []), host=own.name if own else None)
    others = [_node_of(source, some, bool(only_host)) for source, some in parts_of.items() if source]
    for reader in rest.readers:
        shared = (
            part for node in others for part in node.parts if {one.shared_with for one in part.readers} == {reader}
        )
        rest.parts += map(_as_background, islice(shared, 1))
    return [rest, *others] if rest.parts or rest.frames else others


def _as_background(part: FilePart) -> FilePart:
    """Returns a host's file for use beside a job's log. Its faults are that host's, and are told there."""

    def unused(sample: AnySample) -> AnySample:
        if not isinstance(sample, Rdma):
            return sample
        return structs.replace(sample, ports=tuple(structs.replace(port, used=False) for port in sample.ports))

    return replace(
        part, readings=[(kind, replace(one, samples=list(map(unused, one.samples)))) for kind, one in part.readings]
    )


def _node_of(source: Host | _UnnamedMachine, parts: list[FilePart], is_beside_one_host: bool) -> Node:
    if isinstance(source, Host):
        return Node(source.name, parts=parts, host=source.name)
    # A file's name is shown whole, so that nobody takes a word of it for a host.
    file_name = parts[0].name.rpartition("/")[2] if source.label else ""
    label = parts[0].label or " in ".join(filter(None, (source.default_name, file_name))) or None
    may_be_early_boot = is_beside_one_host and bool(source.default_name) and all(map(_is_kernel_log, parts))
    return Node(label or parts[0].name, parts=parts, label=label, may_be_early_boot=may_be_early_boot)
