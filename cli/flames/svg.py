"""Draws a flame graph as SVG. It is readable without its script, which adds zoom and search."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from html import escape
from importlib import resources

from stallwatch.cli.flames.tree import Node, build_tree
from stallwatch.text import duration, printable
from stallwatch.util.profiles import MICROSECONDS, Folded

WIDTH, MARGIN, ROW, FOOTER = 1200, 10, 17, 24
CHAR_WIDTH = 7.25
MIN_FRAME_WIDTH = 0.1
MAX_FRAMES = 4000
MAX_NAME = 240
LEGEND = "Yellow is Python, green native code, orange the kernel."

STYLE = """
.flame text { font: 12px monospace; fill: var(--ink, #1c1c1c) }
.flame .frame text { fill: #1c1c1c }
.flame .title { font-size: 16px; font-weight: bold }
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
    room = int((width - 6) / CHAR_WIDTH)
    return name if len(name) <= room else name[: room - 2] + ".." if room > 3 else ""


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
        """Returns the frames that are wide enough to draw, left to right, and at most the `MAX_FRAMES` heaviest."""
        nodes = list(self.root.walk(self.root.weight * MIN_FRAME_WIDTH / WIDTH))
        kept = set(sorted(nodes, key=lambda node: (-node.weight, node.depth))[:MAX_FRAMES])
        return [node for node in nodes if node in kept]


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


def _frame(graph: Graph, node: Node, bottom: int) -> str:
    scale = (WIDTH - 2 * MARGIN) / graph.root.weight
    x, y, width = MARGIN + node.start * scale, bottom - ROW * (node.depth + 1), node.weight * scale
    name, case = escape(node.name[:MAX_NAME]), graph.blame(node)
    details = escape(graph.tooltip(node) + (f"; blamed by {printable(case)}" if case else ""))
    return (
        f'<g class="frame{" guilty" if case else ""}" data-name="{name}" data-start="{node.start}"'
        f' data-weight="{node.weight}" data-depth="{node.depth}"><title>{name} ({details})</title>'
        f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{ROW - 1}" rx="2" fill="{graph.fill(node)}"/>'
        f'<text x="{x + 3:.1f}" y="{y + 12}">{escape(_label(node.name, width))}</text></g>'
    )


def _svg(graph: Graph, top: int, before: str = "", after: str = "") -> str:
    nodes = graph.nodes()
    bottom = top + ROW * (max(node.depth for node in nodes) + 1)
    return "\n".join(
        [
            f'<svg class="flame" xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{bottom + FOOTER}"'
            f' viewBox="0 0 {WIDTH} {bottom + FOOTER}" data-margin="{MARGIN}" data-char-width="{CHAR_WIDTH}">{before}',
            f'<text class="details" x="{MARGIN}" y="{bottom + 16}"> </text>',
            f'<text class="matched" x="{WIDTH - MARGIN}" y="{bottom + 16}" text-anchor="end"> </text>',
            *(_frame(graph, node, bottom) for node in nodes),
            f"{after}</svg>\n",
        ]
    )


def inline(graph: Graph) -> str:
    """Returns the SVG for an HTML page that has `STYLE` and `script`, and a search field in the same figure."""
    return _svg(graph, 4).replace(' xmlns="http://www.w3.org/2000/svg"', "", 1)


def draw(graph: Graph, title: str) -> str:
    """Returns a standalone SVG file, with its title, style and script."""
    head = (
        f"<style>{STYLE}</style>",
        '<rect width="100%" height="100%" fill="#fbfaf7"/>',
        f'<text class="title" x="{MARGIN}" y="22">{escape(printable(title))}</text>',
        f'<text x="{MARGIN}" y="40">{escape(graph.caption)} Click a frame to zoom; / searches; Esc resets.</text>',
        f'<text class="search button" x="{WIDTH - MARGIN}" y="22">Search</text>',
        f'<text class="reset button" x="{WIDTH - MARGIN - 70}" y="22">Reset</text>',
    )
    tail = f"<script><![CDATA[\n{script()}]]></script>"
    return '<?xml version="1.0" encoding="UTF-8"?>\n' + _svg(graph, 52, "\n".join(head), tail)
