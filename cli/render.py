"""Formats verdicts and answers as text for people, and as JSON."""

import shutil
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence

import click
import msgspec

from stallwatch.cli.stack_text import stack_lines
from stallwatch.cli.step_text import other_evidence, step_lines, what_rows
from stallwatch.schema.signals import LEDGER_PARTS, JobSignal, LedgerDetail, LedgerShares, RankSignal, rank_label
from stallwatch.schema.verdicts import NO_FILE, Answer, Break, Event, Evidence, Input, Period, Verdict, unix_time
from stallwatch.text import count, duration, figure, percent, printable, some_of
from stallwatch.util.request_text import idle_text, request_lines
from stallwatch.util.times import span_text, time_text

COLOURS = {"stall": "red", "risk": "yellow", "note": "cyan"}
INDENT = 9
MAX_LISTED = 12
MAX_RANKS = 8


def to_json(value: object, *, compact: bool = False) -> str:
    data = msgspec.json.encode(value)
    return (data if compact else msgspec.json.format(data, indent=2)).decode()


def text_width() -> int:
    return max(50, min(shutil.get_terminal_size((110, 24)).columns, 110))


def paragraph(label: str, text: str, indent: int = INDENT) -> str:
    """Returns a label and its wrapped text. Text in backquotes is never broken, so that it can be pasted."""
    parts = printable(text).split("`")
    unbreakable = "`".join(part.replace(" ", "\0") if index % 2 else part for index, part in enumerate(parts))
    lines = textwrap.wrap(unbreakable, text_width() - indent, break_long_words=False, break_on_hyphens=False)
    return f"{label:<{indent}}" + f"\n{'':<{indent}}".join(lines).replace("\0", " ")


def labelled(sections: Mapping[str, Iterable[str]], indent: int = INDENT) -> str:
    """Returns each section's lines as paragraphs, with the section's label before the first."""
    rows = ((label, index, line) for label, lines in sections.items() for index, line in enumerate(filter(None, lines)))
    return "\n".join(paragraph("" if index else label, line, indent) for label, index, line in rows)


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Returns the rows in left-aligned columns."""
    cells = [list(map(printable, row)) for row in (head, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def evidence_value(evidence: Evidence) -> str:
    value = evidence.value if isinstance(evidence.value, str) else figure(evidence.value)
    return printable(f"{value}{'' if evidence.unit.startswith('%') else ' '}{evidence.unit}".strip())


def is_timeless(verdict: Verdict) -> bool:
    """Returns whether a verdict that was found in files has no known time. Its `since` then means nothing."""
    return not (verdict.until or (verdict.lost and verdict.job))


def remarks(verdict: Verdict, *, cited: bool = False, with_id: bool = False) -> list[str]:
    """Returns the short facts that follow a verdict's title.

    The first is its period, unless the verdict is `cited` from files that give no time.
    """
    since = unix_time(verdict.since)
    period = (
        f"from {span_text(since, unix_time(verdict.until))}, closed" if verdict.until else f"since {time_text(since)}"
    )
    silenced, lost = verdict.silenced, verdict.lost
    return [
        *([] if cited and is_timeless(verdict) else [period]),
        *([f"{figure(lost.seconds)} s lost{cost_text(lost.gpu_hours, lost.money, lost.currency)}"] if lost else []),
        *([f"on {printable(some_of(verdict.hosts))}"] if verdict.hosts else []),
        f"owner: {verdict.owner}",
        *(["warrants a drain"] if verdict.drain else []),
        *([f"silenced until {silenced.until}: {printable(silenced.reason)}"] if silenced else []),
        *([f"id {printable(verdict.id)}"] if with_id else []),
    ]


def verdict_block(verdict: Verdict, notes: str, rows: Iterable[tuple[str, str]]) -> str:
    """Returns a title with the verdict's kind, case and `notes`, and a paragraph for each label and text."""
    title = f"{verdict.kind.upper()} {printable(verdict.case)}"
    head = f"{click.style(title, fg=COLOURS[verdict.kind], bold=verdict.alarming)}  {notes}"
    return "\n".join([head, *(paragraph(f"  {label}", text) for label, text in rows)])


def event_text(event: Event) -> str:
    """Returns one line of a timeline, as in `Mar 9 01:47:03 gpu17: Xid 79`."""
    where = " ".join(filter(None, (event.time, event.host)))
    return f"{where}: {event.what}" if where else event.what


def verdict_text(verdict: Verdict, *, cited: bool = False, with_id: bool = False) -> str:
    """Formats a verdict in full. `cited` is for one that was found in files, and adds where its evidence is."""
    why = "; ".join(f"{evidence.name}: {evidence_value(evidence)}" for evidence in other_evidence(verdict))
    sources = dict.fromkeys(evidence.source for evidence in verdict.evidence if evidence.source)
    where = ", ".join(source for source in sources if not any(other.startswith(f"{source}:") for other in sources))
    events = (
        ("" if index else "when", f"{event_text(one)} ({one.source.rpartition('/')[2]})")
        for index, one in enumerate(verdict.timeline)
    )
    rows = [*what_rows(verdict), *events, ("why", why)]
    if cited:
        rows.append(("from", where))
    rows += [("next", verdict.remedy), ("verify", verdict.verify)]
    block = verdict_block(verdict, ", ".join(remarks(verdict, cited=cited, with_id=with_id)), rows)
    stacks = enumerate(stack_lines(verdict.stacks, brief=True))
    return "\n".join([block, *(f"{'' if index else '  stacks':<{INDENT}}{line}" for index, line in stacks)])


def ledger_parts(ledger: LedgerShares, details: Iterable[LedgerDetail]) -> Iterator[tuple[str, str]]:
    """Yields the field name and the description of each part of a ledger that has at least 0.5%."""
    for part, words in LEDGER_PARTS.items():
        if (share := getattr(ledger, part)) and share >= 0.005:
            inside = ", ".join(f"{percent(one.share)} {one.name}" for one in details if one.part == part)
            yield part, f"{percent(share)} {words}" + (f" ({inside})" if inside else "")


def ledger_lines(ledger: LedgerShares, details: Iterable[LedgerDetail]) -> Iterator[str]:
    return (line for _, line in ledger_parts(ledger, details))


def cost_text(gpu_hours: float | None, money: float | None, currency: str | None) -> str:
    """Returns the GPU-hours and the price in parentheses, or an empty string if they are unknown."""
    price = "" if money is None else f", {money:,.2f} {printable(currency or '')}"
    return "" if gpu_hours is None else f" ({figure(gpu_hours)} GPU-hours{price})"


def job_title(job: JobSignal) -> str:
    """Names a job in a list, as in `slurm:8812 (train.py, alice)`."""
    return f"{job.id} ({job.name}, {job.user})" if job.user else f"{job.id} ({job.name})"


def rank_title(rank: RankSignal) -> str:
    """Names a rank in a list, as in `rank 1 (PID 4712)`."""
    return rank_label(rank.rank, rank.pid)


def ranks_line(job: JobSignal) -> str:
    """Lists the ranks of a job whose global numbers are known. It is empty for any other, and for a lone rank 0."""
    numbered = sorted((rank for rank in job.ranks if rank.rank is not None), key=lambda rank: rank.rank or 0)
    is_alone = [rank.rank for rank in job.ranks] == [0]
    return "" if is_alone else some_of(map(rank_title, numbered), MAX_RANKS)


def job_lines(jobs: Iterable[JobSignal]) -> Iterator[str]:
    """Yields, for each measured job, its totals, its ledger and its ranks."""
    for job in jobs:
        if job.ledger is None:
            continue
        lost = f", {figure(job.lost_s)} s lost{cost_text(job.lost_gpu_hours, job.lost_money, job.currency)}"
        productive = f", {figure(job.productive_gpu_hours)} productive GPU-hours" if job.productive_gpu_hours else ""
        ranks = f", {count(len(job.ranks), 'rank')}" if len(job.ranks) > 1 else ""
        period = f"over {duration(job.watched_s)}{idle_text(job)}"
        yield f"{job_title(job)}{ranks}, {period}{lost if job.lost_s else ''}{productive}:"
        yield from (f"- {line}" for line in ledger_lines(job.ledger, job.details))
        if listed := ranks_line(job):
            yield listed


def unchecked_lines(answer: Answer) -> list[str]:
    """Returns a line for each reason why cases are unchecked, which names those cases."""
    by_reason: dict[tuple[str, str | None], list[str]] = {}
    for entry in answer.unjudged:
        by_reason.setdefault((entry.reason, None if entry.reason == NO_FILE else entry.enable), []).append(entry.case)
    return [
        f"{', '.join(cases)}: {reason}" + (f" ({enable})" if enable else "")
        for (reason, enable), cases in by_reason.items()
    ]


def explained_lines(answer: Answer) -> list[str]:
    """Returns a line for each case that explains others, which names those."""
    by_cause: dict[str | None, list[str]] = {}
    for entry in answer.explained:
        by_cause.setdefault(entry.explained_by, []).append(entry.case)
    return [f"{', '.join(cases)}: explained by {cause}" for cause, cases in by_cause.items()]


def is_of_files(answer: Answer) -> bool:
    """Returns whether the answer comes from logs or dumps, and not from a live node or a recording."""
    return any(entry.kind != "recording" for entry in answer.inputs)


def input_line(entry: Input) -> str:
    facts = (
        f"{name.replace('_', ' ')} {value if isinstance(value, int | str) else f'{value:g}'}"
        for name, value in entry.facts.items()
    )
    return f"{entry.path}: {entry.kind}" + (f" ({some_of(facts, MAX_LISTED)})" if entry.facts else "")


def _truncated(lines: list[str], where: str = ", which --json lists") -> list[str]:
    rest = len(lines) - MAX_LISTED
    return lines if rest < 2 else [*lines[:MAX_LISTED], f"and {rest} more{where}"]


def _break_line(one: Break) -> str:
    since, until = unix_time(one.since), unix_time(one.until)
    return {
        "gap": f"not watched from {span_text(since, until)}",
        "reboot": f"the node was rebooted, and not watched from {span_text(since, until)}",
        "clock step": f"the clock was set from {span_text(since, until)}",
        "damage": f"the history is damaged from {span_text(since, until)}",
    }[one.kind]


def period_lines(period: Period) -> Iterator[str]:
    """Yields the period that an answer covers, and then what is missing from it."""
    yield f"{span_text(unix_time(period.since), unix_time(period.until))}, {duration(period.watched_s)} watched"
    if (coarse_s := period.watched_s - period.detailed_s) >= 1:
        yield f"of {duration(coarse_s)}, only each minute's digest is kept"
    yield from _truncated(list(map(_break_line, period.breaks)), " breaks")


def headline(answer: Answer) -> str:
    """Returns the first sentence of an answer in which no verdict is alarming."""
    if any(verdict.kind != "note" for verdict in answer.verdicts):
        return f"No stall or risk on {printable(answer.host)}, silenced ones aside."
    if is_of_files(answer):
        return "No cause is visible in what was given."
    for job in answer.signals.jobs or ():
        if job.pause and job.pause.may_hang:
            still = f"{job.id} has stood still for {duration(job.pause.stopped_s)}"
            return f"No verdict on {printable(answer.host)} yet, but {printable(still)}."
    if not answer.ruled_out:
        return f"No verdict on {printable(answer.host)}, but no case could be ruled out either."
    return f"No stall or risk found on {printable(answer.host)}."


def answer_text(answer: Answer) -> str:
    """Formats a whole answer, as `check` prints it."""
    blocks = [
        verdict_text(verdict, cited=is_of_files(answer), with_id=bool(answer.period)) for verdict in answer.verdicts
    ]
    if not any(verdict.alarming for verdict in answer.verdicts):
        blocks.insert(0, click.style(headline(answer), bold=True))
    sections = {
        "Period": list(period_lines(answer.period)) if answer.period else [],
        "Over budget": [answer.shedding or ""],
        "Collect next": [answer.collect or ""],
        "Read": _truncated(list(map(input_line, answer.inputs))) if is_of_files(answer) else [],
        "Skipped": _truncated([f"{entry.path}: {entry.reason}" for entry in answer.skipped]),
        "Requests": list(request_lines(answer.signals.jobs or (), answer.signals.servers)),
        "Steps": list(step_lines(answer.signals.jobs or ())),
        "Jobs": list(job_lines(answer.signals.jobs or ())),
        "Symptoms": explained_lines(answer),
        "Ruled out": [", ".join(answer.ruled_out)],
        "Not applicable": [", ".join(answer.not_applicable)],
        "Unchecked": unchecked_lines(answer),
    }
    return "\n\n".join([*blocks, labelled(sections, 16)])


def show_answer(answer: Answer, as_json: bool) -> None:
    click.echo(to_json(answer) if as_json else answer_text(answer))
