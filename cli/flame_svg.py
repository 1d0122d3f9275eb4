"""Draws a flame graph as one SVG file. It reads without its script; with it, it zooms and searches."""

import zlib
from collections.abc import Mapping
from html import escape
from importlib import resources

from stallwatch.cli.flame_tree import Node, build_tree
from stallwatch.text import printable

WIDTH, MARGIN, ROW, HEADER, FOOTER = 1200, 10, 17, 52, 30
CHAR_WIDTH = 7.25
NARROWEST = 0.1

STYLE = """
text { font: 12px monospace; fill: #1c1c1c }
#title { font-size: 16px; font-weight: bold }
.frame, .button { cursor: pointer }
.frame:hover rect { stroke: #1c1c1c }
.frame.match rect { fill: #d76be0 }
.button { fill: #0b57d0; text-anchor: end }
"""


def colour(node: Node) -> str:
    """A name always has the same shade."""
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


def draw(folded: Mapping[str, int], title: str, measure: str = "CPU time") -> str:
    root = build_tree(folded)
    scale = (WIDTH - 2 * MARGIN) / root.weight
    nodes = list(root.walk(NARROWEST / scale))
    height = HEADER + ROW * (max(node.depth for node in nodes) + 1) + FOOTER
    frames = []
    for node in nodes:
        x, y, width = MARGIN + node.start * scale, height - FOOTER - ROW * (node.depth + 1), node.weight * scale
        name = escape(node.name)
        frames.append(
            f'<g class="frame" data-name="{name}" data-start="{node.start}" data-weight="{node.weight}"'
            f' data-depth="{node.depth}">'
            f"<title>{name} ({node.weight / 1000:,.0f} ms, {node.weight / root.weight:.1%})</title>"
            f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{ROW - 1}" rx="2" fill="{colour(node)}"/>'
            f'<text x="{x + 3:.1f}" y="{y + 12}">{escape(_label(node.name, width))}</text></g>'
        )
    script = resources.files("stallwatch.cli").joinpath("flame.js").read_text()
    right = WIDTH - MARGIN
    return "\n".join(
        [
            '<?xml version="1.0" encoding="UTF-8"?>',
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}"'
            f' data-margin="{MARGIN}" data-char-width="{CHAR_WIDTH}">',
            f"<style>{STYLE}</style>",
            '<rect width="100%" height="100%" fill="#fbfaf7"/>',
            f'<text id="title" x="{MARGIN}" y="22">{escape(printable(title))}</text>',
            f'<text x="{MARGIN}" y="40">{root.weight / 1e6:,.1f} s of {measure}. Yellow is Python, green'
            " native code, orange the kernel. Click a frame to zoom; / searches; Esc resets.</text>",
            f'<text id="search" class="button" x="{right}" y="22">Search</text>',
            f'<text id="reset" class="button" x="{right - 70}" y="22">Reset</text>',
            f'<text id="details" x="{MARGIN}" y="{height - 10}"> </text>',
            f'<text id="matched" x="{right}" y="40" text-anchor="end"> </text>',
            *frames,
            f"<script><![CDATA[\n{script}]]></script>",
            "</svg>\n",
        ]
    )
