"""Builds a call tree from folded stacks, for the SVG and for `top`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from stallwatch.probes.files.profiles.sorted_stacks import Weighted, in_order
from stallwatch.text import printable
from stallwatch.util.profiles import Folded

# A tree keeps as many of the heaviest frames as fit in this, which is about 80,000. No screen has room for more.
MAX_TREE_BYTES = 40 << 20
NODE_BYTES = 450


@dataclass(eq=False)
class Node:
    """Is one frame of the call tree. Its weight includes that of its callees."""

    name: str
    parent: "Node | None" = None
    weight: int = 0
    start: int = 0
    """The weight of all that lies to its left."""
    depth: int = 0
    children: dict[str, "Node"] = field(default_factory=dict)

    def walk(self, min_weight: float) -> Iterator["Node"]:
        """Yields this node and its descendants, left to right, leaving out those lighter than `min_weight`."""
        todo = [self]
        while todo:
            node = todo.pop()
            yield node
            todo += (child for child in reversed(node.children.values()) if child.weight >= min_weight)

    @property
    def layer(self) -> Literal["process", "python", "native", "kernel"]:
        if self.depth <= 1:
            return "process"
        return "native" if self.name.startswith("[") else "python" if self.name.endswith(")") else "kernel"


def _callers_with_callees(stacks: Iterable[Weighted]) -> Iterator[Weighted]:
    """Reorders stacks from the order of their text, so that all that begin with the same frames are adjacent.

    As text, `a;b1` comes between `a;b` and `a;b;c`. With a semicolon after each, it does not.
    """
    held: list[tuple[str, Weighted]] = []
    for weighted in stacks:
        key = weighted[0] + ";"
        while held and held[-1][0] <= key:
            yield held.pop()[1]
        held.append((key, weighted))
    yield from (weighted for _, weighted in reversed(held))


class _HeaviestFrames:
    """Keeps the frames that rank above `cut`, and raises that whenever they outgrow `MAX_TREE_BYTES`."""

    def __init__(self) -> None:
        self.cut = (0, 0)
        """A weight and a negated depth. Of frames that weigh the same, the deepest are left out first."""
        self.frames: list[tuple[int, int, int, str]] = []
        """The start, depth, weight and name of each."""
        self._size_bytes = 0

    def add(self, start: int, depth: int, weight: int, name: str) -> None:
        self.frames.append((start, depth, weight, name))
        self._size_bytes += NODE_BYTES + len(name)
        if self._size_bytes > MAX_TREE_BYTES:
            ranks = [(weight, -depth) for _, depth, weight, _ in self.frames]
            self.cut = sorted(ranks)[len(ranks) // 2]
            self.frames = [frame for frame, rank in zip(self.frames, ranks, strict=True) if rank > self.cut]
            self._size_bytes = sum(NODE_BYTES + len(frame[3]) for frame in self.frames)


def tree_of_sorted(stacks: Iterable[Weighted]) -> Node:
    """Builds the call tree, in one pass, of stacks that come in the order of their text. A stack may repeat.

    The lightest frames of a large profile are left out. Their weight stays in their callers, so all weights are exact.
    """
    heaviest, total = _HeaviestFrames(), 0
    names: list[str] = []
    starts: list[int] = []  # for each of `names`, the total at which that frame began

    def end_frames(first: int) -> None:
        for index in range(first, len(names)):
            if (total - starts[index], -index - 1) <= heaviest.cut:
                break  # its callees weigh no more
            heaviest.add(starts[index], index + 1, total - starts[index], names[index])

    for stack, weight in _callers_with_callees(stacks):
        following, shared = stack.split(";"), 0
        for name, other in zip(names, following, strict=False):
            if name != other:
                break
            shared += 1
        end_frames(shared)
        names, starts[shared:] = following, [total] * (len(following) - shared)
        total += weight
    end_frames(0)
    path = [Node("all", weight=total)]
    for start, depth, weight, name in sorted(heaviest.frames):
        parent = path[depth - 1]
        parent.children[name] = node = Node(printable(name), parent, weight, start, depth)
        path[depth:] = [node]
    return path[0]


def build_tree(folded: Folded) -> Node:
    """Returns the call tree of a profile, as `tree_of_sorted` builds it."""
    return tree_of_sorted(in_order(folded))
