"""Sorts the lines of a file by the host, rank or pod that wrote them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from stallwatch.probes.files.host_names import Host, HostNames, is_default_name
from stallwatch.probes.files.intake.headings import ELSEWHERE
from stallwatch.probes.files.intake.lines import Lines

MAX_SOURCES = 20_000

_Path = tuple[Host | str, ...]
"""The labels of a line, the outermost first."""


_OWN_MESSAGE = r".{0,200}(?:\d\.\d{6}\]|\d:\d\d:\d\d|Xid \(|NVRM: [A-Zl]|Linux version)"
_IS_OWN_MESSAGE = re.compile(_OWN_MESSAGE)
# The further lines of a long message are indented, or go on with the driver's sentence.
_CONTINUATION = re.compile(rf"[ \t]+(?=\S)(?!{_OWN_MESSAGE})|NVRM: [^A-Zl]")


@dataclass(eq=False)
class Source:
    """Identifies one writer of lines in a file by the labels on them."""

    path: _Path = ()

    @property
    def names_host(self) -> bool:
        return any(isinstance(one, Host) and not is_default_name(one.name) for one in self.path)


def _end_of_own_rows(path: _Path, rows: Sequence[str], start: int, end: int) -> int:
    """Returns the end of those rows with no label that stay with the labelled row before `start`."""
    if isinstance(path[-1], Host) and is_default_name(path[-1].name):
        # Several machines may have that name, so its reader has to see the headings between their logs.
        return next((at for at in range(start, end) if _IS_OWN_MESSAGE.match(rows[at])), end)
    start = next((at for at in range(start, end) if not _CONTINUATION.match(rows[at])), end)
    return next((at for at in range(start, end) if rows[at].strip()), end)


class Sources:
    """Splits a file's lines by their labels. Lines with none are a source of their own, as their writer is unknown."""

    def __init__(self) -> None:
        self._hosts = HostNames()
        self._by_path: dict[_Path, Source] = {}
        self._last_path: _Path = ()
        self.are_too_many = False

    def split(self, lines: Lines) -> Iterator[tuple[Source, Lines]]:
        """Yields each source that wrote some of these lines, with its own lines."""
        columns = [labels.names for labels in lines.labels]
        if all(names.count(names[0]) == len(names) for names in columns):
            runs = [(tuple(names[0] for names in columns), len(lines.numbers))]
        else:
            runs = [(names, len(list(run))) for names, run in groupby(zip(*columns, strict=True))]
        paths = self._paths(lines, [names for names, _ in runs])
        rows_of, at = defaultdict[Source | None, list[range]](list), 0
        for names, length in runs:
            path, end = paths[names], at + length
            has_lost_labels = len(path) < len(self._last_path) and path == self._last_path[: len(path)]
            own_start = _end_of_own_rows(self._last_path, lines.rows, at, end) if has_lost_labels else at
            if own_start > at:
                rows_of[self._source(self._last_path)].append(range(at, own_start))
            if own_start < end:
                rows_of[self._source(path)].append(range(own_start, end))
                self._last_path = path
            at = end
        self.are_too_many |= None in rows_of
        for source, ranges in rows_of.items():
            if source and len(rows_of) == 1:
                yield source, lines
            elif source:
                origins, last = [at for some in ranges for at in some], len(lines.rows) - 1
                rows = [lines.rows[at] for at in origins]
                if origins[-1] != last:  # end its last line
                    origins, rows = [*origins, last], [*rows, ""]
                yield source, lines.rearranged(origins, rows)

    def _paths(self, lines: Lines, labels: list[tuple[str | None, ...]]) -> dict[tuple[str | None, ...], _Path]:
        kinds = [column.are_hosts for column in lines.labels]
        return {names: self._path(zip(names, kinds, strict=True)) for names in dict.fromkeys(labels)}

    def _path(self, labels: Iterable[tuple[str | None, bool]]) -> _Path:
        path: list[Host | str] = []
        for name, is_host in labels:
            if not name:
                continue
            if not is_host or name == ELSEWHERE or self.are_too_many:
                path.append(name)
            # Under a label that names the host, `localhost` is that host.
            elif not (is_default_name(name) and any(isinstance(one, Host) for one in path)):
                path.append(self._hosts.host(name))
        return tuple(dict.fromkeys(path))

    def _source(self, path: _Path) -> Source | None:
        if path not in self._by_path and len(self._by_path) < MAX_SOURCES:
            self._by_path[path] = Source(path)
        return self._by_path.get(path)

    def names(self) -> dict[Source, tuple[str | None, str | None]]:
        """Returns the host of each source, and among several sources its label, if that is not a host.

        The innermost host is the one that wrote the line, unless several machines go by that name.
        """
        hosts = {source: [one for one in source.path if isinstance(one, Host)] for source in self._by_path.values()}
        machines = Counter(some[-1] for some in set(map(tuple, hosts.values())) if len(some) > 1)
        are_several = len(self._by_path.keys() - {()}) > 1
        names = {}
        for source, some in hosts.items():
            host = some[0 if machines[some[-1]] > 1 else -1].name if some else None
            labels = (f"task {one}" if one.isdecimal() else one for one in source.path if isinstance(one, str))
            label = " ".join(label for label in labels if label != ELSEWHERE)
            names[source] = host, label if label and are_several else None
        return names
