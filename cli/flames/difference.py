"""A flame graph of what changed between two profiles."""

from collections import Counter

from stallwatch.cli.flames.svg import Graph
from stallwatch.cli.flames.tree import Node, build_tree
from stallwatch.util.profiles import Folded

WHOLE = 10**7
# The deepest colour takes at least this change, so that noise stays pale.
LEAST_FULL_CHANGE = 0.1


def difference(before: Folded, after: Folded, watched_s: tuple[float, float] = (0, 0)) -> Graph:
    """A frame is as wide as its mean on the two sides, so that one shows that only either has.

    Where both lengths are known, time a second is compared: by shares, all else would grow when a job is held up.
    """
    sides, timed = (before, after), all(watched_s)
    wholes = [1e6 * seconds if timed else sum(side.values()) for side, seconds in zip(sides, watched_s, strict=True)]
    old, new = (
        {stack: max(1, round(WHOLE * weight / whole)) for stack, weight in side.items()}
        for side, whole in zip(sides, wholes, strict=True)
    )
    root, trees = build_tree(Counter(old) + Counter(new)), (build_tree(old), build_tree(new))

    def amounts(node: Node) -> list[float]:
        return [found.weight / WHOLE if (found := tree.find(node)) else 0.0 for tree in trees]

    def change(node: Node) -> float:
        first, second = amounts(node)
        return (second - first) * WHOLE / max(tree.weight for tree in trees)

    full = max(LEAST_FULL_CHANGE, *(abs(change(node)) for node in root.walk(root.weight * LEAST_FULL_CHANGE / 4)))

    def paint(node: Node) -> str:
        moved = change(node)
        strength, end = min(1.0, abs(moved) / full) ** 0.7, (240, 96, 84) if moved > 0 else (84, 150, 240)
        return "#" + "".join(f"{round(226 + strength * (part - 226)):02x}" for part in end)

    caption = f"Red has {'more time a second' if timed else 'a larger share'} in B than in A, and blue less."
    told = "{:.3f} s a second in A, {:.3f} in B" if timed else "{:.1%} in A, {:.1%} in B"
    return Graph(root, caption, paint, lambda node: told.format(*amounts(node)))
