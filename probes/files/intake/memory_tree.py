"""Holds in memory a copy of `/proc` and `/sys` that came in an archive."""

from collections import defaultdict
from collections.abc import Sequence

from stallwatch.probes.host import Tree

# The kernel's own limits.
MAX_PATH, MAX_NAME = 4096, 255
_IN_SYS = {"block", "bus", "class", "dev", "devices", "firmware", "fs", "hypervisor", "kernel", "module", "power"}


def is_of_a_tree(top: str, name: str) -> bool:
    """Returns whether `top/name` is the kernel's, and not just in a folder that somebody called proc or sys."""
    return (top == "sys" and name in _IN_SYS) or (top == "proc" and "." not in name)


def tree_start(parts: Sequence[str]) -> int | None:
    """Returns the index of the `proc` or `sys` in a path's parts, or None if the path is in no copied tree."""
    return next((at for at in range(len(parts) - 1) if is_of_a_tree(parts[at], parts[at + 1])), None)


class MemoryTree(Tree):
    """Answers a probe's reads as `Tree` does, from the archive members that were added to it."""

    def __init__(self, name: str) -> None:
        super().__init__("/")
        self.root, self.name = "", name
        self._files: dict[str, bytes] = {}
        self._links: dict[str, str] = {}
        self._folders: defaultdict[str, set[str]] = defaultdict(set)

    def add(self, parts: Sequence[str], content: bytes | str | None) -> None:
        """Adds an entry. `content` is a file's bytes, a link's target, or None for a folder."""
        path = "/".join(("", *parts))
        if len(path) > MAX_PATH or max(map(len, parts)) > MAX_NAME:
            return
        if content is None:
            self._folders.setdefault(path, set())
        elif isinstance(content, str):
            self._links[path] = content
        else:
            self._files[path] = content
        while path:
            path, _, name = path.rpartition("/")
            if name in self._folders[path]:
                break
            self._folders[path].add(name)

    def _target(self, path: str) -> str | None:
        return self._links.get(path)

    def data(self, path: str) -> bytes | None:
        return self._files.get(self.resolve(path))

    def names(self, path: str) -> list[str]:
        return sorted(self._folders.get(self.resolve(path) or "?", ()))

    def folders(self, path: str) -> list[str]:
        found = self.resolve(path)
        return [name for name in self.names(path) if f"{found}/{name}" in self._folders]

    def exists(self, path: str) -> bool:
        return bool(found := self.resolve(path)) and (found in self._files or found in self._folders)

    def link(self, path: str) -> str | None:
        folder, _, name = path.rpartition("/")
        return self._links.get(f"{self.resolve(folder)}/{name}")
