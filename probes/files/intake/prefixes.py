"""Removes what launchers, loggers, pagers and mail put before each line, and keeps the hosts and times in it.

A prefix is found by example: it is what stands before the place where a reader knows that a program's own line begins.
So `rx_packets: 5` is never taken for the output of a host named rx_packets.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

from stallwatch.probes.files.intake.lines import Lines
from stallwatch.probes.files.log_times import MONTH, WEEKDAY

MAX_PREFIX_CHARS = 300


class Example(NamedTuple):
    """Holds a line that a reader recognizes, from which a prefix can be inferred."""

    line: str
    start: int
    """Where the program's own text begins."""
    before: Sequence[str]
    after: Sequence[str]
    """The lines around it that are not blank."""
    may_be_torn: bool = False
    """What stands before the program's text may be the start of another program's line."""


@dataclass(frozen=True)
class Prefix:
    """Matches and removes one kind of prefix.

    Its pattern may have the groups `host`, `source` (a rank, a pod or a file), `time` and `unknown` (any other text
    that could tell one machine from another).
    """

    pattern: str
    indented: bool = True
    """Blanks may stand before it."""

    @cached_property
    def regex(self) -> re.Pattern[str]:
        blanks = r"[ \t]{0,80}" if self.indented else ""
        return re.compile(f"{blanks}(?:{self.pattern})", re.MULTILINE)

    @cached_property
    def _line_breaks(self) -> re.Pattern[str]:
        return re.compile(rf"\n(?:{self.regex.pattern}|)", re.MULTILINE)

    @property
    def splits_lines(self) -> bool:
        """Whether it marks the pieces of a long line, with the group `partial`."""
        return "partial" in self.regex.groupindex

    def __call__(self, lines: Lines) -> Lines:
        parts, stride = self._line_breaks.split(f"\n{lines.text}"), self.regex.groups + 1
        groups = {name: parts[index::stride] for name, index in self.regex.groupindex.items()}
        rows = parts[stride::stride]
        lines = replace(lines, text="\n".join(rows))
        if "time" in groups:
            lines = lines.with_times(groups["time"])
        if "unknown" in groups:
            lines = lines.with_unknown_prefixes(groups["unknown"])
        if "host" in groups or "source" in groups:
            lines = lines.with_labels("host" in groups, groups.get("host") or groups["source"])
        return lines.joined(rows, list(map(bool, groups["partial"]))) if any(groups.get("partial", ())) else lines


class Syslog(Prefix):
    """Removes the header of syslog and `journalctl`. The tag `kernel:` stays, since it identifies the kind of log."""

    def __call__(self, lines: Lines) -> Lines:
        # One host's kernel log can be very long, and its reader needs nothing removed.
        first, rows = self.regex.match(lines.text), len(lines.numbers)
        is_alone = not (lines.labels or lines.times or lines.numbers[0] == 1) and lines.text.endswith("\n")
        if first and is_alone and lines.text.count(f" {first['host']} kernel: ") == rows - 1:
            return replace(lines.with_labels(True, [first["host"]] * rows), has_syslog_headers=True)
        return _without_other_headers(super().__call__(lines))


def _without_other_headers(lines: Lines) -> Lines:
    """Removes the headers of the kernel's lines that have another format than the log's first, as on a log server."""
    if lines.labels[-1].names.count(None) <= lines.text.endswith("\n"):
        return lines
    hosts = list(lines.labels[-1].names)
    rows, times = lines.rows.copy(), list[str | None]([None] * len(hosts))
    for at in (at for at, host in enumerate(hosts) if host is None and " kernel" in rows[at]):
        header = next(filter(None, (kind.regex.match(rows[at]) for kind in _SYSLOGS)), None)
        if header and rows[at].startswith("kernel", header.end()):
            hosts[at], times[at], rows[at] = header["host"], header["time"], rows[at][header.end() :]
    if not any(times):
        return lines
    return replace(lines, text="\n".join(rows), labels=lines.labels[:-1]).with_labels(True, hosts).with_times(times)


_CLOCK = r"\d\d:\d\d:\d{2,9}(?:[.,]\d{1,9})?"
_ISO_TIME = rf"\d{{4}}[-/]\d\d[-/]\d\d[T ]{_CLOCK}(?:Z| ?[+-]\d\d:?\d\d| UTC)?"
_WALL_TIMES = (
    _ISO_TIME,
    rf"{WEEKDAY} \d{{4}}-\d\d-\d\d {_CLOCK} [A-Z+-][A-Z\d]{{1,4}}",
    # `journalctl` names the month in the user's language.
    rf"(?:{WEEKDAY} )?(?:[^\W\d]{{3,5}}\.?|\d\d?\u6708) +\d\d? (?:\d{{4}} )?{_CLOCK}(?: 20\d\d\b)?",
    r"1\d{9}\.\d{3,9}",
)
_UPTIME = r"\[ *\d+\.\d{6}(?: <[ \d.]+>)? ?\]"
_LEVEL = "(?:trace|debug|info|notice|warn|warning|error|fatal|critical)"
_NO_HOST = rf"(?!(?i:{_LEVEL}|kernel|nvrm|stdout|stderr|dmesg|output|note|log|message|srun|slurmstepd)[: \]])"
_NAME = r"[A-Za-z0-9][\w.-]{0,252}"
_IPV6 = r"[0-9a-f]{0,4}(?::[0-9a-f]{0,4}){1,6}:[0-9a-f]{1,4}"
# syslog-ng may put the name of its source before the host's, and the sender's address after it.
_SENDER = rf"(?:\w{{1,32}}@)?(?P<host>{_NAME}|(?=\S* kernel:){_IPV6})(?P<unknown>/[\d.]+)?"
# A name or an address, or a set of them such as gpu[01-04,07].
_HOSTS = r"(?:[A-Za-z]|\d{1,3}\.\d{1,3}\.\d)(?:[\w.,-]|\[[\d,-]{1,2000}\]){0,252}"
_NO_HEX_ROW = r"(?!(?: [0-9a-f]{2}){16})"
_FACILITY = r"(?:<?[a-z\d]{3,8}\.(?:emerg|alert|crit|err|warn|warning|notice|info|debug)>? )?"
_TAG = r"(?:(?=kernel:)|[\w./@()-]{1,64}(?:\[\d+\])?:(?: |$))"

_SYSLOGS = (
    *(
        Syslog(rf"(?:<\d+>)?(?P<time>{time}) {_FACILITY}{_NO_HOST}{_SENDER} {_FACILITY}{_TAG}")
        for time in (*_WALL_TIMES, _UPTIME)
    ),
    # RFC 5424
    Syslog(rf"(?:<\d+>)?1 (?P<time>{_ISO_TIME}) (?P<host>{_NAME}) (?:(?=kernel )|\S+ \S+ \S+ (?:-|(?:\[.*?\])+) ?)"),
)
# The first leaves `rx_packets: 5` and `State: Active` alone, in other output that the same file may hold.
_PDSHS = tuple(
    Prefix(rf"{letters}{_NO_HOST}(?P<host>{_HOSTS}):{_NO_HEX_ROW}(?: |$)", indented=False)
    for letters in (r"(?=[a-z\d.,\[\]-]{1,2000}:)", "")
)
_SRUN = Prefix(rf"(?P<source>\d{{1,7}}):{_NO_HEX_ROW}(?: |$)")
# Of `grep -n`, `cat -n`, and `less -N` or `cat -n` with its tab expanded.
_LINE_NUMBERS = tuple(
    Prefix(rf"(?!\d\d:[01][0-9a-f]\.[0-7] |\d{{4}}-\d\d-\d\d)([1-9]\d{{0,8}}){mark}")
    for mark in (f"[:-]{_NO_HEX_ROW}", r"(?:\t|$)", r"(?: {1,2}|$)")
)
_CRI = Prefix(rf"(?P<time>{_ISO_TIME}) std(?:out|err) (?:F|(?P<partial>P))(?: |$)")
_LOGFMT_FIELD = r'[\w.@]{1,32}=(?:"[^"\n]{0,100}"|[^\s"]{0,100})'
_OTHERS = (
    Prefix(r"> ?"),
    *(Prefix(rf"(?:<\d+>)?\[?(?P<time>{time})\]?:?(?:[ \t]|$|(?=\[))") for time in (*_WALL_TIMES, _CLOCK)),
    Prefix(r"\[[\w@.-]{1,100},(?P<source>\d+)\](?:\[[\w.:-]+\])?<std(?:out|err)>:"),  # mpirun --tag-output
    Prefix(r"\[(?P<source>\d{1,7})\]<std(?:out|err)>:"),  # horovodrun
    Prefix(rf"\[{_NO_HOST}(?P<source>[A-Za-z][\w./ -]{{0,400}}|\d{{1,7}})\]:? ?"),  # torchrun, kubectl, MPICH
    Prefix(r"\((?P<source>[^()\n]{0,100}pid=\d+[^()\n]{0,60})\) ?"),  # Ray
    Prefix(rf"{_NO_HOST}(?P<source>[A-Za-z][\w.-]{{0,100}}) +\|(?: |$)"),  # docker compose
    Prefix(rf"(?P<unknown>[^\t\n]{{1,100}}\t[^\t\n]{{1,100}})\t(?={_ISO_TIME})"),  # gh run view --log
    Prefix(rf'(?P<unknown>(?:{_LOGFMT_FIELD} ){{0,8}}?)(?:host|hostname|node)="?(?P<host>(?!\d+\b[^.]){_NAME})"? '),
    Prefix(r"(?P<host>[a-z][a-z.-]{0,63}\d[a-z\d.-]{0,190})(?:\t| {2,8}|$)"),  # parallel --tag
    Prefix(
        r"(?P<source>(?:[\w.-]{0,99}/){1,20}[\w.-]{1,99}|[\w.-]{1,99}\.(?:log|txt|out|err)[\w.-]{0,20}):"
    ),  # grep -H
    *_PDSHS,
)
# Where a prefix of an unknown kind is followed by a host's name, a task's number or a rank.
_INNER_LABEL = re.compile(r"\s+(?=(?:[a-z][a-z-]*\d[\w.-]*|\d+):(?:\s|$))|(?<=\S)\s*(?=\[(?:rank|default)\d)")


def has_log_header(row: str) -> bool:
    """Returns whether the row begins with syslog's header or the kernel's uptime."""
    return bool(re.match(_UPTIME, row)) or any(kind.regex.match(row) for kind in _SYSLOGS)


def _counts_lines(prefix: Prefix, example: Example) -> bool:
    """Returns whether the numbers before the lines rise, as line numbers do and tasks' numbers seldom do."""
    matches = map(prefix.regex.match, (*example.before, example.line, *example.after))
    numbers = [int(match[1]) for match in matches if match]
    has_task_0 = any(re.match(r" *0: ", line) for line in (*example.before, *example.after))
    is_srun = (has_task_0 or (len(numbers) < 3 and numbers != [1, 2])) and _SRUN.regex.match(example.line)
    steps = [other - one for one, other in pairwise(numbers)]
    # Only grep leaves lines out. The first column of a table may rise too.
    is_complete = prefix is _LINE_NUMBERS[0] or 2 * steps.count(1) >= len(steps)
    return not is_srun and is_complete and all(step > 0 for step in steps)


def _is_repeated(prefix: Prefix, example: Example) -> bool:
    """Returns whether a line next to the example has the prefix too, or there is no such line."""
    neighbours = (*example.before[-1:], *example.after[:1])
    return not neighbours or any(map(prefix.regex.match, neighbours))


def _prefix_like(text: str) -> Prefix:
    """Returns a prefix that is like this text, but for its numbers, dates and log level."""
    pattern = re.sub(r"(?:\\[ \t])*\d+", r"[ \\t]{0,9}\\d{1,20}", re.escape(text))
    for names in (MONTH, WEEKDAY):
        pattern = re.sub(names, names, pattern)
    pattern = re.sub(rf"\b{_LEVEL.upper()}\b(?:\\ )*", f"{_LEVEL.upper()} *", pattern)
    return Prefix(f"(?P<unknown>{pattern}) ?")


def _candidates(example: Example) -> Iterator[Prefix]:
    """Yields the prefixes that fit the example, the likeliest first."""
    line, text = example.line, example.line[: example.start]

    def fits(prefix: Prefix) -> bool:
        match = prefix.regex.match(line)
        return match is not None and len(match[0].rstrip()) <= len(text)

    if _CRI.regex.match(line):
        yield _CRI
    yield from filter(fits, (*_SYSLOGS, *_OTHERS))
    numbers = filter(fits, _LINE_NUMBERS)
    yield from (one for one in numbers if _counts_lines(one, example) and _is_repeated(one, example))
    if fits(_SRUN):
        yield _SRUN
    if text.isspace():
        yield Prefix(re.escape(text), indented=False)
    # Words alone may be the start of the line itself, such as half of a program's name.
    elif re.search(r"[^\w\s]", text) and not example.may_be_torn:
        unknown = _prefix_like(_INNER_LABEL.split(text.strip())[0])
        if _is_repeated(unknown, example):
            yield unknown


def find_prefix(examples: Sequence[Example]) -> Prefix | None:
    """Returns the outermost prefix of the first example that has one."""
    prefixed = (example for example in examples if 0 < example.start <= MAX_PREFIX_CHARS)
    return next((prefix for example in prefixed for prefix in _candidates(example)), None)
