"""Draws the flame graph screen of `top`, with callers above and callees below."""

import threading
from collections.abc import Callable
from typing import ClassVar

from rich.cells import set_cell_size
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import Screen
from textual.widgets import Static

from stallwatch.cli.flames.svg import colour
from stallwatch.cli.flames.tree import Node, build_tree
from stallwatch.cli.top.screens import key_bar
from stallwatch.errors import StallwatchError
from stallwatch.text import printable
from stallwatch.util.profiles import Folded

MIN_LABEL_CELLS = 4
KEYS = (("←↑↓→", "move"), ("Enter", "zoom in or out"), ("f", "refresh"), ("Esc", "back"))


def _widest_first(root: Node) -> Node:
    """Reorders each frame's callees by weight, so that the frames with room for a name are on the left."""
    for node in root.walk(0):
        node.children, start = dict(sorted(node.children.items(), key=lambda item: -item[1].weight)), node.start
        for callee in node.children.values():
            callee.start, start = start, start + callee.weight
    return root


class FlameScreen(Screen[None]):
    """Shows a flame graph in which the arrow keys select a frame and Enter zooms."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left", "sideways(-1)"),
        Binding("right", "sideways(1)"),
        Binding("up", "caller"),
        Binding("down", "callee"),
        Binding("enter", "zoom"),
        Binding("f", "load"),
    ]

    def __init__(self, read: Callable[[], tuple[Folded, str]]) -> None:
        """Takes `read`, which returns the stacks, and their period as text if that is in the past."""
        super().__init__()
        self._read, self._period = read, ""
        self._root = self._zoomed = self._selected = Node("all")
        self._placeholder = "Loading..."

    def compose(self) -> ComposeResult:
        yield Static(id="flame-title", classes="bar")
        yield Static(id="flame")
        yield Static(key_bar(KEYS, 80), classes="bar keys")

    def on_mount(self) -> None:
        self.action_load()

    def on_resize(self) -> None:
        self._draw()

    def _show_tree(self, root: Node, placeholder: str) -> None:
        """Draws a tree of stacks from its root, or the `placeholder` if it is empty."""
        self._root = self._zoomed = self._selected = root
        self._placeholder = placeholder
        self._draw()

    def action_load(self) -> None:
        def load() -> None:
            try:
                folded, self._period = self._read()
                self.call_later(
                    self._show_tree, _widest_first(build_tree(folded)), "No samples yet. Press f to look again."
                )
            except StallwatchError as error:
                self.call_later(self._show_tree, Node("all"), str(error))

        threading.Thread(target=load, daemon=True).start()

    def action_sideways(self, step: int) -> None:
        row = [node for node in self._visible() if node.depth == self._selected.depth]
        self._select(row[(row.index(self._selected) + step) % len(row)] if self._selected in row else self._zoomed)

    def action_caller(self) -> None:
        if self._selected is self._zoomed:
            self._zoomed = self._zoomed.parent or self._zoomed
        self._select(self._selected.parent or self._selected)

    def action_callee(self) -> None:
        self._select(max(self._selected.children.values(), key=lambda node: node.weight, default=self._selected))

    def action_zoom(self) -> None:
        self._zoomed = self._root if self._selected is self._zoomed else self._selected
        self._draw()

    def _select(self, node: Node) -> None:
        self._selected = node
        if node not in self._visible():  # narrower than a cell
            self._zoomed = node.parent or node
        self._draw()

    def _visible(self) -> list[Node]:
        return list(self._zoomed.walk(self._zoomed.weight / max(1, self.size.width)))

    def _draw(self) -> None:
        title, graph = self.query_one("#flame-title", Static), self.query_one("#flame", Static)
        if not self._root.weight:
            title.update(" Flame graph")
            graph.update(Text(printable(self._placeholder), "italic"))
            return
        selected, zoomed = self._selected, self._zoomed
        line = Text(
            f" {selected.weight / self._root.weight:.1%} of {self._root.weight / 1e6:.1f} s on CPU: {selected.name}"
        )
        if line.cell_len + len(self._period) + 2 < self.size.width:
            line.append(self._period.rjust(self.size.width - line.cell_len - 1), "dim")
        title.update(line)
        scale, rows = self.size.width / zoomed.weight, dict[int, Text]()
        for node in self._visible():
            row = rows.setdefault(node.depth, Text(no_wrap=True))
            left, right = (int((edge - zoomed.start) * scale) for edge in (node.start, node.start + node.weight))
            style = "bold white on #1d4ed8" if node is selected else f"#101010 on {colour(node)}"
            name = node.name if right - left >= MIN_LABEL_CELLS else ""
            row.append(" " * (left - row.cell_len))
            row.append(set_cell_size((">" if node is selected else "▏") + name, right - left), style)
        first = max(0, selected.depth - zoomed.depth - (self.size.height - 2) + 3)
        graph.update(Text("\n", no_wrap=True).join([rows[depth] for depth in sorted(rows)][first:]))
