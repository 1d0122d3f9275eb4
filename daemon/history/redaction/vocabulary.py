"""Collects the words of stallwatch's own messages. Any other word in a stored sentence came from the node."""

import ast
import errno
import os
import re
from collections.abc import Iterator
from functools import cache, lru_cache
from pathlib import Path

import stallwatch
from stallwatch.schema.signals import Signals
from stallwatch.schema.steps import PhaseShares

WORD = re.compile(r"\w+")
# Only these texts of a case's page can reach a verdict. The others name models and companies, as a private name may.
STORED_OF_PAGE = ("title", "fix")


def _literals(source: Path) -> Iterator[str]:
    """Yields a module's string literals, but not its docstrings, nor what only `explain` prints."""
    todo: list[object] = [ast.parse(source.read_bytes())]  # `ast.walk` takes longer than the parser
    for node in todo:
        if type(node) is list:
            todo += node
        elif type(node) is ast.Constant:
            if isinstance(node.value, str):
                yield node.value
        elif type(node) is ast.Expr and type(node.value) is ast.Constant:
            continue
        elif type(node) is ast.Call and type(node.func) is ast.Name and node.func.id == "Page":
            todo += [one.value for one in node.keywords if one.arg in STORED_OF_PAGE]
        elif isinstance(node, ast.AST) and type(node) is not ast.Name:
            todo += [getattr(node, name) for name in node._fields]


@cache
def own_words() -> frozenset[str]:
    """Returns, in lower case, the words of the code that writes into a history, and of the system's error messages.

    They are read from the installed sources, so that a new message needs no entry anywhere.
    """
    package = Path(stallwatch.__file__).parent
    left_out = (package / "cli", package / "daemon/history", package / "daemon/metrics")
    folders = (Path(folder) for folder, _, _ in os.walk(package, followlinks=True))  # an install may be made of links
    sources = [
        one for folder in folders if not any(map(folder.is_relative_to, left_out)) for one in folder.glob("*.py")
    ]
    texts = [text for source in sources for text in _literals(source)]
    texts += (*map(os.strerror, errno.errorcode), *Signals.__struct_fields__, *PhaseShares.__struct_fields__)
    return frozenset(WORD.findall(" ".join(texts).lower()))


@lru_cache(1 << 14)
def is_own_word(word: str) -> bool:
    """Tells whether a word is ours, also as a plural or with numbers in it, as in `nvme0n1` or `0x3b`.

    Hex digits with no `0x` are no number, since they spell names such as `ada`, and the ids of containers.
    """
    word, known = word.lower(), own_words()
    if word in known or re.fullmatch(r"[\d_]+|0x[0-9a-f]+", word):
        return True
    pieces = [letters for piece in re.split(r"\d+", word) if (letters := piece.strip("_"))]
    is_scattered = len(pieces) > 1 and max(map(len, pieces)) < 3  # as in a serial number
    if is_scattered or re.fullmatch(r"[0-9a-f]{8,}", word):
        return False
    return all(len(piece) < 2 or piece in known or piece.removesuffix("s") in known for piece in pieces)
