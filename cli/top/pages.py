"""Builds the text of `top`'s full-screen pages."""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from stallwatch.cli.render import evidence_value, explained_lines, remarks, unchecked_lines
from stallwatch.cli.stack_text import stack_lines
from stallwatch.cli.step_text import what_rows
from stallwatch.cli.top.colours import BLUE, KEY
from stallwatch.cli.top.panels.devices import GPUS, TOPOLOGY
from stallwatch.cli.top.panels.jobs import JOBS
from stallwatch.cli.top.panels.node import CPUS, KERNEL, NUMA
from stallwatch.cli.top.panels.servers import SERVERS
from stallwatch.cli.top.panels.steps import STEPS
from stallwatch.cli.top.panels.traffic import DISKS, FABRIC
from stallwatch.cli.top.verdict_list import LABELS, badge
from stallwatch.schema.verdicts import Answer, Verdict
from stallwatch.text import printable

PANELS = (JOBS, STEPS, SERVERS, GPUS, TOPOLOGY, DISKS, CPUS, KERNEL, NUMA, FABRIC)
KEYS = {
    "↑ ↓ Enter": "choose a verdict; open its evidence and its whole fix",
    "j  s  v": "jobs and ranks; training steps and their phases; servers",
    "g  t": "GPUs; the PCI topology",
    "d  c  k": "disks; CPUs; the kernel's hottest functions",
    "n  r": "NUMA nodes; the fabric: RDMA ports and NICs",
    "f": "flame graph",
    "u": "what is unchecked, ruled out or not applicable",
    "Space": "pause, and go on; in a recording, play",
    "← →  < >": "go back or forward in time: one sample; one minute",
    "[ ]": "go to the previous or next stall or risk",
    ":": "go to a time: 01:47, 10m, yesterday 23:00",
    "b  l": "go to the beginning; to the present, or a recording's end",
    "Esc  q": "back; quit",
}
WORDS = {
    "STALL 40%": "a cause was found, and costs the job 40% of its time",
    "RISK": "something is wrong, but no loss of time is measured",
    "slower": "steps or requests are slower than usual, with no verdict yet",
    "at fault": "the rank that a verdict blames; the others only wait for it",
    "usual": "the baseline: the job's own figure while it was healthy",
    "goodput": "the share of the time that its steps would need at the usual pace",
    "running": "the share of the time that a job's main thread is on a CPU",
    "waiting": "where the rest of that time goes. To wait for the GPU is healthy. The threads may be data loaders, or"
    " those of a collective. In the bar, work is tall and waits are low",
    "phases": "a step, split by letter: input, forward, backward, optimizer, checkpoint, evaluation; dots are the rest",
    "p50, p99": "the time that half of the requests, or 99%, stay under. A server's figures cover the last 10 s",
    "history": "the last 60 samples, the latest on the right. That of a step time or a p99 rises from the baseline",
    "-": "unknown, never zero",
}


def _grid(*rows: tuple[RenderableType, RenderableType], label_width: int = 9) -> Table:
    grid = Table.grid(padding=(0, 1))
    grid.add_column(style="bold", width=label_width)
    grid.add_column(overflow="fold")
    for row in rows:
        grid.add_row(*row)
        grid.add_row()
    return grid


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
        Text.assemble(badge(verdict), (notice, "bold green")),
        Text(printable(", ".join(remarks(verdict))) + "\n", "dim"),
        _grid(
            *((LABELS.get(label, label), Text(printable(text))) for label, text in what_rows(verdict)),
            ("Fix", _with_commands(verdict.remedy)),
            ("Verify", _with_commands(verdict.verify)),
            ("Why", Group(*evidence)),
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


def _glossary(entries: dict[str, str], style: str) -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style=style, justify="right", width=11)
    grid.add_column(overflow="fold")
    for word, meaning in entries.items():
        grid.add_row(Text(word), Text(meaning))
    return grid


def help_page() -> RenderableType:
    return Group(Text("Keys", "bold"), _glossary(KEYS, KEY), Text("\nWords", "bold"), _glossary(WORDS, "bold"))
