"""Reads one figure of a log with its unit: `1m10s`, `900µs`, `1,10 s`, `12 900` or `1.2M`.

All text is in lower case. Times come out in seconds, and rates per second.
"""

import re
from functools import cache
from typing import NamedTuple

_SECONDS_BY_SPELLING = {
    r"ns|nsecs?|nanos|nanosec(?:ond)?s?": 1e-9,
    r"[uµμ]s|[uµμ]secs?|micros|microsec(?:ond)?s?": 1e-6,
    r"ms|msecs?|millis|millisec(?:ond)?s?": 1e-3,
    r"s|secs?|seconds?": 1.0,
    r"m|mins?|minutes?": 60.0,
    r"h|hrs?|hours?": 3600.0,
    r"d|days?": 86400.0,
}
MULTIPLES = {"k": 1e3, "thousand": 1e3, "m": 1e6, "million": 1e6, "g": 1e9, "b": 1e9, "billion": 1e9}
_GROUP_MARKS = " _'\u2019\u00a0\u2009\u202f"

GAP = r"[ \t\u00a0\u2009\u202f]{0,2}"
LETTER = r"[^\W\d_]"
DIGITS = (
    rf"(?:\d{{1,3}}(?:[{_GROUP_MARKS}]\d{{3}}){{1,4}}(?![\d:/%])(?:[.,]\d{{1,40}})?"
    r"|\d{1,15}(?:[.,_]\d{1,40}){0,5}|\.\d{1,40})(?:e[+-]?\d\d?)?(?![\d:]|[.,_-]\d)"
)
TIME_UNIT = rf"(?:{'|'.join(_SECONDS_BY_SPELLING)})(?!{LETTER})"
MULTIPLE = r"(?:thousand|million|billion|[kmg])"
STEP = r"(?:step|iter(?:ation)?|it|batch)"
THINGS = r"(?:tok(?:ens)?|samples|im(?:ages|gs?)|seq(?:uence)?s?|examples|frames|words)"
PER = r"(?:[ _]?per[ _]?|[ \t]?/[ \t]?)"

_IS_KEY = r"[\"']?[ \t]*[:=]"
_HAS_VALUE = rf"{_IS_KEY}|[ \t]+\d"
_ENDS_FIELD = r"[ \t]*(?:$|[,;|)\]\"'])"
_DIGITS = re.compile(DIGITS)
_CLOCK = re.compile(r"(?:(\d{1,3}):)?(\d\d?):(\d\d(?:[.,]\d{1,9})?)(?![\d:])")
# In `0.25 min: 0.2` and `0.25 min 0.2 max 0.3`, min is the next key.
_TIME_UNIT = re.compile(rf"(?![ \t]+(?:min|[mhd])(?:{_IS_KEY}| [\d.]+,? (?:max|avg|mean)))({GAP}[(\[]?)({TIME_UNIT})")
_FURTHER_PART = re.compile(rf"(?:,? |, and | and )?({DIGITS}){GAP}({TIME_UNIT})")
_STEPS_PER_TIME = re.compile(rf"{GAP}({MULTIPLE})? ?{STEP}(?:e?s)?{PER}({TIME_UNIT})(?!{_HAS_VALUE})")
_TIME_PER_STEP = re.compile(rf"{GAP}{TIME_UNIT}{PER}{STEP}\b")
_PER_STEP = re.compile(rf"[)\]]?{PER}{STEP}\b")
_PER_DEVICE = re.compile(rf"{PER}(?:gpu|device|rank|node|chip)\b")
_MULTIPLE = re.compile(rf"(?:{GAP}({MULTIPLE})|(b)(?!/))(?:(?={THINGS})|(?!\w|{_IS_KEY}))")
_THINGS_PER_TIME = re.compile(rf"{GAP}({THINGS}|{STEP}(?:e?s)?)?{PER}({TIME_UNIT})(?!{_HAS_VALUE})")
_JOINED_WORD = re.compile(rf"(?:{LETTER}|\ufffd|\\[ux])[\w/]{{0,30}}")
# A word that stands apart is a unit if nothing follows it that could be its value, or if it looks like one.
_LOOSE_WORD = re.compile(
    rf"{GAP}((?:{LETTER}|\ufffd){{1,30}}(?={_ENDS_FIELD})"
    rf"|(?:(?:milli|mi[ck]ro|nano)?se[ckg][ou]nd|minut|stund|heure|hora){LETTER}{{0,4}}(?![\w/]|{_IS_KEY})"
    rf"|(?:\w{{1,20}}/(?:s|sec)|\w{{0,3}}(?:bps|flops?|iops))\b[\w/]{{0,20}}(?![\w/]|{_HAS_VALUE}))"
)
# A running mean or a spread, which may stand between a figure and its unit.
_MEAN_OR_SPREAD = re.compile(r" ?\( ?(?:± ?)?\d+\.\d+ ?\)|/\d+\.\d+(?![\d.])| ?(?:±|\+/?-) ?\d+(?:[.,]\d+)?")
# What may touch a figure or its unit: a blank, a separator, a bracket, a full stop, or a spelled-out line break.
_ENDS_FIGURE = re.compile(r"$|[\s,;|()\[\]{}<>&\x08\u2502\u3001\u3002\uff0c]|[.:!](?!\d)|\\[nrt]")
_ARITHMETIC = re.compile(
    rf"{GAP}(?:(?:[\u00d7\u00b7\u22c5*^]{{1,2}} ?|x ?(?=10)|e[+-]?)-?\d|[\u00bc-\u00be]|1/[234]\b)"
)
# After a figure with no unit: a sign, a word in brackets, or a word of another script, with no value of its own.
_LOOSE_MARK = re.compile(
    rf"{GAP}(?:[^\w\s,;|()\[\]{{}}<>.:!\\\x08\u2502-]{{1,3}}(?={_ENDS_FIELD})|['\u2032\u2033%](?=\s)"
    rf"|[(\[]{LETTER}{{1,30}}[)\]]|{LETTER}{{1,30}}\.(?:\s|$)"
    rf"|(?![a-z])(?:{LETTER}{{30}}|{LETTER}{{1,29}}(?!{LETTER}))(?!{_HAS_VALUE}))"
)
_WITH_POINT = re.compile(r"(?:[1-9]\d{0,2}(?:,\d{3})+|\d*)(?:\.\d+)?(?:e[+-]?\d+)?")


class Unreadable(ValueError):
    """Raised when a figure is garbled or ambiguous, or its unit is unknown."""


class Figure(NamedTuple):
    """Holds a figure as read with either decimal mark.

    `1,100` has two values, `1,10` has one, and `1100` the same twice.
    """

    with_point: float | None
    """Its value if a point is the decimal mark, and commas group digits."""
    with_comma: float | None
    """Its value if a comma is the decimal mark, and points group digits."""
    unit: str = ""
    """What the log gives it in, where that is more than a time or a count per time."""
    scale: float = 1.0
    """What the printed number was multiplied by."""
    is_unsure: bool = False
    """Its two values are about equally likely."""
    rest: str = ""
    """What follows the part of its text that was understood."""
    is_bare: bool = False
    """Neither it nor its key has a unit."""

    def times(self, factor: float) -> "Figure":
        if factor == 1:
            return self
        with_point, with_comma = (None if value is None else value * factor for value in self[:2])
        return self._replace(with_point=with_point, with_comma=with_comma, scale=self.scale * factor)

    def plus(self, amount: float) -> "Figure":
        with_point, with_comma = (None if value is None else value + amount for value in self[:2])
        return self._replace(with_point=with_point, with_comma=with_comma)

    def inverted(self) -> "Figure":
        with_point, with_comma = (1 / value if value else value for value in self[:2])
        return self._replace(with_point=with_point, with_comma=with_comma)


@cache
def seconds_in(unit: str) -> float:
    """Returns the length of a unit that `TIME_UNIT` has matched."""
    return next(seconds for spelling, seconds in _SECONDS_BY_SPELLING.items() if re.fullmatch(spelling, unit))


_WITHOUT_GROUP_MARKS, _SWAPPED_MARKS = str.maketrans("", "", _GROUP_MARKS), str.maketrans(".,", ",.")


def read_number(digits: str) -> Figure:
    """Reads what `DIGITS` has matched."""
    plain = digits.translate(_WITHOUT_GROUP_MARKS)
    with_point, with_comma = (
        float(text.replace(",", "")) if _WITH_POINT.fullmatch(text) else None
        for text in (plain, plain.translate(_SWAPPED_MARKS))
    )
    if with_point is None and with_comma is None:
        raise Unreadable(f"'{digits}' is not one number")
    return Figure(with_point, with_comma)


def unknown_unit(rest: str) -> str:
    """Returns the word at the start of `rest` if it seems to be the unit of the number before it, or else nothing."""
    if joined := _JOINED_WORD.match(rest):
        return joined[0]
    loose = _LOOSE_WORD.match(rest)
    return loose[1] if loose else ""


def refuse_unknown_ending(figure: Figure, before: str) -> None:
    """Raises `Unreadable` if something follows the figure that could change its meaning.

    `before` is the start of its line, which tells a closing quote from the sign for minutes or seconds.
    """
    rest = figure.rest
    if rest[:1] in ("'", '"') and before.count(rest[:1]) % 2 and not rest[1:2].isalnum():
        return
    if not _ENDS_FIGURE.match(rest) or _ARITHMETIC.match(rest) or (figure.is_bare and _LOOSE_MARK.match(rest)):
        raise Unreadable(f"'{rest.split()[0][:20]}' after the figure is not understood")


def _after_number(text: str, end: int) -> str:
    """Returns the text after a number, and after any running mean or spread that follows it."""
    extra = _MEAN_OR_SPREAD.match(text, end)
    return text[extra.end() if extra else end :]


def _with_unknown_unit(figure: Figure, rest: str) -> Figure:
    unit = unknown_unit(rest)
    return figure._replace(unit=unit, rest=rest.partition(unit)[2] if unit else rest, is_bare=not unit)


def read_time(text: str, key_unit: str | None = None) -> Figure | None:
    """Reads the time of a step at the start of `text`, or returns None if there is no number.

    `key_unit` is the unit that its key names. With none at all, it is seconds. An unknown one is left in `unit`.
    """
    if clock := _CLOCK.match(text):
        seconds = 3600 * int(clock[1] or 0) + 60 * int(clock[2]) + float(clock[3].replace(",", "."))
        return Figure(seconds, seconds, rest=text[clock.end() :], is_bare=True)
    if not (digits := _DIGITS.match(text)):
        return None
    figure, rest = read_number(digits[0]), _after_number(text, digits.end())
    is_unsure = "," in digits[0]
    if rate := _STEPS_PER_TIME.match(rest):
        per_s = figure.times(MULTIPLES.get(rate[1], 1.0) / seconds_in(rate[2]))
        return per_s.inverted()._replace(is_unsure=is_unsure, scale=1.0, rest=rest[rate.end() :])
    unit = _TIME_UNIT.match(rest)
    unit_s = seconds_in(unit[2] if unit else key_unit or "s")
    if " " in digits[0] and unit_s >= 1:
        raise Unreadable(f"'{digits[0]}' could be one number or two")
    figure = figure.times(unit_s)._replace(is_unsure=is_unsure and unit_s >= 1)
    if not unit:
        is_in_key = key_unit and not _JOINED_WORD.match(rest)
        return figure._replace(rest=rest) if is_in_key else _with_unknown_unit(figure, rest)
    end = unit.end()
    while (part := _FURTHER_PART.match(rest, end)) and seconds_in(part[2]) < unit_s:
        unit_s, number = seconds_in(part[2]), read_number(part[1])
        decimal = number.with_comma if "," in part[1] else number.with_point
        figure, end = figure.plus((decimal or 0.0) * unit_s), part.end()
    if rest[end : end + 1].isdecimal():
        raise Unreadable(f"the last part of '{text.split()[0]}' has no unit, or one that is out of order")
    per_step = _PER_STEP.match(rest, end)
    return figure._replace(rest=rest[per_step.end() if per_step else end :])


def read_rate(text: str) -> Figure | None:
    """Reads the throughput at the start of `text`, with a multiple such as k or M.

    Returns None if there is no number. What it counts, if the text says so, is left in `unit`.
    """
    if not (digits := _DIGITS.match(text)):
        return None
    figure, rest = read_number(digits[0]), _after_number(text, digits.end())
    if _TIME_PER_STEP.match(rest) and (step := read_time(text)):  # as tqdm gives a rate that is under one
        return step.inverted()._replace(scale=1.0)
    if multiple := _MULTIPLE.match(rest):
        figure, rest = figure.times(MULTIPLES[multiple[1] or multiple[2]]), rest[multiple.end() :]
    if per := _THINGS_PER_TIME.match(rest):
        things = per[1] if per[1] and re.fullmatch(THINGS, per[1]) else ""
        end = (_PER_DEVICE.match(rest, per.end()) or per).end()
        return figure.times(1 / seconds_in(per[2]))._replace(unit=things and f"{things}/s", rest=rest[end:])
    return _with_unknown_unit(figure, rest)


def has_joined_word(text: str) -> bool:
    """Returns whether letters that are no multiple follow the number at the start of `text` with no space."""
    rest = text[digits.end() :] if (digits := _DIGITS.match(text)) else ""
    return bool(_JOINED_WORD.match(rest)) and not _MULTIPLE.match(rest) and not _THINGS_PER_TIME.match(rest)
