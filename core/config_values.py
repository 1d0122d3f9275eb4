"""Reads one value of the config: it takes the obvious spellings, and gives the valid form of what it refuses.

A key names its unit at its end, as in `max_mib`. Its value is a number of those, or text with a unit of its own.
"""

import math
import re
from contextlib import suppress

import msgspec
from msgspec import inspect
from msgspec.structs import FieldInfo

from stallwatch.schema.resources import parse_amount, refuse_unsure_rate
from stallwatch.util.durations import parse_duration

# By the last word of a key: the unit's name, and its size in seconds or in bytes.
_TIME_UNITS = {
    "us": ("microseconds", 1e-6),
    "ms": ("milliseconds", 1e-3),
    "s": ("seconds", 1.0),
    "minutes": ("minutes", 60.0),
    "hours": ("hours", 3600.0),
    "days": ("days", 86400.0),
}
_SIZE_UNITS = {"bytes": ("bytes", 1), "kib": ("KiB", 1 << 10), "mib": ("MiB", 1 << 20), "gib": ("GiB", 1 << 30)}
_HERTZ = {"hz": 1.0, "khz": 1e3, "mhz": 1e6, "ghz": 1e9}
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_RATE_EXAMPLES = {"storage": "6GB/s", "net": "400Gb/s"}
_NUMBER = r"\d+(?:\.\d+)?"


def read_value(field: FieldInfo, value: object) -> object:
    """Returns the value in the field's type and unit. Raises `ValueError` with the valid form."""
    kind = inspect.type_info(field.type)
    if isinstance(kind, inspect.UnionType):  # TOML has no null
        kind = next(one for one in kind.types if not isinstance(one, inspect.NoneType))
    plain = _normalised(field.name, kind, value)
    if field.name in _RATE_EXAMPLES and isinstance(plain, str):
        _check_rate(field.name, plain)
    if not isinstance(plain, float) or math.isfinite(plain):
        with suppress(msgspec.ValidationError):
            return msgspec.convert(plain, field.type)
    raise ValueError(f"{_as_toml(value)[:80]} is not valid; write {_valid_form(field, kind)}")


def _check_rate(key: str, text: str) -> None:
    try:
        refuse_unsure_rate(key, text)
        parse_amount(key, text)
    except ValueError as error:
        raise ValueError(str(error).removeprefix(f"{key}: ")) from None


def _normalised(key: str, kind: inspect.Type, value: object) -> object:
    """Returns what another spelling obviously stands for, or else the value as it is."""
    if isinstance(kind, inspect.BoolType):
        return _BOOLEANS.get(str(value).lower(), value)
    if isinstance(kind, inspect.LiteralType):
        return next((choice for choice in kind.values if str(choice).lower() == str(value).lower()), value)
    if isinstance(kind, inspect.VarTupleType) and isinstance(value, str):
        return value.replace(",", " ").split()
    if isinstance(kind, inspect.IntType | inspect.FloatType):
        if isinstance(value, str) and (number := _number(key, value.strip())) is not None:
            value = number
        if isinstance(kind, inspect.IntType) and isinstance(value, float) and value.is_integer():
            return int(value)
    return value


def _unit_of(key: str) -> str:
    """Returns the last word of a key, unless it names a rate, as in `pages_per_s`."""
    return "" if "_per_" in key else key.rpartition("_")[2]


def _number(key: str, text: str) -> float | None:
    """Returns the number that the text gives in the key's unit, or None if it gives none."""
    unit = _unit_of(key)
    if re.fullmatch(_NUMBER, text):
        return float(text)
    if unit in _TIME_UNITS and (seconds := parse_duration(text)) is not None:
        return seconds / _TIME_UNITS[unit][1]
    if unit in _SIZE_UNITS:
        with suppress(ValueError):
            return parse_amount("ram", text) / _SIZE_UNITS[unit][1]
    if unit in _HERTZ and (match := re.fullmatch(rf"({_NUMBER}) ?([kmg]?hz)", text.lower())):
        return float(match[1]) * _HERTZ[match[2]] / _HERTZ[unit]
    if unit == "share" and (match := re.fullmatch(rf"({_NUMBER}) ?%", text)):
        return float(match[1]) / 100
    return None


def _as_toml(value: object) -> str:
    return str(value) if isinstance(value, float) else msgspec.json.encode(value).decode()


def _valid_form(field: FieldInfo, kind: inspect.Type) -> str:
    """Returns what the field takes, in words and with an example."""
    key, unit = field.name, _unit_of(field.name)
    if isinstance(kind, inspect.BoolType):
        return "true or false"
    if isinstance(kind, inspect.LiteralType):
        return f"one of {', '.join(sorted(map(_as_toml, kind.values)))}"
    if key in _RATE_EXAMPLES:
        return f'a rate in quotes, as in {key} = "{_RATE_EXAMPLES[key]}"'
    example = "" if field.default in (None, msgspec.NODEFAULT) else f", as in {key} = {_as_toml(field.default)}"
    if isinstance(kind, inspect.StrType):
        length = f" of {kind.min_length or 0} to {kind.max_length} characters" if kind.max_length else ""
        return f"text{length} in quotes{example}"
    if not isinstance(kind, inspect.IntType | inspect.FloatType):
        return f"a list{example}"
    bounds = {"above": kind.gt, "at least": kind.ge, "below": kind.lt, "at most": kind.le}
    limits = " and ".join(f"{word} {bound:g}" for word, bound in bounds.items() if bound is not None)
    number = "a whole number" if isinstance(kind, inspect.IntType) else "a number"
    if unit in _TIME_UNITS:
        number, other_form = f"{number} of {_TIME_UNITS[unit][0]}", '; or a time with its unit, such as "2s" or "1h30m"'
    elif unit in _SIZE_UNITS:
        number, other_form = f"{number} of {_SIZE_UNITS[unit][0]}", '; or a size with its unit, such as "2GiB"'
    else:
        other_form = '; or a percentage, such as "5%"' if unit == "share" else ""
    return f"{number}{f' that is {limits}' if limits else ''}{example}{other_form}"
