"""Labels lines with the host that a heading above them names: of `clush -b`, dshbak, Ansible, pssh, or a prompt."""

import re

from stallwatch.probes.files.intake.lines import Lines

_HOSTS = r"[A-Za-z0-9][\w.,\[\]-]{0,2000}"
_COMMAND = (
    r"(?:sudo )?(?:dmesg|journalctl|lspci|nvidia-smi|ethtool|ibstat|turbostat|smartctl|nvme|cat /proc/"
    r"|dcgmi|amd-smi|rocm-smi|perfquery|ibv_devinfo)"
)
_SHOWS_ANY_FILE = r"(?:z?cat|tail|head|less|z?grep)(?![^\n]{0,200} /(?:proc/|sys/|var/log/(?:kern|syslog|messages)))"
_HEADING = re.compile(
    r"\n[ \t]{0,80}(?:"
    rf"-{{15,16}}\n[ \t]*(?=[\w.-]*[\d\[]|[a-z][\w.,-]* ?[(\n])({_HOSTS})(?: \(\d+\))?\n[ \t]*-{{15,16}}(?=\n)"
    rf"|({_HOSTS}) \| (?:CHANGED|SUCCESS|FAILED) \| rc=\d+ >>"
    rf"|\[\d+\] \d\d:\d\d:\d\d \[(?:SUCCESS|FAILURE)\] (?:\w+@)?({_HOSTS})"
    r"|uname: Linux ([\w.-]{1,253}) "  # in nvidia-bug-report.log
    # A prompt names the host only before a command that looks at that host, and not in a container.
    r"|(?:\([\w.-]{1,40}\) )?\[?[\w.-]{1,32}@(?:"
    rf"(?![0-9a-f]{{12}}\b)([\w.-]{{1,253}})[: ][^\n$#]{{0,200}}[$#] {_COMMAND}"
    r"|[\w.-]{1,253}[: ][^\n$#]{0,200}[$#] (?:sudo )?"
    rf"(?:ssh|pdsh|clush|srun|kubectl|ansible|pssh|salt|for|exit|{_SHOWS_ANY_FILE})\b))"
)
# The label of what follows a command that was run somewhere else, or that shows a file which may be another host's.
ELSEWHERE = "?"


class Headings:
    """Labels each line with the host in the latest heading, which may be in an earlier piece of the file."""

    def __init__(self) -> None:
        self._host: str | None = None

    @staticmethod
    def are_in(lines: Lines) -> bool:
        return any(heading.lastindex for heading in _HEADING.finditer(f"\n{lines.text}"))

    def remove(self, lines: Lines) -> Lines:
        text, offset, hosts = f"\n{lines.text}", 0, list[str | None]()
        for heading in _HEADING.finditer(text):
            hosts += [self._host] * text.count("\n", offset, heading.start())
            offset, self._host = heading.start(), heading[heading.lastindex] if heading.lastindex else ELSEWHERE
        return lines.with_labels(True, hosts + [self._host] * text.count("\n", offset))
