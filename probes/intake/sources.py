"""Sorts the lines of a file by the host, rank or pod that wrote them."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from stallwatch.probes.files.host_names import Host, HostNames, is_default_name
from stallwatch.probes.intake.headings import ELSEWHERE
from stallwatch.probes.intake.lines import Lines

MAX_SOURCES = 20_000

_Path = tuple[Host | str, ...]
"""The labels of a line, the outermost first."""


@dataclass(eq=False)
class Source:
    path: _Path = ()


class Sources:
    """In the file of one source, lines with no label are that source's too. Among several, they are nobody's."""

    def __init__(self) -> None:
        self._hosts = HostNames()
        self._all = [Source()]
        self._by_path: dict[_Path, Source] = {(): self._all[0]}
        """With each start of a path, for the source that was last seen under it."""
        self.are_too_many = False

    def split(self, lines: Lines) -> Iterator[tuple[Source, Lines]]:
        columns = [labels.names for labels in lines.labels]
        if all(names.count(names[0]) == len(names) for names in columns):
            runs = [(tuple(names[0] for names in columns), len(lines.numbers))]
        else:
            runs = [(names, len(list(run))) for names, run in groupby(zip(*columns, strict=True))]
        paths = self._paths(lines, [names for names, _ in runs])
        rows_of, at = defaultdict[Source | None, list[range]](list), 0
        are_several = len(self._all) > 1 or len(set(filter(None, paths.values()))) > 1
        for names, length in runs:
            end = own_end = at + length
            if are_several and not paths[names]:  # only blank and indented lines go on with the last source
                own_end = next((row for row in range(at, end) if lines.rows[row][:1].strip()), end)
            for path, rows_in_run in ((paths[names], range(at, own_end)), ((ELSEWHERE,), range(own_end, end))):
                if rows_in_run:
                    rows_of[self._source(path)].append(rows_in_run)
            at = end
        self.are_too_many |= None in rows_of
        for source, ranges in rows_of.items():
            if source and len(rows_of) == 1:
                yield source, lines
            elif source:
                origins, last = [at for some in ranges for at in some], len(lines.rows) - 1
                rows = [lines.rows[at] for at in origins]
                ending = [] if origins[-1] == last else [""]
                yield source, lines.rearranged(origins + [last] * len(ending), rows + ending)

    def _paths(self, lines: Lines, labels: list[tuple[str | None, ...]]) -> dict[tuple[str | None, ...], _Path]:
        kinds = [column.are_hosts for column in lines.labels]
        named = {
            names: [(name, is_host and name != ELSEWHERE) for name, is_host in zip(names, kinds, strict=True) if name]
            for names in dict.fromkeys(labels)
        }
        hosts: dict[str, Host] = {}
        for name, is_host in (label for some in named.values() for label in some):
            if is_host and not is_default_name(name) and not self.are_too_many:
                hosts[name] = self._hosts.host(name)
        # In one host's log, `localhost` is that host before it has learnt its name. Among several it is another.
        is_one_host = len(self._hosts) < 2
        return {
            names: tuple(
                hosts.get(name, name) if is_host else name
                for name, is_host in some
                if not (is_host and is_default_name(name) and (is_one_host or len(some) > 1))
            )
            for names, some in named.items()
        }

    def _source(self, path: _Path) -> Source | None:
        if (source := self._by_path.get(path)) is None:
            known = next(path[:end] for end in range(len(path), -1, -1) if path[:end] in self._by_path)
            if (source := self._by_path[known]).path != known:
                if len(self._all) >= MAX_SOURCES:
                    return None
                self._all.append(source := Source())
            source.path = path
        for end in range(len(path) + 1):
            self._by_path[path[:end]] = source
        return source

    def names(self) -> dict[Source, tuple[str | None, str | None]]:
        """Returns the host of each source, and its label if that is not a host.

        The innermost host is the one that wrote the line, unless several machines go by that name.
        """
        hosts = {source: [one for one in source.path if isinstance(one, Host)] for source in self._all}
        machines = Counter(some[-1] for some in set(map(tuple, hosts.values())) if len(some) > 1)
        names = {}
        for source, some in hosts.items():
            host = some[0 if machines[some[-1]] > 1 else -1].name if some else None
            labels = (f"task {one}" if one.isdecimal() else one for one in source.path if isinstance(one, str))
            names[source] = host, " ".join(label for label in labels if label != ELSEWHERE) or None
        return names
