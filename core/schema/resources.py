"""Defines a node's headroom and a job's needs, and parses and prints their amounts.

The types are public JSON: fields are only ever added.
"""

import re
from typing import Literal

from msgspec import Struct

from stallwatch.text import figure, size, unknown_name

Amounts = dict[str, float]
"""By dimension. One that is unknown is absent."""

UNITS = {
    "cpu": "cores",
    "ram": "bytes",
    "gpus": "GPUs",
    "sm": "GPUs",
    "hbm": "bytes",
    "net": "bytes a second",
    "storage": "bytes a second",
    "io_cpu": "cores",
}
"""The seven dimensions, and `gpus`: whole cards that nobody else uses."""

_ALIASES = {"cpus": "cpu", "cores": "cpu", "mem": "ram", "memory": "ram", "gpu": "gpus", "gpu_sm": "sm", "vram": "hbm"}
_ALIASES |= {"network": "net", "disk": "storage", "storage_bw": "storage", "iocpu": "io_cpu"}
_AMOUNT = re.compile(r"(\d{1,20}(?:\.\d*)?(?:e\+?\d\d?)?|\.\d+) *(?:(%)|([kKmMgGtTpP]?)(i?)(B|bit|b)?(/s|ps)?)")


class Headroom(Struct, frozen=True, kw_only=True):
    """Holds a node's capacity in one dimension, and how much of it is used and free."""

    capacity: float
    used: float
    free: float
    basis: Literal["counted", "rated", "measured", "configured", "assumed"]
    """How the capacity is known."""
    lowered_by: tuple[str, ...] = ()
    """The cases whose verdicts lower the capacity."""


def parse_amount(dimension: str, text: str) -> float:
    """Parses an amount into the dimension's unit. Raises `ValueError` with a message for the user.

    Sizes go by 1024, as in Slurm, unless they end in kB, MB and so on. Rates go by 1000 unless they have an i.
    """
    unit, match = UNITS[dimension], _AMOUNT.fullmatch(text.strip())
    number, percent, prefix, binary, base, per_s = match.groups("") if match else ("",) * 6
    if unit in ("cores", "GPUs"):
        if not match or prefix or binary or base or per_s or (percent and dimension == "gpus"):
            raise ValueError(f"{dimension}: '{text}' is no number of {unit}")
        if dimension == "gpus" and float(number) % 1:
            raise ValueError("gpus counts whole cards; give a part of one as sm and hbm")
        return float(number) / (100 if percent else 1)
    is_rate, bits = unit != "bytes", base in ("b", "bit")
    if not match or percent or (binary and not prefix) or (not is_rate and (per_s or base == "bit")):
        raise ValueError(
            f"{dimension}: '{text}' is no {'rate, such as 2GB/s or 200Gb/s' if is_rate else 'size, such as 64GiB'}"
        )
    if not (prefix or base) and 0 < float(number) < 1e7:  # Slurm's megabytes, say
        raise ValueError(f"{dimension}: '{text}' needs a unit, as in {text}{'GB/s' if is_rate else 'GiB'}")
    if dimension == "storage" and base == "b":
        raise ValueError(f"storage: '{text}' would be bits; write it as in 2GB/s")
    step = 1024 if binary or not (is_rate or base) else 1000
    return float(float(number) * step ** " kmgtp".index(prefix.lower() or " ") / (8 if bits and is_rate else 1))


def refuse_unsure_rate(dimension: str, text: str) -> None:
    """Raises `ValueError` for a network's rate such as `200G`: cards are rated in bits, and traffic is in bytes."""
    if dimension == "net" and (match := re.fullmatch(r"([\d.]+ *[kmgtp])(?:/s|ps)?", text.strip(), re.IGNORECASE)):
        raise ValueError(f"net: '{text}' is ambiguous; write {match[1]}b/s for bits or {match[1]}B/s for bytes")


def parse_amounts(text: str) -> Amounts:
    """Parses a list of amounts such as `gpus=8,ram=64GiB`."""
    amounts: Amounts = {}
    for item in filter(None, map(str.strip, text.split(","))):
        given, sign, value = item.partition("=")
        name = given.strip().lower().replace("-", "_")
        if (name := _ALIASES.get(name, name)) not in UNITS:
            raise ValueError(unknown_name("dimension", given, UNITS))
        if not sign or name in amounts:
            raise ValueError(f"{name} is given twice" if sign else f"{name} has no amount; write it as in ram=64GiB")
        refuse_unsure_rate(name, value)
        amounts[name] = parse_amount(name, value)
    if not amounts:
        raise ValueError("it names nothing; write it as in gpus=8,ram=64GiB")
    return amounts


def amount_text(dimension: str, amount: float) -> str:
    """Formats an amount so that `parse_amount` can read it back."""
    if UNITS[dimension] == "bytes":
        return size(round(amount)).replace(" ", "")
    if UNITS[dimension] == "bytes a second":
        prefix, scale = ("G", 1e9) if amount >= 1e9 else ("M", 1e6) if amount >= 1e6 else ("k", 1e3)
        return f"{figure(amount / scale)}{prefix}B/s"
    return figure(round(amount, 2))


def amounts_text(amounts: Amounts) -> str:
    return ",".join(f"{name}={amount_text(name, amounts[name])}" for name in UNITS if name in amounts)
