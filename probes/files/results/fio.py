"""Reads fio's `--output-format=json`, and gives a `Measure` of each job's bandwidth."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from stallwatch.probes.files.reader import Block, CommandOutputReader
from stallwatch.probes.files.results.reading import Results
from stallwatch.schema.acceptance import Measure

# The options that make two runs comparable, with fio's defaults.
_SHAPE = {"rw": "read", "bs": "4k", "bsrange": "", "bssplit": "", "iodepth": "1", "numjobs": "1", "ioengine": "psync"}
_SHAPE |= {"direct": "0", "size": "", "rwmixread": "50", "rate": "", "rate_iops": "", "fsync": "0"}
_ALIASES = {"readwrite": "rw", "blocksize": "bs"}
_SIZE = re.compile(r"(\d{1,15})([kmgt]?)b?", re.IGNORECASE)
_OPENING = re.compile(r'\{\s*"(?:fio version|client_stats|disk_util|global options|jobs)"\s*:')

_Figure = Annotated[float, Meta(ge=0, le=2.0**64)]


class _Direction(Struct):
    bw_bytes: _Figure | None = None
    bw: _Figure = 0.0
    """In KiB a second. fio 2 has only this."""
    runtime: _Figure = 0.0


class _Job(Struct, rename={"options": "job options"}):
    jobname: str
    error: int = 0
    elapsed: int = 0
    options: dict[str, Any] = msgspec.field(default_factory=dict)
    read: _Direction | None = None
    write: _Direction | None = None
    trim: _Direction | None = None


class _Run(Struct, rename={"options": "global options"}):
    timestamp: int = 0
    options: dict[str, Any] = msgspec.field(default_factory=dict)
    jobs: list[_Job] = msgspec.field(default_factory=list)
    client_stats: list[_Job] = msgspec.field(default_factory=list)


def _normalized(name: str, value: object) -> str:
    """Returns an option's value in one spelling, so that 4k and 4096 are equal."""
    if name in ("bs", "size") and (match := _SIZE.fullmatch(str(value))):
        return str(int(match[1]) << 10 * " kmgt".index(match[2].lower() or " "))
    return str(value) or "not set"


def _measures(run: _Run) -> Iterator[Measure]:
    """Yields the bandwidth of each job and direction. The clones of a job are summed."""
    rates: defaultdict[tuple[str, str, tuple[tuple[str, str], ...]], float] = defaultdict(float)
    seconds = Counter[str]()
    for job in (one for one in (*run.jobs, *run.client_stats) if one.jobname != "All clients"):
        given = {_ALIASES.get(name, name): value for name, value in (run.options | job.options).items()}
        shape = tuple((name, _normalized(name, given.get(name, default))) for name, default in _SHAPE.items())
        for operation, direction in (("read", job.read), ("write", job.write), ("trim", job.trim)):
            if direction and (rate := direction.bw_bytes or 1024 * direction.bw) > 0:
                rates[job.jobname[:64], operation, shape] += rate
                seconds[job.jobname[:64]] = round(direction.runtime)
    for (name, operation, shape), rate in rates.items():
        took_s = seconds[name] / 1000
        yield Measure(
            kind="fio", name=f"{name} {operation}", unit="MB/s", shape=dict(shape), values=(rate / 1e6,), seconds=took_s
        )


class Fio(CommandOutputReader):
    """Reads each of fio's JSON reports in a file. Of a run's interim reports, only the last counts."""

    kind = "fio JSON"
    shape = re.compile(r'"fio version"|"jobname"')
    start = re.compile(r"\{")

    def wants(self, block: Block) -> bool:
        self.claimed |= '"fio version"' in block.raw_text
        return super().wants(block)

    def parse(self) -> Results | None:
        text, results, runs = self.whole_text(), Results(), list[_Run]()
        end = 0
        while opening := _OPENING.search(text, end):
            try:
                fields, end = json.JSONDecoder().raw_decode(text, opening.start())
                # `json` takes half of a surrogate pair, which no output can hold.
                whole = json.dumps(fields, ensure_ascii=False).encode(errors="replace")
                run = msgspec.convert(json.loads(whole), _Run)
            except (ValueError, RecursionError, msgspec.ValidationError) as error:
                results.failures.append(f"fio's JSON is cut off or garbled ({error})")
                break
            # --status-interval prints the totals so far, again and again.
            if runs and run.jobs and runs[-1].jobs and run.jobs[0].elapsed > runs[-1].jobs[0].elapsed:
                began = [one.timestamp - one.jobs[0].elapsed for one in (run, runs[-1])]
                runs = runs[:-1] if abs(began[0] - began[1]) <= 1 < run.jobs[0].elapsed - 1 else runs
            runs.append(run)
        for run in runs:
            results.measures += _measures(run)
            results.failures += [
                f"fio's job {job.jobname} failed with error {job.error}" for job in run.jobs if job.error
            ]
        return results if runs or results.failures else None
