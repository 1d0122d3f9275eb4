"""Builds a call tree from folded stacks, for the SVG and for `top`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from stallwatch.text import printable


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

    def find(self, other: "Node") -> "Node | None":
        """Returns the node under this root that has the same stack as `other`, which is from another tree."""
        names, node = list[str](), other
        while node.parent:
            names, node = [node.name, *names], node.parent
        found: Node | None = self
        for name in names:
            found = found.children.get(name) if found else None
        return found

    @property
    def layer(self) -> Literal["process", "python", "native", "kernel"]:
        if self.depth <= 1:
            return "process"
        return "native" if self.name.startswith("[") else "python" if self.name.endswith(")") else "kernel"


def build_tree(folded: Mapping[str, int]) -> Node:
    root = Node("all")
    for frames, weight in sorted((printable(stack).split(";"), weight) for stack, weight in folded.items()):
        node = root
        for name in frames:
            if name not in node.children:
                node.children[name] = Node(name, node, start=root.weight, depth=node.depth + 1)
            node = node.children[name]
            node.weight += weight
        root.weight += weight
    return root
