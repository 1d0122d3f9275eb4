"""Finds the messages of the kernel's signatures in a log, and keeps a bounded tally of each fault."""

import math
import re
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from stallwatch.probes.files.log_times import is_later, time_of
from stallwatch.probes.files.reader import MAX_LINE_CHARS, Block
from stallwatch.probes.files.system.bouts import Bouts
from stallwatch.probes.files.system.kernel_reports import Message, message_at, values_of
from stallwatch.probes.files.system.restarts import Restarts
from stallwatch.samples.matches import Match
from stallwatch.signatures.kernel.signature import HOUR_S, KernelSignature
from stallwatch.signatures.kernel.table import SIGNATURES

WORDS = tuple(dict.fromkeys(word for one in SIGNATURES for word in one.words))
# For each signature. With more, those in the middle of the log give way.
MAX_SUBJECTS = 32
MAX_STARTS = 1024
MAX_TEXT = 240
RESTARTED = "the node has restarted since"
_UPTIME = re.compile(r"\[ {0,5}(\d{1,9}\.\d{6}) ?\]|^\d+,\d+,(\d{1,18}),")
_RECORD = re.compile(r"^\d+,\d+,(\d{1,18}),", re.MULTILINE)
_LIVE = tuple(one for one in SIGNATURES if one.live_s)
# An older record can neither be reported, nor count towards a later one's `min_count`.
_LIVE_S = HOUR_S + max(one.live_s for one in _LIVE)
_BY_ID = {one.id: one for one in SIGNATURES}


class _Key(NamedTuple):
    signature: str
    subject: str
    pid: str = ""


class _Clock(NamedTuple):
    """Holds the times that a line has."""

    uptime_s: float | None
    wall: int | None

    @property
    def seconds(self) -> float | None:
        return self.wall if self.uptime_s is None else self.uptime_s


@dataclass
class _Tally:
    first: Match
    recent: deque[float | None]
    """The times of the latest messages that count for `min_count`."""
    count: int = 0
    last: _Clock | None = None
    """When it last had enough messages to count."""
    has_ended: bool = False
    is_of_earlier_boot: bool = False
    bouts: Bouts = field(default_factory=Bouts)


def _clock(prefix: str) -> _Clock:
    found = _UPTIME.search(prefix)
    return _Clock((float(found[1]) if found[1] else int(found[2]) / 1e6) if found else None, time_of(prefix))


def _next_record_us(text: str, offset: int) -> float:
    """Returns the uptime of the first record of `/dev/kmsg` that ends after this offset."""
    found = _RECORD.search(text, text.rfind("\n", 0, offset) + 1)
    return int(found[1]) if found else math.inf


def _of_card(key: _Key) -> _Key:
    """Returns the key without its PCI function, since the ports of one card start together."""
    return _Key(key.signature, re.sub(r"\.[0-7]$", "", key.subject))


def _subject(signature: KernelSignature, values: dict[str, str]) -> str:
    return signature.subject.format_map(defaultdict(str, values))


def ended(match: Match, why: str) -> Match:
    """Returns the match of a fault that is over."""
    return replace(match, since=why) if _BY_ID[match.signature].ends_jobs else replace(match, over=why)


class KernelSignatures:
    """Tallies the messages of one log. A live one has only the live signatures, and no text beyond their patterns."""

    def __init__(
        self, restarts: Restarts, cite: Callable[[re.Match[str]], str], *, live: bool, uptime_s: float
    ) -> None:
        self.changes = 0
        self.left_out = 0
        """How many subjects it has dropped, since their signature had more than are kept."""
        self.boot_time: int | None = None
        self._restarts, self._cite, self._live = restarts, cite, live
        self._signatures = _LIVE if live else SIGNATURES
        self._since_us = 1e6 * (uptime_s - _LIVE_S)
        self._tallies: defaultdict[str, dict[_Key, _Tally]] = defaultdict(dict)
        self._begun: dict[_Key, float | None] = {}
        self._endings: dict[_Key, int] = {}
        """The time of each subject's latest ending, for a log that comes newest first."""

    def read(self, block: Block, start: int, end: int) -> None:
        """Reads a stretch of the block that holds no restart."""
        text = block.text
        if self._since_us > 0:
            start = bisect_left(range(end), self._since_us, start, key=partial(_next_record_us, text))
        for (line_start, line_end), signatures in sorted(self._lines(block, start, end).items()):
            for signature in signatures:
                if match := signature.regex.search(text, line_start, line_end):
                    self.changes += 1
                    if message := message_at(signature, match):
                        self._note(block, match, message)
                elif match := signature.end_regex.search(text, line_start, line_end):
                    self._note_ending(signature, match, _clock(block.dated(match.start())))
                elif (match := signature.begin_regex.search(text, line_start, line_end)) and (
                    len(self._begun) < MAX_STARTS
                ):
                    key = _Key(signature.id, _subject(signature, values_of(match)))
                    self._begun[_of_card(key)] = _clock(block.dated(match.start())).seconds

    def _lines(self, block: Block, start: int, end: int) -> dict[tuple[int, int], list[KernelSignature]]:
        """Returns the start and end of each line that holds a signature's words, with those signatures."""
        text = block.text
        lines: defaultdict[tuple[int, int], list[KernelSignature]] = defaultdict(list)
        for signature in self._signatures:
            for word in signature.words if self._live else filter(block.has, signature.words):
                at = text.find(word, start, end)
                while at >= 0:
                    least, most = max(start, at - MAX_LINE_CHARS), min(end, at + MAX_LINE_CHARS)
                    line_end = text.find("\n", at, most)
                    line = text.rfind("\n", least, at) + 1 or least, most if line_end < 0 else line_end
                    if not lines[line] or lines[line][-1] is not signature:
                        lines[line].append(signature)
                    at = text.find(word, line[1], end)
        return lines

    def _note(self, block: Block, match: re.Match[str], message: Message) -> None:
        signature, values = message.signature, message.values
        key = _Key(signature.id, _subject(signature, values), values.get("pid", ""))
        clock = _clock(block.dated(match.start()))
        if (self._live and not signature.live_s) or self._is_settling(signature, key, clock):
            return
        tally = self._tallies[key.signature].get(key)
        if tally is None or (self._live and self._has_expired(tally, clock.uptime_s)):
            tally = self._new_tally(key, match, message)
        tally.count += 1
        tally.is_of_earlier_boot &= message.is_of_earlier_boot
        if clock.wall is not None:
            tally.bouts.add(clock.wall, lambda: self._cite(match))
        if _has_enough(signature, tally.recent, clock.seconds):
            if tally.last is None or not self._restarts.is_older(key, match.start()):
                tally.last, tally.has_ended = clock, is_later(self._endings.get(key), clock.wall)
            self._restarts.note_fault(key, match.start())

    def _is_settling(self, signature: KernelSignature, key: _Key, clock: _Clock) -> bool:
        """Returns whether the message came while the node or its device was starting."""
        if not signature.settle_s:
            return False
        ages = [clock.uptime_s]
        if clock.wall is not None and self.boot_time is not None:
            ages.append(clock.wall - self.boot_time)
        if _of_card(key) in self._begun:
            ages.append((clock.seconds or 0) - (self._begun[_of_card(key)] or 0))
        return any(age is not None and 0 <= age < signature.settle_s for age in ages)

    def _new_tally(self, key: _Key, match: re.Match[str], message: Message) -> _Tally:
        tallies = self._tallies[key.signature]
        if key not in tallies and len(tallies) >= MAX_SUBJECTS:
            self.left_out += 1
            self._restarts.forget(dropped := list(tallies)[1])
            del tallies[dropped]
        line = match[0] if self._live else match.string[match.start() : match.start() + MAX_TEXT].partition("\n")[0]
        first = Match(signature=key.signature, source=self._cite(match), text=line.strip(), values=message.values)
        recent = deque[float | None](maxlen=message.signature.min_count)
        tallies[key] = _Tally(first, recent, is_of_earlier_boot=message.is_of_earlier_boot)
        return tallies[key]

    def _note_ending(self, signature: KernelSignature, match: re.Match[str], clock: _Clock) -> None:
        key = _Key(signature.id, _subject(signature, values_of(match)))
        self.changes += 1
        if clock.wall is not None and (key in self._endings or len(self._endings) < MAX_STARTS):
            self._endings[key] = max(clock.wall, self._endings.get(key, 0))
        if (tally := self._tallies[signature.id].get(key)) and not self._restarts.is_older(key, match.start()):
            tally.has_ended = True
            tally.recent.clear()

    @staticmethod
    def _has_expired(tally: _Tally, uptime_s: float | None) -> bool:
        last_s = tally.last.uptime_s if tally.last else None
        return None not in (last_s, uptime_s) and (uptime_s or 0) - (last_s or 0) > _BY_ID[tally.first.signature].live_s

    def _counting(self) -> Iterator[tuple[_Key, _Tally]]:
        return ((key, tally) for tallies in self._tallies.values() for key, tally in tallies.items() if tally.last)

    def matches(self, uptime_s: float | None) -> tuple[Match, ...]:
        """Returns the faults so far. With `uptime_s`, those that have had no message for long are left out."""
        found = []
        for key, tally in self._counting():
            match = replace(tally.first, count=tally.count)
            if tally.is_of_earlier_boot:
                match = replace(match, over="it is the record of an earlier boot")
            elif self._restarts.have_followed(key, only_boots=True):
                match = ended(match, RESTARTED)
            elif tally.has_ended:
                match = ended(match, _BY_ID[key.signature].ending)
            if not self._has_expired(tally, uptime_s):
                found.append(match)
        return tuple(found)

    def moments(self) -> dict[str, list[tuple[int, str]]]:
        """Returns the starts of each fault's bouts, by the source of its match."""
        return {tally.first.source: starts for _, tally in self._counting() if (starts := tally.bouts.starts())}

    def latest_times(self) -> dict[str, int | None]:
        """Returns the time of each fault's latest message, by the source of its match."""
        return {tally.first.source: tally.last.wall for _, tally in self._counting() if tally.last}


def _has_enough(signature: KernelSignature, recent: deque[float | None], now: float | None) -> bool:
    """Adds a message to the recent ones, and returns whether there are `min_count` within an hour."""
    if signature.min_count == 1:
        return True
    gaps = [abs(now - then) for then in recent if then is not None] if now is not None else []
    if gaps and min(gaps) < signature.apart_s:
        return False
    recent.append(now)
    return len(recent) == signature.min_count and max(gaps[1 - signature.min_count :], default=0) <= HOUR_S
