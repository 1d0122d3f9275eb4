"""Builds a flame graph of what changed between two profiles."""

from collections import Counter

from stallwatch.cli.flames.svg import Graph
from stallwatch.cli.flames.tree import Node, build_tree
from stallwatch.util.profiles import Folded

# Both profiles are scaled to integers, in which this is one second a second, or all of an untimed profile.
SCALE = 10**7
# The deepest colour takes at least this change, so that noise stays pale.
MIN_FULL_CHANGE = 0.1


def difference_graph(before: Folded, after: Folded, watched_s: tuple[float, float] = (0, 0)) -> Graph:
    """Returns a graph in which frames that grew are red, and those that shrank are blue.

    A frame is as wide as its mean on the two sides, so that one shows even if only one side has it. Where both lengths
    are known, time per second is compared: by shares, all else would seem to grow when a job is held up.
    """
    sides, timed = (before, after), all(watched_s)
    totals = [1e6 * seconds if timed else sum(side.values()) for side, seconds in zip(sides, watched_s, strict=True)]
    old, new = (
        {stack: max(1, round(SCALE * weight / total)) for stack, weight in side.items()}
        for side, total in zip(sides, totals, strict=True)
    )
    root, trees = build_tree(Counter(old) + Counter(new)), (build_tree(old), build_tree(new))

    def amounts(node: Node) -> list[float]:
        return [found.weight / SCALE if (found := tree.find(node)) else 0.0 for tree in trees]

    def change(node: Node) -> float:
        first, second = amounts(node)
        return (second - first) * SCALE / max(tree.weight for tree in trees)

    full = max(MIN_FULL_CHANGE, *(abs(change(node)) for node in root.walk(root.weight * MIN_FULL_CHANGE / 4)))

    def fill(node: Node) -> str:
        delta = change(node)
        strength, end = min(1.0, abs(delta) / full) ** 0.7, (240, 96, 84) if delta > 0 else (84, 150, 240)
        return "#" + "".join(f"{round(226 + strength * (part - 226)):02x}" for part in end)

    caption = f"Red has {'more time a second' if timed else 'a larger share'} in B than in A, and blue less."
    tooltip = "{:.3f} s a second in A, {:.3f} in B" if timed else "{:.1%} in A, {:.1%} in B"
    return Graph(root, caption, fill, lambda node: tooltip.format(*amounts(node)))
