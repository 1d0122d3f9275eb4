"""Builds a flame graph of what changed between two profiles."""

import heapq
from collections import Counter
from collections.abc import Iterator

from stallwatch.cli.flames.svg import Graph
from stallwatch.cli.flames.tree import Node, tree_of_sorted
from stallwatch.probes.files.profiles.sorted_stacks import Weighted, in_order, total_weight
from stallwatch.util.profiles import Folded

# The deepest colour takes at least this change, so that noise stays pale.
MIN_FULL_CHANGE = 0.1


def _scaled(folded: Folded, factor: int) -> Iterator[Weighted]:
    return ((stack, weight * factor) for stack, weight in in_order(folded))


def _weights_in(root: Node, folded: Folded) -> Counter[Node]:
    """Returns what each frame of a tree weighs in a profile."""
    weights = Counter[Node]()
    for stack, weight in folded.items():
        node = root
        for name in stack.split(";"):
            if (callee := node.children.get(name)) is None:
                break
            node = callee
        weights[node] += weight
    for node in reversed(list(root.walk(0))):
        if node.parent:
            weights[node.parent] += weights[node]
    return weights


def difference_graph(before: Folded, after: Folded, watched_s: tuple[float, float] = (0, 0)) -> Graph:
    """Returns a graph in which frames that grew are red, and those that shrank are blue.

    A frame is as wide as its mean on the two sides, so that one shows even if only one side has it. Where both lengths
    are known, time per second is compared: by shares, all else would seem to grow when a job is held up.
    """
    timed = all(watched_s)
    whole_a, whole_b = (
        max(1, round(1e6 * seconds) if timed else total_weight(side))
        for side, seconds in zip((before, after), watched_s, strict=True)
    )
    # Each side is multiplied by the other's whole, which puts both on one scale with no rounding.
    root = tree_of_sorted(heapq.merge(_scaled(before, whole_b), _scaled(after, whole_a)))
    in_before = _weights_in(root, before)

    def amounts(node: Node) -> tuple[float, float]:
        return in_before[node] / whole_a, (node.weight - in_before[node] * whole_b) / (whole_a * whole_b)

    def change(node: Node) -> float:
        first, second = amounts(node)
        return (second - first) / max(amounts(root))

    full = max(MIN_FULL_CHANGE, *(abs(change(node)) for node in root.walk(root.weight * MIN_FULL_CHANGE / 4)))

    def fill(node: Node) -> str:
        delta = change(node)
        strength, end = min(1.0, abs(delta) / full) ** 0.7, (240, 96, 84) if delta > 0 else (84, 150, 240)
        return "#" + "".join(f"{round(226 + strength * (part - 226)):02x}" for part in end)

    caption = f"Red has {'more time a second' if timed else 'a larger share'} in B than in A, and blue less."
    tooltip = "{:.3f} s a second in A, {:.3f} in B" if timed else "{:.1%} in A, {:.1%} in B"
    return Graph(root, caption, fill, lambda node: tooltip.format(*amounts(node)))
