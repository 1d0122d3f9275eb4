"""Shows how a job's or a rank's time is split: as words, as a bar, and as a column for each part."""

from collections.abc import Sequence

from rich.text import Text

from stallwatch.cli.top.cells import share_text
from stallwatch.cli.top.colours import BLUE, DARK, GREEN, GREY, ORANGE, PINK, PURPLE, RED, TEAL, YELLOW
from stallwatch.cli.top.panels.table import Cell, Column
from stallwatch.schema.signals import LedgerDetail, LedgerShares
from stallwatch.text import printable

# By field of `LedgerShares`: its heading, what it is called under "waiting", and its colour.
PARTS = {
    "running": ("running", "", GREEN),
    "accelerator": ("GPU", "for GPU", TEAL),
    "cpu_wait": ("CPU", "for a CPU", RED),
    "quota": ("quota", "CPU quota", PURPLE),
    "disk": ("disk", "for disk", YELLOW),
    "network": ("net", "for network", ORANGE),
    "memory": ("memory", "for memory", BLUE),
    "thread": ("thread", "for threads", PINK),
    "asleep": ("sleep", "asleep", GREY),
    "other": ("other", "other", DARK),
}
LEDGER_COLUMNS = {part: Column(heading, 4, optional=int(part == "other")) for part, (heading, _, _) in PARTS.items()}
LEAST_SHARE = 0.05
_WORK = ("running", "accelerator")


def _style(part: str) -> str:
    return GREY if part == "other" else PARTS[part][2]


def ledger_cells(ledger: LedgerShares | None) -> dict[Column, Cell]:
    shares = {part: getattr(ledger, part, None) for part in PARTS}
    return {
        LEDGER_COLUMNS[part]: Text(share_text(share), _style(part) if share and share >= LEAST_SHARE else "dim")
        for part, share in shares.items()
    }


def ledger_bar(ledger: LedgerShares, width: int) -> Text:
    """Returns the shares as a stacked bar. Work is tall and waits are low, so that it can be read with no colour."""
    exact = {part: width * (getattr(ledger, part) or 0) for part in PARTS}
    cells = {part: int(share) for part, share in exact.items()}
    left = max(0, round(sum(exact.values())) - sum(cells.values()))
    for part in sorted(PARTS, key=lambda part: cells[part] - exact[part])[:left]:
        cells[part] += 1  # the cells that are left go to the largest remainders
    return Text.assemble(*((("▆" if part in _WORK else "▃") * cells[part], PARTS[part][2]) for part in PARTS))


def waits_text(ledger: LedgerShares, details: Sequence[LedgerDetail], width: int) -> Text:
    """Returns as many of the longest waits as fit, as in `65% for disk (md0), 9% asleep`."""
    shares = {
        part: share for part in PARTS if part != "running" and (share := getattr(ledger, part) or 0) >= LEAST_SHARE
    }
    line = Text()
    for part in sorted(shares, key=lambda part: -shares[part]):
        words = f"{shares[part]:.0%} {PARTS[part][1]}" if line else f"{shares[part]:>4.0%} {PARTS[part][1]}"
        where = next((one.name for one in details if one.part == part and part in ("disk", "network")), "")
        for choice in (f"{words} ({printable(where)})", words)[not where :]:
            longer = Text.assemble(line, ", " if line else "", (choice, _style(part)))
            if longer.cell_len <= width or (not line and choice == words):
                line = longer
                break
        else:
            break
    return line or Text("  no long wait", "dim")
