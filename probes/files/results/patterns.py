"""Finds the step times and throughputs in the text of a training log, and reads each with its unit.

It knows the logs of Megatron, NeMo, torchtitan, DeepSpeed, Keras, tqdm and their like.
"""

import re
from collections.abc import Iterator

from stallwatch.probes.files.results.quantities import (
    DIGITS,
    GAP,
    MULTIPLE,
    MULTIPLES,
    PER,
    STEP,
    THINGS,
    TIME_UNIT,
    Figure,
    Unreadable,
    has_joined_word,
    read_rate,
    read_time,
    refuse_unknown_ending,
    seconds_in,
)

MAX_FIGURE_CHARS, MAX_CITED_CHARS = 120, 120

Key = tuple[str, str, str]
"""A series: its pattern, its unit and its progress bar."""
OwnPattern = tuple[re.Pattern[str], bool]
"""The user's pattern, and whether it gives a time."""

# The group `figure` marks where a figure starts. `quantities` reads it from there, with what follows it.
_FIGURE = r"(?=(?P<figure>\.?\d))"
_BARE = r"(?<![\w.,:])(?=\.?\d)"
_IS = r"[\"']?[ \t]*(?:[:=][ \t]*)?[\"']?"
_ASSIGNED = r"[\"']?[ \t]*[:=][ \t]*[\"']?"
_IS_NO_KEY = r"(?![\"']?[ \t]*[:=])"
# In `step_time_min`, min is the minimum.
_KEY_UNIT = rf"(?:(?:_(?!min\b)|_in_| in | ?[(\[])(?P<unit>{TIME_UNIT})[)\]]?)?"
_RATE = rf"(?P<things>{THINGS}){PER}(?P<per>{TIME_UNIT})"
# Keras prints `25s 250ms/step`, where the first part is the epoch's time.
_LARGER_PARTS = r"(?:\d{1,4} ?(?:h|hr|m|min) ?|\d{1,4}s(?=\d)){0,3}"
# The likeliest to mean a training step come first. Those with "time" in their name give seconds a step.
_PATTERNS = {
    "step time": rf"(?:time[ _]per[ _]{STEP}|(?<![a-z]){STEP}[ _-]?(?:time|timing|duration)){_KEY_UNIT}{_IS}{_FIGURE}",
    "rate": rf"{_RATE}(?:(?:/|[ _]per[ _])(?:gpu|device))?\)?{_ASSIGNED}{_FIGURE}",
    "rate and unit": rf"{_BARE}(?P<figure>{DIGITS})(?:{GAP}(?:{MULTIPLE}|b))?{GAP}{_RATE}{_IS_NO_KEY}",
    # nvidia-smi's Tx and Rx throughput is that of a PCIe link.
    "throughput": rf"\b(?<![tr]x )(?P<things>tps|wps|throughput)\b"
    rf"(?:(?P<key>[^:=\n|,]{{0,30}})[:=]|[ \t])[ \t]*{_FIGURE}",
    "named rate": rf"{_RATE}[ \t]+{_FIGURE}",
    "time and unit": rf"(?:\d/(?P<bar>\d{{1,9}}) \[[^\]\n]{{0,40}}?)?{_BARE}(?P<figure>{_LARGER_PARTS}{DIGITS}){GAP}"
    rf"(?:{TIME_UNIT}{PER}{STEP}\b(?![ \t]*=| ?: ?\.?\d)|{MULTIPLE}? ?{STEP}(?:e?s)?{PER}{TIME_UNIT}{_IS_NO_KEY})",
    "time in a step's line": rf"(?:\b{STEP}\b|\[ *\d+/\d+\])[^\n]{{0,160}}?(?<![\w-])(?P<key>time|dt|took)"
    rf"{_KEY_UNIT}{_IS}{_FIGURE}",
    "time after a step's number": rf"\b{STEP}[ =]+[\d/]+[ :,|(]+(?P<figure>{DIGITS}){GAP}"
    rf"(?![mhd]\b){TIME_UNIT}",
    "time by its unit": rf"(?<![a-z])(?:(?P<unit>{TIME_UNIT}){PER}{STEP}|(?:it|iter|step)s?{PER}(?P<per>{TIME_UNIT}))"
    rf"{_ASSIGNED}{_FIGURE}",
}
NAMES = tuple(_PATTERNS)
_COMPILED = {name: re.compile(pattern) for name, pattern in _PATTERNS.items()}
# A pattern can match only a text that has these, which are far quicker to search for.
_HAS_RATE = re.compile(rf"{THINGS}{PER}")
_HAS_STEP_UNIT = re.compile(rf"/[ \t]?{STEP}|per[ _]?{STEP}|{STEP}(?:e?s)?{PER}")
_NEEDS = {
    "step time": re.compile(r"time[ _]per|(?:step|it|iter|iteration|batch)[ _-]?(?:tim|duration)"),
    "rate": _HAS_RATE,
    "rate and unit": _HAS_RATE,
    "throughput": re.compile("tps|wps|throughput"),
    "named rate": _HAS_RATE,
    "time and unit": _HAS_STEP_UNIT,
    "time in a step's line": re.compile("time|dt|took"),
    "time after a step's number": re.compile(rf"{STEP}[ =]+[\d/]"),
    "time by its unit": _HAS_STEP_UNIT,
}
WORDS = (
    *("step", "it", "batch", "time", "dt", "took", "tps", "wps", "throughput"),
    *("tok", "samples", "img", "images", "seq", "examples", "frames", "words"),
)
"""Each line in which a built-in pattern matches holds one of these, in lower case."""
_NO_TRAINING = re.compile(
    r"(?<![a-z])(eval(uation|uating)?|val|valid(ation)?|test|(down)?loading|warm-?up)(?![a-z]|[_ /](loss|acc|ppl))"
)
_OF_A_PART = re.compile(
    r"(data|load|avg|average|mean|total|elapsed|remaining|wall|max|min|optim\w*|fwd|bwd|forward|backward|eta)[ _/-]?\Z"
)
# What stands before `5 900 tokens/s` tells whether the 5 is a part of the figure.
_ENDS_IN_COUNTER = re.compile(rf"(?:\b(?:{STEP}|epoch|rank|gpu|loss|of)[ \t:=#]*|[/#-])$")
_ENDS_IN_BREAK = re.compile(r"(?:[|,;(\[\]]|[ \t]-|\d|\b(?:speed|throughput|rate|perf|at)[ \t]*[:=]?)[ \t]*$")
_ENDS_IN_MULTIPLE = re.compile(rf"(?:(?<![a-z\d])({MULTIPLE})_?|\(({MULTIPLE})s? )$")
_ENDS_IN_OPERATOR = re.compile(r"\d(?: ?[\u00d7\u00b7\u22c5*^]{1,2} ?-?| x |e[+-])$")
_WHOLE_NUMBER = re.compile(DIGITS)


def _line_before(text: str, offset: int) -> str:
    near = max(0, offset - 120)
    return text[max(near, text.rfind("\n", near, offset) + 1) : offset]


def _line_from(text: str, offset: int) -> str:
    return text[offset : offset + MAX_FIGURE_CHARS].partition("\n")[0]


def text_around(text: str, offset: int) -> str:
    """Returns the part of a line around this offset, for a message."""
    half = MAX_CITED_CHARS // 2
    return (_line_before(text, offset)[-half:] + _line_from(text, offset)[:half]).strip()


def follows_training(text: str, offset: int) -> bool:
    """Returns False if the line speaks of an evaluation or a download before this offset."""
    before = _line_before(text, offset).rpartition("]  ")[2]
    return not (_NO_TRAINING.search(before[-12:]) or (_NO_TRAINING.search(before[:48]) and "train" not in before))


def _is_of_training(name: str, match: re.Match[str]) -> bool:
    """Returns False for the figures of an evaluation or a download, and for the times of a step's parts."""
    text = match.string
    if not follows_training(text, match.start()):
        return False
    key_at = match.start("key") if name == "time in a step's line" else match.start()
    if name == "time in a step's line" and match["key"] != "time":
        return True
    return "time per" in match[0] or not _OF_A_PART.search(text, max(0, key_at - 12), key_at)


def _is_value_of_other_key(name: str, match: re.Match[str]) -> bool:
    """Returns whether the match is like the `2.1 tokens/s` in `loss 2.1 tokens/s 1200`, where keys precede values."""
    if not name.endswith("and unit") or not re.match(rf"[ \t]+{DIGITS}(?![%/])", _line_from(match.string, match.end())):
        return False
    before = _line_before(match.string, match.start())
    return bool(re.search(r"[a-z][ \t]+$", before)) and not _ENDS_IN_BREAK.search(before)


def _without_counter(before: str, text: str) -> str:
    """Returns the text of a figure that has no key, less a step's number that only seems to be its first digits."""
    if not (match := re.match(r"\d+([ ,])(?=\d)", text)) or not (digits := _WHOLE_NUMBER.match(text)):
        return text
    if match.end() > digits.end():
        return text
    if match[1] == " " and _ENDS_IN_COUNTER.search(before):
        return text[match.end() :]
    if _ENDS_IN_COUNTER.search(before) or (match[1] == " " and not _ENDS_IN_BREAK.search(before)):
        raise Unreadable(f"'{digits[0]}' could be one number or two")
    return text


def _read_known_figure(name: str, match: re.Match[str]) -> Figure | None:
    """Reads the figure that a known pattern has found. Returns None if it is none, such as a time of day."""
    before = _line_before(match.string, match.start("figure"))
    if _ENDS_IN_OPERATOR.search(before[-8:]):
        raise Unreadable("the figure is a part of a product or a power")
    if figure := _read_value(name, match):
        refuse_unknown_ending(figure, before)
    return figure


def _read_value(name: str, match: re.Match[str]) -> Figure | None:
    """Reads the match's figure as a time or as a throughput, according to the name of its pattern."""
    found, start = match.groupdict(), match.start("figure")
    text = _line_from(match.string, start)
    if name.endswith("and unit"):
        text = _without_counter(_line_before(match.string, start), match.string[start : match.end()])
    if "time" not in name:
        return _read_throughput(name, match, text)
    if found.get("per"):
        digits = _WHOLE_NUMBER.match(text)
        return read_time(f"{digits[0]} it/{found['per']}") if digits else None
    if found.get("key") == "time" and re.match(r"\d+:", text):
        return None
    figure = read_time(text, found.get("unit"))
    if figure and figure.unit:
        raise Unreadable(f"'{figure.unit}' is no known unit of time")
    return figure


def _read_throughput(name: str, match: re.Match[str], text: str) -> Figure | None:
    if not (figure := read_rate(text)):
        return None
    if name == "throughput":  # its key does not say what it counts
        in_key = re.search(r"[(\[](.+)[)\]]", match["key"] or "")
        return figure._replace(unit=in_key[1]) if in_key else figure
    if name == "rate and unit":
        return figure._replace(unit="")
    if has_joined_word(text) or (figure.unit and not re.match(THINGS, figure.unit)):
        raise Unreadable(f"'{figure.unit}' is no known multiple, such as k or M")
    multiple = _ENDS_IN_MULTIPLE.search(_line_before(match.string, match.start())[-12:])
    factor = MULTIPLES[multiple[1] or multiple[2]] if multiple else 1.0
    return figure.times(factor / seconds_in(match["per"]))._replace(unit="")


def _continues_number(before: str, text: str) -> bool:
    """Returns whether `text` starts in the middle of a number, as it does after the `12,` or `12 ` of 12 900."""
    if re.search(r"\d[,._']$", before) or _ENDS_IN_OPERATOR.search(before[-8:]):
        return True
    first_group = re.search(r"(?<![\w.,:])\d{1,3} $", before)
    return bool(first_group and re.match(r"\d{3}(?!\d)", text) and _ENDS_IN_BREAK.search(before[: first_group.start()]))


def _read_user_figure(match: re.Match[str], is_time: bool) -> Figure | None:
    """Reads the figure in the group of the user's pattern, with the unit in it or after it."""
    text, (start, end) = match.string, match.span(1)
    group = match[1].strip()
    start += match[1].index(group)
    rest, before = _line_from(text, start).lower(), _line_before(text, start).lower()
    if not (digits := _WHOLE_NUMBER.match(rest)) or digits.end() > len(group):
        if match.end() > end:  # the pattern says what follows the figure
            rest = group.lower()
        elif digits or re.match(r"[:-]\d", rest[len(group) :]):
            raise Unreadable(f"the pattern takes only '{group}' of the number")
    if match.start() == start and _continues_number(before, rest):
        raise Unreadable(f"the pattern takes only '{group}' of the number")
    figure = read_time(rest) if is_time else read_rate(rest)
    if figure and match.end() == end:  # or else the pattern says what follows the figure
        refuse_unknown_ending(figure, before)
    return figure


def figures_in(text: str, own: OwnPattern | None) -> Iterator[tuple[Key, re.Match[str]]]:
    """Yields the series and the match of each figure in the text. The likeliest patterns come first."""
    if own:
        pattern, is_time = own
        key = "step time" if is_time else "throughput", "", ""
        yield from ((key, match) for match in pattern.finditer(text) if match[1])
        return
    text = text.lower()
    for name, pattern in _COMPILED.items():
        for match in pattern.finditer(text) if _NEEDS[name].search(text) else ():
            if _is_of_training(name, match) and not _is_value_of_other_key(name, match):
                found = match.groupdict()
                things = found.get("things")
                unit = {None: "s", "throughput": "", "tps": "tps", "wps": "wps"}.get(things, f"{things}/s")
                yield (name, unit, found.get("bar") or ""), match


def read_figure(key: Key, match: re.Match[str], own: OwnPattern | None) -> Figure | None:
    """Reads a figure that `figures_in` has found. Returns None if it is none after all, or raises `Unreadable`."""
    return _read_user_figure(match, own[1]) if own else _read_known_figure(key[0], match)
