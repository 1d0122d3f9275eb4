"""Defines the flags that several commands share."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stallwatch.text import unknown_name
from stallwatch.util.durations import DURATION_FORMS, Ambiguous, parse_duration
from stallwatch.util.times import FORMS, Range, parse_time
from stallwatch.util.urls import parse_urls

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

Command = Callable[..., Any]

MAX_DURATION_S = 366 * 86400


class _UncheckedPath(click.Path):
    """Completes as a path, and leaves it to the reader to say what is wrong with one.

    Click's own check ignores capabilities, and would hang on a dead mount before `run` could start its job.
    """

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return self.coerce_path_result(value)


FILE = _UncheckedPath(path_type=Path)
NAME = _UncheckedPath()


def _seconds(ctx: click.Context, param: click.Parameter, value: str | None) -> float | None:
    if value is None:
        return None
    try:
        seconds = parse_duration(value) or 0.0
    except Ambiguous as error:
        raise click.BadParameter(str(error)) from None
    if not 0 < seconds <= MAX_DURATION_S:
        raise click.BadParameter(f"'{value}' is not a time above zero and within a year, such as {DURATION_FORMS}")
    return seconds


def duration_option(*names: str, help: str) -> Callable[[Command], Command]:
    """Returns an option that takes a duration, such as `10m`, and passes it on in seconds."""
    return click.option(*names, metavar="TIME", callback=_seconds, help=help)


def _check_time(ctx: click.Context, param: click.Parameter, value: str | None) -> str | None:
    try:
        if value is not None:
            parse_time(value, time.time())
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    return value


def range_options(command: Command) -> Command:
    """Adds `--since` and `--until`, and passes them on as `within`."""

    @click.option("--since", metavar="WHEN", callback=_check_time, help=f"Read the history from this time: {FORMS}.")
    @click.option("--until", metavar="WHEN", callback=_check_time, help="Read the history up to this time.")
    @wraps(command)
    def with_range(since: str | None, until: str | None, **rest: Any) -> Any:
        return command(within=Range(since, until), **rest)

    return with_range


def range_now(within: Range) -> tuple[float, float]:
    """Returns both ends of a range as Unix times, and raises a usage error if it ends before it begins."""
    try:
        return within.at(time.time())
    except ValueError as error:
        raise click.UsageError(str(error)) from None


def _parse_address(ctx: click.Context, param: click.Parameter, value: str | None) -> tuple[str, int] | None:
    if not value:
        return None
    match = re.fullmatch(r"(?:\[([\w:.]*)\]|([\w.-]*)):(\d{1,5})", value, re.ASCII)
    if not match or int(match[3]) > 65535:
        raise click.BadParameter(f"'{value}' is no HOST:PORT, such as 127.0.0.1:9877, [::1]:9877 or :9877")
    return match[1] or match[2] or "", int(match[3])


def _check_urls(ctx: click.Context, param: click.Parameter, urls: tuple[str, ...]) -> tuple[str, ...]:
    try:
        parse_urls(urls)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    return urls


def known_case(name: str) -> str:
    """Returns the name if it is a case's id, and raises a usage error if not."""
    from stallwatch.analyzers.registry import CASES

    if name not in CASES:
        raise click.UsageError(unknown_name("case", name, CASES))
    return name


def complete_case(ctx: click.Context, param: click.Parameter, incomplete: str) -> list["CompletionItem"]:
    from click.shell_completion import CompletionItem

    from stallwatch.analyzers.registry import CASES

    return [CompletionItem(name, help=case.page.title) for name, case in CASES.items() if name.startswith(incomplete)]


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
require_option = click.option(
    "--require",
    metavar="CASE",
    multiple=True,
    callback=lambda _ctx, _param, names: tuple(map(known_case, names)),
    shell_complete=complete_case,
    help="Exit with 5 if this case could not be checked. May repeat.",
)
socket_option = click.option(
    "--socket",
    metavar="PATH",
    type=NAME,
    envvar="STALLWATCH_SOCKET",
    help="The daemon's socket, if it is not the usual one.",
)
config_option = click.option(
    "--config",
    metavar="FILE",
    type=FILE,
    help="Read settings from this file. It does not change a daemon that is already running.",
)
metrics_option = click.option(
    "--metrics",
    metavar="HOST:PORT",
    envvar="STALLWATCH_METRICS",
    callback=_parse_address,
    help="Serve Prometheus metrics at this address. An empty HOST means every IPv4 address.",
)
server_metrics_option = click.option(
    "--server-metrics",
    metavar="URL",
    multiple=True,
    callback=_check_urls,
    help="Read this metrics page of vLLM, SGLang, Triton, TGI or llama.cpp. May repeat.",
)
job_option = click.option(
    "--job",
    "jobs",
    metavar="ID",
    multiple=True,
    help="Choose a job from the history, such as 8812 or pid:4711. May repeat.",
)
_pid_option = click.option(
    "--pid",
    "pids",
    metavar="PID",
    type=click.IntRange(1, 2**31 - 1),
    multiple=True,
    help="Treat this process and its descendants as a job. May repeat.",
)
_cgroup_option = click.option(
    "--cgroup", "cgroups", metavar="PATH", type=NAME, multiple=True, help="Treat this cgroup as a job. May repeat."
)


@dataclass(frozen=True)
class Scope:
    """Says which daemon or config a command uses, and which jobs it is about."""

    socket: str | None = None
    config: Path | None = None
    pids: tuple[int, ...] = ()
    cgroups: tuple[str, ...] = ()
    server_metrics: tuple[str, ...] = field(default=(), repr=False)

    def refuse_server_metrics(self, source: str) -> None:
        if self.server_metrics:
            raise click.UsageError(f"--server-metrics does not go with {source}")

    def refuse_socket(self, source: str) -> None:
        """Raises a usage error if `--socket` was given along with `source`. STALLWATCH_SOCKET is no error."""
        if click.get_current_context().get_parameter_source("socket") is click.core.ParameterSource.COMMANDLINE:
            raise click.UsageError(f"--socket does not go with {source}")

    @property
    def jobs(self) -> tuple[str, ...]:
        return (*(f"pid:{pid}" for pid in self.pids), *(f"cgroup:{path}" for path in self.cgroups))

    def for_recording(self) -> tuple[str, ...]:
        """Returns the ids of the named jobs, and refuses the flags that do not go with reading a recording."""
        self.refuse_socket("a recording")
        self.refuse_server_metrics("a recording")
        if self.config:
            raise click.UsageError("--config does not go with a recording, which has its own settings")
        return self.jobs


def job_options(command: Command) -> Command:
    """Adds `--pid` and `--cgroup`."""
    return _pid_option(_cgroup_option(command))


def scope_options(command: Command) -> Command:
    """Adds `--pid`, `--cgroup`, `--socket` and `--config`, and passes them on as `scope`."""

    @wraps(command)
    def with_scope(
        socket: str | None, config: Path | None, pids: tuple[int, ...], cgroups: tuple[str, ...], **rest: Any
    ) -> Any:
        return command(scope=Scope(socket, config, pids, cgroups), **rest)

    return job_options(socket_option(config_option(with_scope)))


def scope_options_with_servers(command: Command) -> Command:
    """Adds `--server-metrics` to those of `scope_options`."""

    @wraps(command)
    def with_servers(scope: Scope, server_metrics: tuple[str, ...], **rest: Any) -> Any:
        return command(scope=replace(scope, server_metrics=server_metrics), **rest)

    return scope_options(server_metrics_option(with_servers))


def compile_pattern(ctx: click.Context, param: click.Parameter, value: str | None) -> re.Pattern[str] | None:
    """Checks the value of --pattern or --time-pattern."""
    try:
        pattern = None if value is None else re.compile(value, re.MULTILINE)
    except re.error as error:
        raise click.BadParameter(str(error)) from None
    if pattern and pattern.groups != 1:
        raise click.BadParameter(r"it needs one group around the number, as in 'speed=([\d.]+)'")
    return pattern
