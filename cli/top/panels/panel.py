"""Defines what a panel is and what it is drawn from, and turns it into lines for a given room."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from operator import is_not

from rich.text import Text

from stallwatch.cli.top.cells import fitted
from stallwatch.cli.top.colours import KEY, RED, TITLE_BAR
from stallwatch.cli.top.panels.table import GAP, Cell, Column, Row, Table, column_widths, heading_line, row_line
from stallwatch.cli.top.sparklines import Key, Sparklines
from stallwatch.schema.signals import Signals
from stallwatch.schema.verdicts import Verdict
from stallwatch.text import count, printable

SPARKLINE_COLOUR = "#4a86b5"
SUMMARY_TITLE_WIDTH = 10


@dataclass(frozen=True)
class PanelData:
    """Holds what a panel is drawn from: one answer's signals and verdicts, their recent values, and its width."""

    signals: Signals
    sparklines: Sparklines
    width: int
    full_screen: bool = False
    """Whether the panel has the screen to itself, and so shows its details too."""
    verdicts: Sequence[Verdict] = ()
    is_roomy: bool = False
    """Whether the overview is tall enough for lines of detail under a job."""
    past_names: Mapping[str, str] = field(default_factory=dict)
    """By id, the names of jobs that may have ended."""
    selected_job: str | None = None
    """The job of the verdict that is selected in the overview."""

    def missing(self, name: str, what: str = "unknown") -> Text:
        """Returns the words that say why the signal `name` could not be read, under the label `what`."""
        return remark(f"{what}: {self.signals.missing.get(name, 'not read yet')}")

    def history(self, key: Key, full: float | None = None) -> Cell:
        """Returns a cell with the sparkline of `key`, from zero to `full` or to a higher peak."""
        return lambda width: Text(self.sparklines.draw(key, width, full), SPARKLINE_COLOUR)

    def rise(self, key: Key, usual: float | None) -> Cell:
        """Returns a cell with the sparkline of how far `key` is over its baseline."""
        return lambda width: Text(self.sparklines.draw_rise(key, width, usual), SPARKLINE_COLOUR)


@dataclass(frozen=True)
class Panel:
    """Describes a panel: the key that opens it in full, its title, and the functions that give its contents."""

    key: str
    title: str
    table: Callable[[PanelData], Table]
    summary: Callable[[PanelData], Text] = lambda data: Text()
    """Gives the gist in one line, for an overview that has no room for the table."""
    details: Callable[[PanelData], Iterable[Text]] = lambda data: ()
    """Gives the lines that follow the table on the panel's own page."""

    @property
    def label(self) -> Text:
        return Text.assemble((self.key, KEY), " ", (self.title, "bold"))


def remark(text: str) -> Text:
    return Text(printable(text), "italic dim")


def only_a_note(note: Text) -> Table:
    """Returns the table of a panel that has nothing to list, and says why."""
    return Table([Column("")], [Row(note=note)])


def title_bar(text: Text, width: int) -> Text:
    bar = fitted(text, width)
    bar.style = TITLE_BAR
    return bar


def _left_out(rows: Sequence[Row], key: str) -> Text:
    """Returns the line that counts the rows for which there was no room."""
    nouns = Counter(row.noun for row in rows if row.noun)
    listed = " and ".join(count(number, f"more {noun}") for noun, number in nouns.items()) or "more"
    in_trouble = sum(not row.optional for row in rows)
    warning = (
        (f", {in_trouble} in trouble", RED)
        if in_trouble
        else (", none in trouble" * ("job" in nouns or "server" in nouns), "dim")
    )
    return Text.assemble((f"… {listed}", "dim"), warning, (f" (press {key})", "dim"))


def table_lines(title: Text, table: Table, width: int, height: int | None = None, key: str = "") -> list[Text]:
    """Returns the bar of headings and the most important rows that fit in `height`. `key` opens the others."""
    rows, footer = list(table.rows), list[Text]()
    if height is not None and len(rows) >= height:
        by_need = sorted(range(len(rows)), key=lambda index: rows[index].optional)
        room = max(0, height - 1)
        if room > 1 and any(rows[index].noun for index in by_need[room:]):
            room -= 1
            footer = [_left_out([rows[index] for index in sorted(by_need[room:])], key)]
        rows = [rows[index] for index in sorted(by_need[:room])]
    widths = column_widths(Table(table.columns, rows), title.cell_len, width)
    lines = [title_bar(heading_line(title, widths), width), *(row_line(row, widths) for row in rows), *footer]
    for column in filter(widths.__contains__, table.legends):
        start = sum(widths[one] + GAP for one in takewhile(partial(is_not, column), widths))
        legend = Text.assemble(" " * min(start, width - table.legends[column].cell_len), table.legends[column])
        if height is None or len(lines) < height:
            lines.insert(2 + max(index for index, row in enumerate(rows) if row.cells) + len(footer), legend)
    return lines[:height]


def summary_line(panel: Panel, data: PanelData) -> Text:
    return Text.assemble(title_bar(panel.label, SUMMARY_TITLE_WIDTH), " ", panel.summary(data))


def page_lines(panel: Panel, data: PanelData) -> list[Text]:
    """Returns the lines of a panel's own page: its whole table, and its details."""
    return [*table_lines(panel.label, panel.table(data), data.width), *panel.details(data)]
