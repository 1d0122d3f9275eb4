"""Parses `/proc/mdstat`, for the live probe and as a collected file, which gives a `Raid` sample."""

import re

from msgspec.structs import replace

from stallwatch.probes.devices.disk_names import whole_disk
from stallwatch.probes.files.reader import Block, CommandOutputReader, Hint, Reading
from stallwatch.samples import Raid, RaidArray

MAX_BODY = 1000
_ARRAY = re.compile(r"^[ \t]*(md\w*)[ \t]*:[ \t]*(active|inactive|broken)\b(.*)$", re.MULTILINE)
_MEMBER = re.compile(r"(?<!\S)(\S+)\[\d+\]((?:\(\w\))*)")
_LEVEL = re.compile(r"\b(raid\d+|linear|multipath|faulty)\b")
_NO_REDUNDANCY = ("raid0", "linear", "faulty")
_COUNTS = re.compile(r"\[(\d{1,9})/(\d{1,9})\]")
_ACTION = re.compile(r"\b(recover|resync|reshape|check|repair)y?\s*=\s*(?:(\d{1,3}(?:\.\d+)?)%|([A-Z]+))")
_FINISH = re.compile(r"finish=\s*(\d{1,9}(?:\.\d+)?)min")
_SPEED = re.compile(r"speed=\s*(\d{1,12})K/sec")


def parse_mdstat(text: str, source: str) -> list[RaidArray] | None:
    """Returns the running arrays, or None if the text is not mdstat, or too damaged to show that they are healthy."""
    heads = list(_ARRAY.finditer(text))
    if not heads:
        return [] if "unused devices" in text and " active " not in text else None
    arrays, lines, torn = [], Block(text), False
    for head, end in zip(heads, [*(head.start() for head in heads[1:]), len(text)], strict=True):
        if head[2] == "inactive":
            continue
        body = text[head.end() : min(end, head.end() + MAX_BODY)].partition("unused devices")[0]
        members = _MEMBER.findall(head[3])
        level, counts, action = _LEVEL.search(head[3]), _COUNTS.search(body), _ACTION.search(body)
        finish, speed = _FINISH.search(body), _SPEED.search(body)
        torn |= not counts and not (level and level[1] in _NO_REDUNDANCY)
        arrays.append(
            RaidArray(
                name=head[1],
                source=f"{source}:{lines.line_at(head.start())}",
                level=level[1] if level else "",
                action=action[1] if action else "idle",
                postponed=bool(action and action[3]),  # DELAYED, PENDING or REMOTE
                missing=max(0, int(counts[1]) - int(counts[2])) if counts else int(head[2] == "broken"),
                disks=tuple(sorted({whole_disk(name) for name, _ in members})),
                faulty=tuple(name for name, marks in members if "(F)" in marks),
                spares=tuple(name for name, marks in members if "(S)" in marks),
                done_share=float(action[2]) / 100 if action and action[2] else None,
                speed_kib_s=int(speed[1]) if speed else None,
                left_s=float(finish[1]) * 60 if finish else None,
            )
        )
    return None if torn and not any(one.missing or one.action != "idle" for one in arrays) else arrays


class Mdstat(CommandOutputReader):
    """Reads a copy of `/proc/mdstat`."""

    kind = "/proc/mdstat"
    command = "`cat /proc/mdstat`"
    source_of = Raid
    hint = Hint("list of arrays", r"/proc/mdstat", "it has to be whole")
    needs_live_check = True
    marks = ("Personalities :", " : active ")
    start = re.compile(r"Personalities :|\bmd\w*[ \t]*:[ \t]*(?:active|inactive|broken) [^\n]{0,200}\[\d")

    def parse(self) -> Reading | None:
        numbers, lines = zip(*self.lines(), strict=True)
        if (found := parse_mdstat("\n".join(lines), "")) is None:
            return Reading({"problem": "it is cut off or garbled"})
        arrays = [replace(one, source=self.cite(numbers[int(one.source[1:]) - 1])) for one in found]
        return Reading({"arrays": len(arrays)}, [Raid(source=self.name, arrays=tuple(arrays))])
