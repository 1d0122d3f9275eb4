"""Defines and reads the TOML configuration. `docs/configuration.md` describes each key."""

import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import webencodings
from msgspec import Meta, Struct

from stallwatch.config_values import read_value
from stallwatch.errors import StallwatchError, reason
from stallwatch.schema.resources import parse_amount
from stallwatch.text import size, unknown_name
from stallwatch.util.urls import parse_urls

DEFAULT_PATH = Path("/etc/stallwatch/config.toml")
MAX_BYTES, MAX_LINE_BYTES = 256 << 10, 4 << 10
DRAIN_CASES = ("gpu-fault", "gpu-throttle", "machine-check", "pcie-link", "rdma-link")
_URLS_FORM = 'write server_metrics = ["http://127.0.0.1:8000/metrics"]'

Share = Annotated[float, Meta(gt=0, le=1)]
Positive = Annotated[float, Meta(gt=0)]
Count = Annotated[int, Meta(ge=1)]
Interval = Annotated[float, Meta(ge=0.05, le=3600)]
Rate = Annotated[float, Meta(ge=1, le=5000)]


class Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Describes one table of the file. An unknown key is an error."""


class TrackerConfig(Section, frozen=True):
    """Sets when a finding opens a verdict, when that closes or reopens, and which cases may ask for a drain."""

    min_loss_share: Share = 0.05
    confirm_intervals: Annotated[int, Meta(ge=1, le=30)] = 3
    close_after_s: Positive = 8.0
    reopen_within_s: Positive = 120.0
    hang_s: Positive = 18.0
    drain_cases: tuple[str, ...] = DRAIN_CASES


class ProbeConfig(Section, frozen=True):
    """Turns one probe off, or overrides its interval and deadline."""

    enabled: bool = True
    interval_s: Interval | None = None
    deadline_s: Interval | None = None


class ProfileConfig(Section, frozen=True):
    """Sets the CPU profiler's usual sampling rate, and the rate, length and spacing of its bursts."""

    hz: Rate = 19.0
    burst_hz: Rate = 99.0
    burst_s: Positive = 10.0
    burst_every_s: Positive = 60.0
    nohz_full: bool = False


class StoreConfig(Section, frozen=True):
    """Sets the size limit and the retention of the history."""

    max_mib: Positive = 1024.0
    keep_days: Positive = 7.0
    calm_detail_hours: Annotated[float, Meta(ge=0)] = 6.0


class BudgetConfig(Section, frozen=True):
    """Limits the daemon's CPU overhead, and sets how much less often it samples a healthy node."""

    cpu_share: Positive = 0.1
    period_s: Annotated[float, Meta(ge=0.1, le=3600)] = 30.0
    calm_factor: Annotated[float, Meta(ge=1, le=80)] = 3.0


class PriceConfig(Section, frozen=True):
    """Sets the price of a GPU hour, by which lost time is given as money."""

    gpu_hour: Positive | None = None
    currency: Annotated[str, Meta(min_length=1, max_length=16)] = "USD"

    def of(self, gpu_hours: float | None) -> float | None:
        """Returns what these GPU hours cost, or None if they or the price are unknown."""
        return round(gpu_hours * self.gpu_hour, 4) if self.gpu_hour and gpu_hours is not None else None


class CapacityConfig(Section, frozen=True):
    """States the node's capacities that cannot be read from it, for the estimate of its headroom."""

    storage: str | None = None
    net: str | None = None
    io_cpu: Positive | None = None

    def __post_init__(self) -> None:
        for name in ("storage", "net"):
            parse_amount(name, getattr(self, name) or "0")


class Config(Section, frozen=True):
    """Holds the whole configuration. Every key has a default."""

    interval_s: Annotated[float, Meta(ge=0.05, le=10)] = 1.0
    loader: Literal["auto", "libbpf", "bcc", "perf", "procfs"] = "auto"
    ebpf: bool = True
    """False is another way to say `loader = "procfs"`."""
    server_metrics: tuple[str, ...] = ()
    """The URLs of servers' metrics pages. They may hold passwords, so they are never stored or shown as they are."""
    tracker: TrackerConfig = TrackerConfig()
    profile: ProfileConfig = ProfileConfig()
    store: StoreConfig = StoreConfig()
    budget: BudgetConfig = BudgetConfig()
    price: PriceConfig = PriceConfig()
    capacity: CapacityConfig = CapacityConfig()
    probes: dict[str, ProbeConfig] = {}
    cases: dict[str, dict[str, Any]] = {}
    """The thresholds of each case. The analyzers own them, and check them."""


class ConfigError(StallwatchError):
    """Raised for a wrong key or value. The message leaves it to the caller to name the file."""


S = TypeVar("S", bound=Section)


@cache
def _fields_of(kind: type[Section]) -> dict[str, msgspec.structs.FieldInfo]:
    return {field.name: field for field in msgspec.structs.fields(kind)}


def read_section(kind: type[S], table: object, path: str = "") -> S:
    """Checks a parsed table against its type, and returns it as that type. `path` is the table's dotted name."""
    if not isinstance(table, dict):
        raise ConfigError(f"{path}: expected a table; write a line [{path}], with its keys below it")
    fields, values = _fields_of(kind), dict[str, object]()
    for key, value in table.items():
        dotted = f"{path}.{key}".lstrip(".")
        if key not in fields:
            raise ConfigError(_unknown_key(dotted, key, fields))
        field = fields[key]
        if isinstance(field.type, type) and issubclass(field.type, Section):
            values[key] = read_section(field.type, value, dotted)
        elif kind is Config and key in ("probes", "cases"):
            values[key] = _read_subtables(key, value)
        elif kind is Config and key == "server_metrics":
            values[key] = _read_urls(value)
        else:
            try:
                values[key] = read_value(field, value)
            except ValueError as error:
                raise ConfigError(f"{dotted}: {error}") from None
    return kind(**values)


def _read_urls(value: object) -> tuple[str, ...]:
    """Reads one URL or a list of them. Unlike `read_value`, it does not quote what it refuses."""
    try:
        urls = msgspec.convert(value.split() if isinstance(value, str) else value, tuple[str, ...])
        parse_urls(urls)
    except msgspec.ValidationError:
        raise ConfigError(f"server_metrics: {_URLS_FORM}") from None
    except ValueError as error:
        raise ConfigError(f"server_metrics: {error}") from None
    return urls


def _read_subtables(key: str, tables: object) -> dict[str, Any]:
    """Reads `[probes.NAME]` or `[cases.NAME]`. The keys of a case are left to the analyzers."""
    if not isinstance(tables, dict):
        raise ConfigError(f"{key}: expected tables; write a line [{key}.NAME] for each, with its keys below it")
    for name, table in tables.items():
        if not isinstance(table, dict):
            raise ConfigError(f"{key}.{name}: expected a table; write a line [{key}.NAME], with its keys below it")
    if key == "cases":
        return tables
    return {name: read_section(ProbeConfig, table, f"probes.{name}") for name, table in tables.items()}


def _unknown_key(dotted: str, key: str, known: Iterable[str]) -> str:
    """Returns the message for a key that is misspelt, or that stands under the wrong table."""
    if key in Config.__struct_fields__:
        return f"unknown key '{dotted}'; write {key} at the top of the file, before any table"
    for table in msgspec.structs.fields(Config):
        if key in getattr(table.type, "__struct_fields__", ()):
            return f"unknown key '{dotted}'; write {key} below a line [{table.name}]"
    return unknown_name("key", key, known).replace(f"'{key}'", f"'{dotted}'", 1)


def _syntax_hint(text: str, error: Exception) -> str:
    """Returns the valid form of the line that the TOML parser has refused."""
    lines, place = text.split("\n"), re.search(r"at line (\d+)", str(error))
    line = lines[int(place[1]) - 1] if place else lines[-1]
    setting = re.fullmatch(r"""\s*([\w.-]+)\s*[=:]\s*["'\u201c]?([^"'\u201d#=\[\]]+?)["'\u201d;]?\s*(?:#.*)?""", line)
    if "twice" in str(error) or "overwrite" in str(error):
        return "give each key and each table once"
    if re.search(r"[^\S \t]", line.removesuffix("\r")):
        return "it has a no-break space or another unusual one; write plain spaces and line ends"
    if re.search(r"server_metrics|://|@", line):  # it may hold a password
        return _URLS_FORM
    if not setting:
        return 'a line is a [table], a key = "value" or a # comment'
    key, value = setting[1], re.sub(r"^(\d+),(\d\d?)$", r"\1.\2", setting[2])
    if re.fullmatch(r"true|false|\d+(\.\d+)?", value.lower()):
        return f"write {key} = {value.lower()}"
    return f'write {key} = "{value}"'


def read_config(path: Path) -> Config:
    """Reads and checks a config file. Raises `ConfigError`, with a hint on how to mend it."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(reason(error)) from error
    # The parser's time and memory grow with the square of a dotted key's length.
    if len(data) > MAX_BYTES or max(map(len, data.split(b"\n"))) > MAX_LINE_BYTES:
        raise ConfigError(f"it is over {size(MAX_BYTES)}, or has a line over {size(MAX_LINE_BYTES)}")
    try:
        text, _ = webencodings.decode(data, "utf-8", errors="strict")
        table = msgspec.toml.decode(text)
    except UnicodeError as error:
        raise ConfigError(f"not valid TOML: {error}; save it as UTF-8") from None
    except RecursionError:
        raise ConfigError("not valid TOML: it is nested too deeply") from None
    except (ValueError, msgspec.DecodeError) as error:
        raise ConfigError(f"not valid TOML: {error}; {_syntax_hint(text, error)}") from None
    return read_section(Config, table)
