"""Lays out a table in a given width, so that headings and cells line up whatever they hold.

Where the room is short, the least important columns are left out and long names are cut. Figures are never cut.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from rich.cells import cell_len
from rich.text import Text

from stallwatch.cli.top.cells import fitted, shortened
from stallwatch.text import printable

GAP = 2
MIN_FLEXIBLE_WIDTH = 8

Cell = str | Text | Callable[[int], Text]
"""A callable is given the column's width, and draws a bar or a history in it."""


@dataclass(frozen=True, eq=False)
class Column:
    """Describes a column. It holds right-aligned figures, unless it has a `max_width`."""

    heading: str
    width: int = 0
    """For figures, the least width, which keeps the table still as they change. For others, the width to ask for."""
    max_width: int = 0
    """Makes it a left-aligned column, which grows up to this where there is room to spare."""
    optional: int = 0
    """Columns with 0 are always shown. Of the others, those with the lowest numbers are shown as far as they fit."""


@dataclass(frozen=True)
class Row:
    """Holds the cells of one row. A column in which no row has a cell is left out."""

    cells: Mapping[Column, Cell] = field(default_factory=dict)
    note: Text | None = None
    """Takes the rest of the line, after the row's last cell."""
    noun: str = ""
    """What it counts as in the line that tells which rows were left out. A row with none is not counted."""
    optional: int = 1
    """Where the height is short, the rows with the highest numbers are left out first. Those in trouble have 0."""


@dataclass(frozen=True)
class Table:
    """Holds columns and rows. The heading of the first column is the panel's title."""

    columns: Sequence[Column]
    rows: Sequence[Row]
    legends: Mapping[Column, Text] = field(default_factory=dict)
    """Lines that explain columns. Each follows the rows if its column is shown and there is room."""


def _content_width(cell: Cell, column: Column) -> int:
    if callable(cell):
        return column.max_width
    return cell.cell_len if isinstance(cell, Text) else cell_len(printable(cell))


def column_widths(table: Table, title_width: int, width: int) -> dict[Column, int]:
    """Returns the columns that fit in `width`, in their order, each with its own width."""
    least, wanted, most = dict[Column, int](), dict[Column, int](), dict[Column, int]()
    for index, column in enumerate(table.columns):
        contents = [_content_width(row.cells[column], column) for row in table.rows if column in row.cells]
        heading = len(column.heading) if index else title_width
        if contents and column.max_width:
            most[column] = max(heading, min(max(contents), column.max_width))
            wanted[column] = max(heading, min(most[column], column.width))
            least[column] = min(wanted[column], max(heading, MIN_FLEXIBLE_WIDTH))
        elif contents or not index:
            least[column] = wanted[column] = most[column] = max(heading, column.width, *contents)
    widths, spare = dict[Column, int](), width + GAP
    # A note takes the place of the columns after it. If no row has those, it needs room of its own.
    for_notes = min((GAP + row.note.cell_len if row.note else 0 for row in table.rows), default=0)
    for_notes = for_notes and max(GAP + row.note.cell_len for row in table.rows if row.note)
    for column in sorted(wanted, key=lambda column: column.optional):
        if column.optional and wanted[column] + GAP + for_notes > spare:
            break
        widths[column], spare = wanted[column], spare - wanted[column] - GAP
    while spare < 0 and (cuttable := [column for column in widths if widths[column] > least[column]]):
        widths[max(cuttable, key=widths.__getitem__)] -= 1
        spare += 1
    spare -= for_notes
    of_names = [one for one in widths if not any(callable(row.cells.get(one)) for row in table.rows)]
    for some in (of_names, list(widths)):  # names grow before bars do
        while spare > 0 and (growing := [column for column in some if widths[column] < most[column]]):
            for column in growing[:spare]:
                widths[column], spare = widths[column] + 1, spare - 1
    shown, used = dict[Column, int](), -GAP
    for column in filter(widths.__contains__, table.columns):
        used += GAP + widths[column]
        if used > width and shown:  # half a figure would be a wrong one
            break
        shown[column] = widths[column]
    return shown


def _aligned(cell: Cell, column: Column, width: int) -> Text:
    if callable(cell):
        return fitted(cell(width), width)
    text = Text(shortened(printable(cell), width)) if isinstance(cell, str) else cell
    return fitted(text, width) if column.max_width else Text.assemble(" " * (width - text.cell_len), text)


def row_line(row: Row, widths: Mapping[Column, int]) -> Text:
    """Returns a row's cells under their headings, and then its note."""
    columns = list(widths)
    while columns and columns[-1] not in row.cells:
        columns.pop()
    cells = [_aligned(row.cells.get(column, ""), column, widths[column]) for column in columns]
    return Text(" " * GAP).join([*cells, row.note] if row.note else cells)


def heading_line(title: Text, widths: Mapping[Column, int]) -> Text:
    (_, title_width), *others = widths.items()
    headings = (_aligned(column.heading, column, width) for column, width in others)
    return Text(" " * GAP).join([fitted(title, title_width), *headings])
