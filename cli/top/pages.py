"""Builds the text of `top`'s full-screen pages, and the rows of its list of verdicts."""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from stallwatch.cli.render import evidence_value, explained_lines, remarks, unchecked_lines
from stallwatch.cli.stack_text import stack_lines
from stallwatch.cli.step_text import what_rows
from stallwatch.cli.top.colours import BLUE, GREY, RED, YELLOW
from stallwatch.cli.top.device_panels import GPUS, TOPOLOGY
from stallwatch.cli.top.panels import CPUS, DISKS, FABRIC, JOBS, KERNEL, NUMA
from stallwatch.cli.top.server_panel import SERVERS
from stallwatch.cli.top.step_panel import STEPS
from stallwatch.schema.verdicts import Answer, Verdict
from stallwatch.text import percent, printable
from stallwatch.util.request_text import dated_summary, replica_advice

PANELS = (STEPS, SERVERS, JOBS, GPUS, TOPOLOGY, KERNEL, CPUS, DISKS, NUMA, FABRIC)
BADGE_COLOURS = {"stall": RED, "risk": YELLOW, "note": BLUE}


def _grid(*rows: tuple[RenderableType, RenderableType], label_width: int = 9) -> Table:
    grid = Table.grid(padding=(0, 1))
    grid.add_column(style="bold", width=label_width)
    grid.add_column(overflow="fold")
    for row in rows:
        grid.add_row(*row)
        grid.add_row()
    return grid


def _badge(verdict: Verdict) -> Text:
    live = verdict.state == "open" and not verdict.silenced
    share = f" {percent(verdict.lost.share) if verdict.lost else '':>4} "
    return Text.assemble(
        (f" {verdict.kind.upper():<5} ", f"bold #101010 on {BADGE_COLOURS[verdict.kind] if live else GREY}"),
        (share, "bold"),
    )


def _row_text(verdict: Verdict) -> str:
    summary, advice = dated_summary(verdict), replica_advice(verdict)
    return f"{summary.removesuffix('.')}. {advice}" if advice else summary


def row_key(verdict: Verdict) -> tuple[object, ...]:
    """Returns all that `verdict_row` shows. Laying out the list is costly, so it is redone only if this changes."""
    return verdict.id, _row_text(verdict), verdict.drain, verdict.silenced, verdict.until


def verdict_row(verdict: Verdict) -> Table:
    flags = {"drain": verdict.drain, "silenced": verdict.silenced, "closed": verdict.until}
    marks = [word for word, holds in flags.items() if holds]
    name = verdict.case + (f" ({', '.join(marks)})" if marks else "")
    name += f" {printable(verdict.job)}" if verdict.requests and verdict.job else ""  # replicas have the same name
    row = Table.grid()
    row.add_column(width=13)
    row.add_column(overflow="fold")
    row.add_row(_badge(verdict), Text.assemble((name, "bold"), "  ", printable(_row_text(verdict))))
    return row


def _with_commands(text: str) -> Text:
    """Puts each command that stands in backquotes on a line of its own, so that it can be copied."""
    parts = printable(text).split("`")
    lines = (Text(part, f"bold {BLUE}") if index % 2 else Text(part.lstrip(".,; ")) for index, part in enumerate(parts))
    return Text("\n").join(line for line in lines if line.plain)


def verdict_page(verdict: Verdict, *, gone: bool) -> RenderableType:
    """Returns a verdict's evidence and fix. `gone` says that it is not open at the time shown."""
    evidence = [
        Text.assemble(
            printable(item.name), ": ", (evidence_value(item), "bold"), (f"  {printable(item.source)}", "dim")
        )
        for item in verdict.evidence
    ]
    notice = "  It is not open at the time shown." if gone else ""
    return Group(
        Text.assemble(_badge(verdict), (verdict.case, "bold"), (notice, "bold green")),
        Text(", ".join(remarks(verdict)) + "\n", "dim"),
        _grid(
            *((label.title(), Text(printable(text))) for label, text in what_rows(verdict)),
            ("Why", Group(*evidence)),
            ("Next", _with_commands(verdict.remedy)),
            ("Verify", _with_commands(verdict.verify)),
            *([("Stacks", Text("\n".join(stack_lines(verdict.stacks))))] if verdict.stacks else []),
            ("More", _with_commands(f"`stallwatch explain {verdict.case}`")),
        ),
    )


def coverage_page(answer: Answer) -> RenderableType:
    """Returns the page that lists which cases are unchecked, explained, ruled out or not applicable."""
    return _grid(
        ("Unchecked", Text("\n\n".join(map(printable, unchecked_lines(answer))) or "none")),
        *([("Explained", Text("\n".join(explained)))] if (explained := explained_lines(answer)) else []),
        ("Ruled out", Text(", ".join(answer.ruled_out) or "none")),
        ("Not applicable", Text(", ".join(answer.not_applicable) or "none")),
        label_width=15,
    )


def help_page() -> RenderableType:
    keys = [
        ("↑ ↓ Enter", "choose a verdict, and open its evidence and fix"),
        *((panel.key, f"{panel.title}, in full") for panel in PANELS),
        ("f", "flame graph"),
        ("u", "what is unchecked, ruled out or not applicable"),
        ("Space", "pause, and go on"),
        ("← →  < >", "a tick back or forth; a minute"),
        ("[ ]", "the previous or next verdict"),
        (":", "go to a time: 01:47, 10m, yesterday 23:00"),
        ("b l", "the beginning; the present, or a recording's end"),
        ("Esc", "back"),
        ("q", "quit"),
    ]
    legend = (
        "\nA job's bar splits the time of its critical threads, in the colours of the figures beside it: running,"
        " waiting for the accelerator, for a CPU, under a quota, for a disk, the network, memory or another thread, and"
        " asleep by choice. The dark rest is unexplained. Histories run left to right, a cell for each tick. A dash is"
        " unknown, never zero.\n\nA rank's bar of letters splits its steps into phases, each by its first letter;"
        " dots are the rest. The history of a step's time rises from the job's baseline, and is blank while no step"
        " comes.\n\nA server's figures cover the last 10 s. Active requests are those in flight, and the usual p99 is"
        " its baseline, from which the history of its p99 rises."
    )
    return Group(
        Text("Keys\n", "bold"),
        *(Text.assemble((f"{key:>10}  ", "bold cyan"), does) for key, does in keys),
        Text(legend),
    )
