"""Formats a report as Markdown that is short enough for a ticket."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean

from msgspec.structs import replace

from stallwatch.cli.render import (
    event_text,
    evidence_value,
    explained_lines,
    input_line,
    is_of_files,
    job_title,
    ledger_lines,
    ranks_line,
    unchecked_lines,
)
from stallwatch.cli.reports import fleet as wording
from stallwatch.cli.reports.incident import FlameSection, Incident
from stallwatch.cli.reports.requests import RequestSection
from stallwatch.cli.reports.steps import HOST_TIME, StepSection
from stallwatch.cli.reports.timeline import Span, Timeline, Track
from stallwatch.cli.stack_text import stack_lines
from stallwatch.cli.step_text import other_evidence, steps_line, what_rows
from stallwatch.schema.fleets import Fleet
from stallwatch.schema.verdicts import Verdict, without_share
from stallwatch.text import percent, printable
from stallwatch.util.request_text import detail_lines, head_line, own_line
from stallwatch.version import VERSION

MAX_IN_FULL, MAX_LISTED, MAX_STACKS = 8, 20, 5
CELLS = 32
BARS = "▁▂▃▄▅▆▇█"
# A single underscore inside a word starts no emphasis. A bare address, `@name` or `#1` would become a link.
_SPECIAL = re.compile(r"[\\`*\[\]|~$@#]|(?<![^\W_])_|_(?![^\W_])|(?<=\w):(?=//)|(?<=\bwww)\.|^[-+=]|(?<=^\d)[.)](?= )")


def plain(text: str) -> str:
    """Escapes text so that Markdown shows it as it is."""
    escaped = _SPECIAL.sub(r"\\\g<0>", printable(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")


def _with_commands(text: str) -> str:
    """Escapes text, but keeps what stands in paired backquotes as code."""
    parts = printable(text).split("`")
    if len(parts) % 2 == 0 or not all(part.strip() for part in parts[1:-1]):
        return plain(text)
    return "".join(f"`{part}`" if index % 2 else plain(f".{part}")[1:] for index, part in enumerate(parts))


def _table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in (head, ["---"] * len(head), *rows))


def _list(lines: Iterable[str]) -> str:
    every = [f"- {_with_commands(line)}" for line in lines]
    rest = [f"- and {len(every) - MAX_LISTED} more"] if len(every) > MAX_LISTED else []
    return "\n".join(every[:MAX_LISTED] + rest)


def _verdict_blocks(verdict: Verdict, remarks: str, *, cited: bool = False, where: str = "") -> Iterator[str]:
    ((_, what), *of_steps), evidence = what_rows(verdict), other_evidence(verdict)
    why = "; ".join(f"{e.name}: {evidence_value(e)}" + (f" ({e.source})" if cited else "") for e in evidence)
    yield f"### {verdict.kind.upper()} {plain(verdict.case + where)}"
    yield plain(f"{what.removesuffix('.')} ({remarks}).")
    rows = [("Why", plain(why)), ("Next", _with_commands(verdict.remedy)), ("Verify", _with_commands(verdict.verify))]
    rows[:0] = ((label.capitalize(), plain(text)) for label, text in of_steps)
    yield "\n".join(f"- **{label}:** {text}" for label, text in rows)
    if verdict.timeline:
        events = enumerate(verdict.timeline, 1)
        yield "\n".join(f"{number}. {plain(f'{event_text(one)} ({one.source})')}" for number, one in events)
    if verdict.stacks:
        yield "Stacks:\n\n" + "\n".join(f"    {line}" for line in stack_lines(verdict.stacks, brief=True))


def _cell(place: float) -> int:
    """Returns the character cell for a place on the timeline's axis."""
    return int(max(0, min(CELLS - 1, place * CELLS)))


def _bar(spans: Sequence[Span]) -> str:
    covered = {cell for start, end in spans for cell in range(_cell(start), _cell(end) + 1)}
    return "".join("█" if cell in covered else "·" for cell in range(CELLS))


def _sparkline(track: Track) -> str:
    cells: list[list[float]] = [[] for _ in range(CELLS)]
    for run in track.points:
        for (x, value), (before, _) in zip(run, (run[0], *run), strict=False):
            last = _cell(x)
            for cell in range(min(last, _cell(before) + 1), last + 1):
                cells[cell].append(value)
    return "".join(BARS[int(max(0, min(7, 8 * fmean(one) / track.full)))] if one else "·" for one in cells)


def _timeline(incident: Incident, timeline: Timeline, tracks: Iterable[Track]) -> str:
    rows = [
        (plain(v.case), f"`{_bar(spans)}`", plain(incident.period_text(v))) for v, spans in timeline.bars[:MAX_IN_FULL]
    ]
    if left_out := len(timeline.bars[MAX_IN_FULL:]) + timeline.left_out:
        rows.append((f"{left_out} lesser verdicts", "", ""))
    for track in tracks:
        spread = f"{track.text(min(track.values))} to {track.text(max(track.values))}"
        rows.append((plain(track.label), f"`{_sparkline(track)}`", spread))
    return _table(("what", "over the period", "range"), rows)


def _step_blocks(incident: Incident, section: StepSection) -> Iterator[str]:
    job = section.job
    yield from (f"### {plain(job_title(job))}", plain(f"{steps_line(job)}."))
    if chart := section.chart:
        yield _timeline(incident, chart.timeline, filter(None, (chart.steps, chart.baseline)))
    rows = [
        (one.name, percent(one.share), plain("; ".join(f"{percent(hot.share)} {hot.function}" for hot in one.lines)))
        for one in section.phases
    ]
    if rows:
        yield _table(("phase", "share", "heaviest lines"), rows)
    if job.steps_unknown:
        yield _with_commands(f"Unknown: {job.steps_unknown}.")


def _request_blocks(incident: Incident, section: RequestSection) -> Iterator[str]:
    yield f"### {plain(job_title(section.job))}"
    yield _list((head_line(section.job), *detail_lines(section.job)))
    if chart := section.chart:
        yield _timeline(incident, chart.timeline, filter(None, (chart.p99, chart.p50, chart.baseline, chart.rate)))


def _shorten_stack(stack: str) -> str:
    """Keeps a stack's process, its two innermost Python functions, and its innermost frame if that is the kernel's."""
    process, *frames = stack.split(";")
    python = [frame for frame in frames if frame.endswith(")")][-2:]
    leaf = frames[-1:] if not python or not (frames[-1].startswith("[") or frames[-1] in python) else []
    return " → ".join(name[:80] for name in (process, *python, *leaf))


def _heaviest_stacks(flame: FlameSection) -> Iterator[tuple[str, str]]:
    weights: Counter[str] = Counter()
    for stack, weight in flame.folded.items():
        weights[_shorten_stack(stack)] += max(0, weight)
    heaviest = (+weights).most_common(MAX_STACKS)
    return ((percent(weight / weights.total()), plain(stack)) for stack, weight in heaviest)


def _incident_blocks(incident: Incident) -> Iterator[str]:
    answer = incident.answer
    yield f"# stallwatch report: {plain(incident.subject)}"
    yield f"**{plain(incident.title)}** {_with_commands(incident.lead)}"
    yield _list([*incident.when, "; ".join(f"{label}: {value}" for value, label in incident.totals())])
    if incident.verdicts:
        yield "## Verdicts and fixes"
        for verdict in incident.verdicts[:MAX_IN_FULL]:
            yield from _verdict_blocks(verdict, incident.remarks(verdict), cited=is_of_files(answer))
        yield _list(f"{v.kind.upper()} {v.case}: {v.summary}" for v in incident.verdicts[MAX_IN_FULL:])
    if incident.requests or answer.signals.servers:
        yield "## Requests"
        for server in incident.requests[:MAX_IN_FULL]:
            yield from _request_blocks(incident, server)
        yield _list(f"{own_line(one)} ({one.source})" for one in answer.signals.servers)
    if incident.steps:
        yield "## Steps"
        for section in incident.steps[:MAX_IN_FULL]:
            yield from _step_blocks(incident, section)
        yield HOST_TIME if any(section.phases for section in incident.steps) else ""
    if incident.timeline:
        yield from ("## Timeline", _timeline(incident, incident.timeline, incident.timeline.tracks))
    if incident.jobs:
        rows = (
            (job_title(job), incident.job_line(job), "; ".join(ledger_lines(job.ledger, job.details)))
            for job in incident.jobs[:MAX_IN_FULL]
            if job.ledger
        )
        yield from (
            "## Where the time went",
            _table(("job", "cost", "ledger"), (list(map(plain, row)) for row in rows)),
            _list(f"{job.id}: {ranks}" for job in incident.jobs[:MAX_IN_FULL] if (ranks := ranks_line(job))),
            _list(
                f"The steps of {job.id} are unknown: {job.steps_unknown}"
                for job in incident.jobs[:MAX_IN_FULL]
                if job.steps_unknown and not job.steps
            ),
        )
    for flame in (flame for flame in incident.flames() if flame.folded):
        yield from (f"## {flame.title}", _table(("share", "heaviest stacks, shortened"), _heaviest_stacks(flame)))
    yield "## What was checked"
    for label, cases in (("Ruled out", answer.ruled_out), ("Not applicable", answer.not_applicable)):
        yield f"**{label}:** {plain(', '.join(cases)) or 'none'}"
    lists = {
        "Symptoms": explained_lines(answer),
        "Unchecked": unchecked_lines(answer),
        "Read": list(map(input_line, answer.inputs)),
        "Skipped": [f"{entry.path}: {entry.reason}" for entry in answer.skipped],
    }
    yield from (f"**{label}:**\n\n{_list(lines)}" for label, lines in lists.items() if lines)
    if answer.configuration:
        settings = ((plain(name), plain(value or "none")) for name, value in sorted(answer.configuration.items()))
        yield from ("## Configuration", _table(("setting", "value"), settings))
    yield f"Written by stallwatch {VERSION}."


def incident_page(incident: Incident) -> str:
    return "\n\n".join(filter(None, _incident_blocks(incident))) + "\n"


def _fleet_blocks(fleet: Fleet) -> Iterator[str]:
    yield from ("# stallwatch report on several nodes", f"**{plain(fleet.summary)}.**")
    if job := fleet.job:
        yield f"## Job {plain(job.id)}"
        if found := job.failure or job.straggler:
            yield from _verdict_blocks(found, f"owner: {found.owner}")
        else:
            yield plain(f"{job.summary}.")
        if rows := [list(map(plain, wording.job_cells(row))) for row in wording.job_nodes(job)]:
            yield _table(wording.JOB_COLUMNS, rows)
        if steps := wording.step_table(job):
            yield _table(steps[0], (list(map(plain, row)) for row in steps[1]))
    for service in wording.services_in_full(fleet):
        yield from (f"## Replicas of {plain(service.program)}", _list(wording.service_lines(service)))
        yield _table(wording.REPLICA_COLUMNS, (list(map(plain, row)) for row in wording.replica_rows(service)))
    if fleet.groups:
        yield "## Findings and fixes"
    for group in fleet.groups[:MAX_IN_FULL]:
        remarks = f"on {group.worst}; {wording.group_remarks(group)}"
        worst = replace(group.verdict, summary=without_share(group.verdict.summary))  # the remarks give the shares
        yield from _verdict_blocks(worst, remarks, where=f" on {group.nodeset}")
    yield _list(f"{one.case} on {wording.nodes_text(one)}: {one.verdict.summary}" for one in fleet.groups[MAX_IN_FULL:])
    for label, lines in wording.sections(fleet).items():
        yield from (f"## {label}", _list(lines))
    yield f"Written by stallwatch {VERSION}."


def fleet_page(fleet: Fleet) -> str:
    return "\n\n".join(filter(None, _fleet_blocks(fleet))) + "\n"
