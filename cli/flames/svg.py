"""Draws a flame graph as SVG. It is readable without its script, which adds zoom and search.

The root is at the top and the widest callee at the left, so a graph of any depth opens on its widest frames.
"""

import heapq
import re
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from html import escape
from importlib import resources
from itertools import count
from typing import NamedTuple

from stallwatch.cli.flames.tree import Node, build_tree
from stallwatch.text import duration, printable
from stallwatch.util.profiles import MICROSECONDS, Folded

WIDTH, MARGIN, ROW, FOOTER = 1200, 10, 17, 24
CHAR_WIDTH = 7.25
MIN_FRAME_WIDTH, MIN_LABEL_WIDTH = 0.2, 36
# So many rows are shown below the last one that has a label. A zoom shows the rest.
UNLABELLED_ROWS = 2
MAX_FRAMES = 4000
MAX_NAME, MAX_TITLE = 240, 104
LEGEND = "Yellow is Python, green native code, orange the kernel."
READING = "Each function is above those that it calls, and the widest are at the left."
DEEPER = "Deeper frames are too narrow to label."
_LIBRARY_OR_FILE = re.compile(r"^\[[^\]]*\] | \([^()]*\)$")

STYLE = """
.flame text { font: 12px monospace; fill: var(--ink, #1c1c1c) }
.flame .frame text { fill: #1c1c1c }
.flame .title { font-size: 16px; font-weight: bold }
.flame .quiet { fill: var(--quiet, #59636e) }
.frame, .button { cursor: pointer }
.frame:hover rect { stroke: #1c1c1c }
.frame.guilty rect { fill: #b3140f }
.flame .frame.guilty text { fill: #fff; font-weight: bold }
.frame.match rect { fill: #c44fd0 }
.flame .button { fill: #0b57d0; text-anchor: end }
"""


def colour(node: Node) -> str:
    """Returns the colour of a frame's layer, in a shade that is always the same for the same name."""
    shade = zlib.crc32(node.name.encode()) % 64
    red, green, blue = {
        "process": (140 + shade // 2, 180, 225),
        "python": (225 + shade // 4, 205 + shade // 3, 105),
        "native": (140, 190 + shade // 2, 140),
        "kernel": (240, 130 + shade // 2, 70),
    }[node.layer]
    return f"#{red:02x}{green:02x}{blue:02x}"


def _label(name: str, width: float) -> str:
    """Returns what fits of a frame's name, dropping its file or library first, then its class. So does flame.js."""
    if width < MIN_LABEL_WIDTH:
        return ""
    room, function = int((width - 6) / CHAR_WIDTH), _LIBRARY_OR_FILE.sub("", name)
    method = function.rpartition(".")[2] if name.endswith(")") else function
    return next((text for text in (name, function, method) if len(text) <= room), method[: room - 1] + "…")


class _Frame(NamedTuple):
    """Places a node. `start` is the weight of all that is drawn to its left."""

    node: Node
    start: int


@dataclass(frozen=True)
class Graph:
    """Describes a flame graph: its tree, its caption, and how each frame is coloured and explained."""

    root: Node
    caption: str
    fill: Callable[[Node], str]
    tooltip: Callable[[Node], str]
    """Returns what follows a frame's name in its tooltip."""
    blame: Callable[[Node], str | None] = lambda _: None
    """Returns the case whose verdict is attributed to a frame, if any."""

    def nodes(self) -> list[Node]:
        """Returns the frames to draw: of those that are wide enough to see, the `MAX_FRAMES` widest, widest first."""
        least, order = self.root.weight * MIN_FRAME_WIDTH / WIDTH, count(1)
        found, todo = list[Node](), [(0, 0, self.root)]
        while todo and len(found) < MAX_FRAMES:
            found.append(node := heapq.heappop(todo)[2])
            wide = (child for child in node.children.values() if child.weight >= least)
            for child in sorted(wide, key=lambda child: child.name):
                heapq.heappush(todo, (-child.weight, next(order), child))
        return found


def graph_of(folded: Folded, unit: str = MICROSECONDS, *, off_cpu: bool = False) -> Graph:
    """Returns the graph of one profile, coloured by layer."""
    root, is_time = build_tree(folded), unit == MICROSECONDS

    def tooltip(node: Node) -> str:
        amount = f"{node.weight / 1000:,.0f} ms" if is_time else f"{node.weight:,} {unit}"
        return f"{amount}, {node.weight / root.weight:.1%}"

    caption = f"{duration(root.weight / 1e6)} of {'waiting' if off_cpu else 'CPU time'}. {LEGEND}"
    return Graph(root, caption if is_time else f"Widths count {unit}: {root.weight:,} in all.", colour, tooltip)


def script() -> str:
    return resources.files("stallwatch.cli.flames").joinpath("flame.js").read_text()


def _lay_out(graph: Graph) -> list[_Frame]:
    """Returns the frames from left to right, each before its callees."""
    frames, free = list[_Frame](), dict[Node | None, int]()
    for node in graph.nodes():
        start = free[node] = free.get(node.parent, 0)
        free[node.parent] = start + node.weight
        frames.append(_Frame(node, start))
    return sorted(frames, key=lambda frame: (frame.start, frame.node.depth))


def _frame(graph: Graph, frame: _Frame, scale: float, top: int, rows: int) -> str:
    node = frame.node
    x, y, width = MARGIN + frame.start * scale, top + ROW * node.depth, node.weight * scale
    name, case = escape(node.name[:MAX_NAME]), graph.blame(node)
    details = escape(graph.tooltip(node) + (f"; blamed by {printable(case)}" if case else ""))
    hidden = ' display="none"' if node.depth >= rows else ""
    return (
        f'<g class="frame{" guilty" if case else ""}" data-name="{name}" data-start="{frame.start}"'
        f' data-weight="{node.weight}" data-depth="{node.depth}"{hidden}><title>{name} ({details})</title>'
        f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{ROW - 1}" rx="2" fill="{graph.fill(node)}"/>'
        f'<text x="{x + 3:.1f}" y="{y + 12}">{escape(_label(node.name[:MAX_NAME], width))}</text></g>'
    )


def _svg(graph: Graph, top: int, before: str = "", after: str = "") -> str:
    """Returns the `svg` element. Its frames begin at `top`, under a line for the script's messages."""
    frames, scale = _lay_out(graph), (WIDTH - 2 * MARGIN) / graph.root.weight
    all_rows = 1 + max(node.depth for node, _ in frames)
    labelled_rows = 1 + max(node.depth for node, _ in frames if node.weight * scale >= MIN_LABEL_WIDTH)
    rows = min(all_rows, labelled_rows + UNLABELLED_ROWS)
    height = top + ROW * rows + FOOTER
    return "\n".join(
        [
            f'<svg class="flame" xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}"'
            f' viewBox="0 0 {WIDTH} {height}" data-margin="{MARGIN}" data-char-width="{CHAR_WIDTH}"'
            f' data-label-width="{MIN_LABEL_WIDTH}" data-row="{ROW}" data-rows="{rows}"'
            f' data-unlabelled-rows="{UNLABELLED_ROWS}">{before}',
            f'<text class="details" x="{MARGIN}" y="{top - 6}"> </text>',
            f'<text class="matched" x="{WIDTH - MARGIN}" y="{top - 6}" text-anchor="end"> </text>',
            *(_frame(graph, frame, scale, top, rows) for frame in frames),
            f'<text class="deeper quiet" x="{MARGIN}" y="{height - 8}"'
            f' display="{"inline" if rows < all_rows else "none"}">{DEEPER}</text>',
            f"{after}</svg>\n",
        ]
    )


def inline(graph: Graph) -> str:
    """Returns the SVG for an HTML page that has `STYLE` and `script`, and a search field in the same figure."""
    return _svg(graph, 20).replace(' xmlns="http://www.w3.org/2000/svg"', "", 1)


def draw(graph: Graph, title: str) -> str:
    """Returns a standalone SVG file, with its title, style and script."""
    title = printable(title)
    title = title if len(title) <= MAX_TITLE else f"{title[: MAX_TITLE // 2]}…{title[-MAX_TITLE // 2 :]}"
    head = (
        f"<style>{STYLE}</style>",
        '<rect width="100%" height="100%" fill="#fbfaf7"/>',
        f'<text class="title" x="{MARGIN}" y="22">{escape(title)}</text>',
        f'<text x="{MARGIN}" y="40">{escape(graph.caption)}</text>',
        f'<text class="quiet" x="{MARGIN}" y="56">{READING} Click a frame to zoom; / searches; Esc resets.</text>',
        f'<text class="search button" x="{WIDTH - MARGIN}" y="22">Search</text>',
        f'<text class="reset button" x="{WIDTH - MARGIN - 70}" y="22">Reset</text>',
    )
    tail = f"<script><![CDATA[\n{script()}]]></script>"
    return '<?xml version="1.0" encoding="UTF-8"?>\n' + _svg(graph, 80, "\n".join(head), tail)
