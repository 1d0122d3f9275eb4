"""Formats a report as Markdown that is short enough for a ticket."""

import re
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean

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
from stallwatch.cli.reports.cards import Card, Row
from stallwatch.cli.reports.cover import NO_COVER, Cover
from stallwatch.cli.reports.incident import OVERVIEW_COLUMNS, Incident
from stallwatch.cli.reports.requests import RequestSection
from stallwatch.cli.reports.steps import HOST_TIME, StepSection
from stallwatch.cli.reports.timeline import Span, Timeline, Track
from stallwatch.cli.stack_text import stack_lines
from stallwatch.cli.step_text import other_evidence, steps_line
from stallwatch.schema.fleets import Fleet
from stallwatch.text import percent, printable
from stallwatch.util.request_text import detail_lines, head_line, own_line
from stallwatch.version import VERSION

MAX_IN_FULL, MAX_LISTED = 8, 20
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


def _rows(rows: Iterable[Row], *, with_commands: bool = False) -> str:
    return "\n".join(f"- **{label}:** {(_with_commands if with_commands else plain)(text)}" for label, text in rows)


def _plain_table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Returns a table of cells that are plain text, or nothing if there are no rows."""
    cells = [list(map(plain, row)) for row in rows]
    return _table(head, cells) if cells else ""


def _notes(cover: Cover) -> Iterator[str]:
    if paragraphs := cover.paragraphs:
        yield "## Notes"
        yield from ("  \n".join(map(plain, lines)) for lines in paragraphs)


def _card_blocks(card: Card, facts: Sequence[Row], *, cited: bool = False) -> Iterator[str]:
    """Yields the body of a card. `cited` adds where each piece of evidence was read."""
    verdict = card.lead
    why = "; ".join(
        f"{one.name}: {evidence_value(one)}" + (f" ({one.source})" if cited else "") for one in other_evidence(verdict)
    )
    told = _rows([*facts, *card.details(), *([(f"Measured {card.measured_at}".strip(), why)] if why else [])])
    yield f"{told}\n{_rows(card.actions(), with_commands=True)}"
    if verdict.timeline:
        events = enumerate(verdict.timeline, 1)
        yield "\n".join(f"{number}. {plain(f'{event_text(one)} ({one.source})')}" for number, one in events)
    columns, occurrences, rest = card.occurrences()
    yield from (_plain_table(columns, occurrences), rest)
    if verdict.stacks:
        yield f"Stacks {card.measured_at}".strip() + ":"
        yield "\n".join(f"    {line}" for line in stack_lines(verdict.stacks, brief=True))


def _card_heading(card: Card, where: str = "") -> str:
    state = f" ({card.state})" if card.state else ""
    return f"### {card.lead.kind.upper()} {plain(f'{card.lead.case}{where}: {card.phrase}{state}')}"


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
    bars = timeline.bars(incident.cards)
    rows = [(plain(card.lead.case), f"`{_bar(spans)}`", plain(card.when)) for card, spans in bars[:MAX_IN_FULL]]
    if left_out := len(bars[MAX_IN_FULL:]):
        rows.append((f"{left_out} lesser causes", "", ""))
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


def _summary_blocks(incident: Incident, cover: Cover) -> Iterator[str]:
    yield f"# {plain(cover.title or f'stallwatch report: {incident.subject}')}"
    yield f"**{plain(incident.title)}** {_with_commands(incident.lead)}".strip()
    node = [("Report on", incident.subject)] if cover.title else []
    period = [("Period", incident.when[0])] if incident.when else []
    totals = "; ".join(f"{label}: {value}" for value, label in incident.totals())
    yield _rows([*incident.facts(), *node, *period, ("In all", totals)])
    yield from _notes(cover)


def _cause_blocks(incident: Incident) -> Iterator[str]:
    cards = incident.cards
    yield "## Causes and fixes"
    yield _plain_table(OVERVIEW_COLUMNS, (card.overview for card in cards[:MAX_LISTED])) if cards[1:] else ""
    yield f"{len(cards) - MAX_LISTED} lesser causes are left out." if cards[MAX_LISTED:] else ""
    for card in cards[:MAX_IN_FULL]:
        yield _card_heading(card)
        facts = [] if card in incident.alarms[:1] else card.facts()
        yield from _card_blocks(card, [*facts, *incident.ids(card)], cited=is_of_files(incident.answer))


def _incident_blocks(incident: Incident, cover: Cover) -> Iterator[str]:
    answer = incident.answer
    yield from _summary_blocks(incident, cover)
    if incident.cards:
        yield from _cause_blocks(incident)
    if incident.requests or answer.signals.servers:
        yield "## Requests"
        for server in incident.requests[:MAX_IN_FULL]:
            yield from _request_blocks(incident, server)
        yield _list(f"{own_line(one)} ({one.source})" for one in answer.signals.servers)
    if incident.steps:
        yield "## Steps"
        for section in incident.steps[:MAX_IN_FULL]:
            yield from _step_blocks(incident, section)
        yield (
            f"The steps of {incident.jobs_with_no_chart} more jobs are left out." if incident.jobs_with_no_chart else ""
        )
        yield HOST_TIME if any(section.phases for section in incident.steps) else ""
    if incident.timeline:
        yield from ("## Timeline", _timeline(incident, incident.timeline, incident.timeline.tracks))
        yield _list(incident.when[1:])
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
    for flame in incident.flames():
        yield from (f"## {flame.title}", _with_commands(flame.about))
        yield _plain_table(("share", "heaviest stacks, shortened"), flame.heaviest())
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


def incident_page(incident: Incident, cover: Cover = NO_COVER) -> str:
    return "\n\n".join(filter(None, _incident_blocks(incident, cover))) + "\n"


def _fleet_blocks(fleet: Fleet, cover: Cover) -> Iterator[str]:
    yield from (f"# {plain(cover.title or 'stallwatch report on several nodes')}", f"**{plain(fleet.summary)}.**")
    yield _rows(wording.first_facts(fleet))
    yield from _notes(cover)
    if job := fleet.job:
        yield f"## Job {plain(job.id)}"
        if found := job.failure or job.straggler:
            yield from _card_blocks(wording.card_of(fleet, found, found.subject), [])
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
        card = wording.card_of(fleet, group.verdict, group.worst)
        yield _card_heading(card, f" on {group.nodeset}")
        yield plain(f"{wording.group_remarks(group)}{f'; as {group.worst} has it:' if group.nodes[1:] else '.'}")
        yield from _card_blocks(card, wording.card_facts(card))
    lesser = ((one, wording.card_of(fleet, one.verdict, one.worst)) for one in fleet.groups[MAX_IN_FULL:])
    yield _list(f"{one.case} on {wording.nodes_text(one)}: {card.headline}" for one, card in lesser)
    for label, lines in wording.page_sections(fleet).items():
        yield from (f"## {label}", _list(lines))
    yield f"Written by stallwatch {VERSION}."


def fleet_page(fleet: Fleet, cover: Cover = NO_COVER) -> str:
    return "\n\n".join(filter(None, _fleet_blocks(fleet, cover))) + "\n"
