"""Sorts the files that `analyze` has read by the node that they tell of."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from stallwatch.daemon.collected import TREE
from stallwatch.probes.files.host_names import Host, HostNames, is_default_name
from stallwatch.probes.files.ibstat import Ibstat
from stallwatch.probes.files.nccl_log import NcclLog
from stallwatch.probes.intake.sources import MAX_SOURCES
from stallwatch.probes.intake.walk import Text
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
    texts = [replace(text, host=node.host) for some in nodes for node in some for text in _own_texts(node)]
    return _by_host(replace(first, texts=texts), names)


def _own_texts(node: Node) -> list[Text]:
    return node.texts if node.host else [text for text in node.texts if not text.host]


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


def _by_host(place: Node, names: HostNames) -> list[Node]:
    """Splits a place whose files name several hosts or ranks. A file that names none goes by its own name."""
    own = names.host(place.host) if place.host and not is_default_name(place.host) else None
    hosts = {names.host(text.host) for text in place.texts if text.host} | ({own} if own else set())
    if len(hosts) < 2 and not any(text.label and not text.host for text in place.texts):
        return [replace(place, host=hosts.pop().name if hosts else None)]
    by_short_name = {host.name.partition(".")[0].lower(): host for host in hosts if not host.has_namesake}
    texts_of: defaultdict[Host | str | None, list[Text]] = defaultdict(list, {own: []} if place.frames else {})
    for text in place.texts:
        source = names.host(text.host) if text.host else text.label or _host_in_file_name(text, by_short_name)
        texts_of[source or own or (next(iter(hosts)) if len(hosts) == 1 else None)].append(text)
    rest = replace(place, texts=texts_of.pop(own, []), host=own.name if own else None)
    others = [
        Node(source.name, texts=some, host=source.name)
        if isinstance(source, Host)
        else Node(str(source), texts=some, label=source)
        for source, some in texts_of.items()
    ]
    if NcclLog.kind in rest.kinds:  # whether the job's hosts have RDMA is shown by any of them
        rest.texts += [text for node in others for text in node.texts if set(dict(text.readings)) == {Ibstat.kind}][:1]
    return [rest, *others] if rest.texts or rest.frames else others


def _host_in_file_name(text: Text, by_short_name: dict[str, Host]) -> Host | None:
    """Returns the host whose name is a part of the file's, as in `dmesg-gpu-17.txt`."""
    words = re.split(r"([\W_])", text.name.rpartition("/")[2].lower())[:64]
    parts = (
        "".join(words[first : last + 1]) for first in range(0, len(words), 2) for last in range(first, len(words), 2)
    )
    longest = max((part for part in parts if part in by_short_name), key=len, default=None)
    return by_short_name[longest] if longest else None
