"""Draws the top of the overview: how the jobs are doing in one line, and the verdicts, one of them with its fix."""

from collections import Counter
from collections.abc import Sequence

from rich.text import Text

from stallwatch.cli.render import evidence_value, headline, remarks
from stallwatch.cli.step_text import other_evidence, what_rows
from stallwatch.cli.top.cells import fitted, shortened, wrapped
from stallwatch.cli.top.colours import BLUE, GREEN, GREY, KEY, RED, YELLOW
from stallwatch.cli.top.panels.panel import PanelData
from stallwatch.cli.top.panels.status import State, crashed_and_gone, jobs_with_status, state_of
from stallwatch.schema.verdicts import Answer, Verdict, unix_time, without_share
from stallwatch.text import count, duration, percent, printable
from stallwatch.util.request_text import dated_summary, replica_advice
from stallwatch.util.times import local_time

BADGE_COLOURS = {"stall": RED, "risk": YELLOW, "note": BLUE}
LABELS = {"what": "What", "steps": "Steps", "grew": "Code", "server": "Server"}
LABEL_WIDTH = 9
MAX_NAME_WIDTH = 32
MAX_TEXT_WIDTH = 160
# With so many lines for it, a verdict is shown with its evidence too.
EVIDENCE_HEIGHT = 15
MORE = " … Enter shows all"


def listed_verdicts(answer: Answer) -> list[Verdict]:
    """Returns the verdicts, the worst first. A crash is only a risk by its kind, but nothing is worse for its job."""
    return sorted(answer.verdicts, key=lambda verdict: not (verdict.alarming and state_of(verdict) is State.CRASHED))


def _jobs_text(data: PanelData) -> Text:
    """Returns how the jobs are doing, as in `train.py is stalled` or `20 jobs: 1 hung, 19 ok`."""
    states = [(printable(job.name), status.state) for job, status in jobs_with_status(data)]
    states[:0] = [
        (printable(data.past_names.get(gone, f"Job {gone}")), State.CRASHED) for gone in crashed_and_gone(data)
    ]
    if not states:
        return Text("Jobs are unknown" if data.signals.jobs is None else "No job is running", "bold")
    if len(states) == 1:
        ((name, state),) = states
        verb = "has" if state in (State.CRASHED, State.ENDED) else "is"
        return Text.assemble(
            (f"{shortened(name, MAX_NAME_WIDTH)} {verb} ", "bold"), (state.phrase, f"bold {state.style}")
        )
    counts = Counter(sorted((state for _, state in states), key=lambda state: state.order))
    parts = (Text(f"{number} {state.phrase}", f"bold {state.style}") for state, number in counts.items())
    return Text.assemble((f"{len(states)} jobs: ", "bold"), Text(", ").join(parts))


def status_line(answer: Answer, data: PanelData, *, is_current: bool) -> Text:
    """Returns how the jobs are doing and, as far as there is room, how many cases could be checked."""
    jobs, width = Text.assemble(" ", _jobs_text(data)), data.width
    if any(verdict.alarming and not verdict.job for verdict in answer.verdicts):
        jobs.append_text(Text.assemble(("; the node is ", "bold"), (State.AT_RISK.phrase, State.AT_RISK.style)))
    if not is_current:
        jobs = Text(f" Out of date:{jobs.plain}", "bold")
    unchecked = Text(f"{len(answer.unjudged)} unchecked (u) ", YELLOW if answer.unjudged else "dim")
    for coverage in (
        Text.assemble((f"{count(len(answer.ruled_out), 'case')} ruled out, ", "dim"), unchecked),
        unchecked,
    ):
        if jobs.cell_len + 2 + coverage.cell_len <= width:
            return Text.assemble(fitted(jobs, width - coverage.cell_len), coverage)
    return jobs


def calm_lines(answer: Answer, data: PanelData, *, is_current: bool) -> list[Text]:
    """Returns the sentence of an answer with no alarming verdict. It is green only if nothing casts a doubt on it."""
    if any(verdict.alarming for verdict in answer.verdicts):
        return []
    has_doubt = any(status.is_in_trouble for _, status in jobs_with_status(data))
    style = GREEN if answer.ruled_out and is_current and not has_doubt else ""
    return [Text(f" {line.plain}", style) for line in wrapped(headline(answer), data.width - 1)]


def badge(verdict: Verdict) -> Text:
    """Returns a verdict's kind, the share of time that it costs, and its case."""
    is_live = verdict.state == "open" and not verdict.silenced
    return Text.assemble(
        (f" {verdict.kind.upper():<5} ", f"bold #101010 on {BADGE_COLOURS[verdict.kind] if is_live else GREY}"),
        (f" {percent(verdict.lost.share) if verdict.lost else '':>4} {printable(verdict.case)}", "bold"),
    )


def _title(verdict: Verdict, *, is_selected: bool) -> Text:
    flags = {"drain the node": verdict.drain, "silenced": verdict.silenced, "closed": verdict.until}
    marks = ", ".join(word for word, holds in flags.items() if holds)
    style = f"bold {RED}" if verdict.drain and verdict.alarming else "bold"
    return Text.assemble(
        (">" if is_selected else " ", KEY), badge(verdict), (f" ({marks})" if marks else "", style), "  "
    )


def _summary(verdict: Verdict) -> str:
    summary, advice = dated_summary(verdict), replica_advice(verdict)
    return f"{summary.removesuffix('.')}. {advice}" if advice else summary


def _paragraph(label: str, text: str, width: int, height: int | None = None) -> list[Text]:
    """Returns a labelled paragraph. One that is too long ends, after a whole word or command, with a hint."""
    room = min(width, MAX_TEXT_WIDTH) - LABEL_WIDTH
    lines = wrapped(text, room)
    if height is not None and len(lines) > height:
        lines = lines[:height]
        if lines:
            kept = wrapped(lines[-1].plain, room - len(MORE))[0]
            lines[-1] = Text.assemble(lines[-1][: len(kept)], (MORE, "dim"))
    return [
        Text.assemble((f"  {'' if index else label}".ljust(LABEL_WIDTH), "bold"), line)
        for index, line in enumerate(lines)
    ]


def _opened(verdict: Verdict, width: int, height: int) -> list[Text]:
    """Returns a verdict with its cause and its fix, in full if that fits in `height`, and else the cause first."""
    title = _title(verdict, is_selected=True)
    since = f"since {local_time(unix_time(verdict.since), '%H:%M:%S')}"
    brief = f"{since}, {duration(verdict.lost.seconds)} lost" if verdict.lost else since
    whole = printable(", ".join(remarks(verdict)))
    title.append(next((one for one in (whole, brief) if title.cell_len + len(one) <= width), ""), "dim")
    fix = _paragraph("Fix", verdict.remedy, width)
    rows = [line for label, text in what_rows(verdict) for line in _paragraph(LABELS.get(label, label), text, width)]
    facts = "; ".join(f"{one.name}: {evidence_value(one)}" for one in other_evidence(verdict))
    more = [*_paragraph("Verify", verdict.verify, width), *_paragraph("Why", facts, width)]
    if 1 + len(rows) + len(fix) + len(more) <= height and height >= EVIDENCE_HEIGHT:
        return [title, *rows, *fix, *more]
    if 1 + len(rows) + len(fix) <= height:
        return [title, *rows, *fix]
    what = _paragraph("What", _summary(verdict), width, max(1, height - 2))
    return [title, *what, *_paragraph("Fix", verdict.remedy, width, max(0, height - 1 - len(what)))][:height]


def _one_line(verdict: Verdict) -> Text:
    job = f"{printable(verdict.job)} " if verdict.requests and verdict.job else ""  # replicas have the same name
    return Text.assemble(_title(verdict, is_selected=False), job, printable(without_share(_summary(verdict))))


def verdict_lines(verdicts: Sequence[Verdict], selected: int, width: int, height: int) -> list[Text]:
    """Returns the selected verdict with its fix, and a line for as many of the others around it as there is room.

    A note or a silenced verdict takes few lines, since it needs no action.
    """
    if not verdicts:
        return []
    room = min(len(verdicts) - 1, height // 4)
    opened = _opened(verdicts[selected], width, height - room if verdicts[selected].alarming else min(height - room, 4))
    room = max(0, height - len(opened))
    others = len(verdicts) - 1 if len(verdicts) - 1 <= room else max(0, room - 1)
    first = max(0, min(selected - others // 2, len(verdicts) - 1 - others))
    lines = [
        *map(_one_line, verdicts[first:selected]),
        *opened,
        *map(_one_line, verdicts[selected + 1 : first + others + 1]),
    ]
    if hidden := len(verdicts) - 1 - others:
        lines.append(Text(f"  … {count(hidden, 'more verdict')} (↑ ↓ choose one)", "dim"))
    return lines[:height]
