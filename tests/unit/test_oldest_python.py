"""The source runs on Python 3.10. mypy and ruff check names and syntax, but neither looks into a regular expression."""

import ast
import re
from pathlib import Path

import stallwatch

# Atomic groups and possessive quantifiers came with Python 3.11.
TOO_NEW = re.compile(r"\(\?>|(?:(?<![\\(\[])[*+?]|\{\d*,?\d*\})\+")


def too_new(source):
    texts = (node.value for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant))
    return [text for text in texts if isinstance(text, str) and TOO_NEW.search(re.sub(r"[cC]\+\+", "", text))]


def test_no_pattern_needs_a_later_python():
    sources = list(Path(stallwatch.__file__).parent.rglob("*.py"))
    assert len(sources) > 200 and [text for path in sources for text in too_new(path.read_text())] == []


def test_the_search_finds_such_patterns():
    assert len(too_new(r'r"(?>a)", r"[ \t]++", rf"{x}{{1,30}}+", r"\d*+", r"\++", rf"{x}+", "C++"')) == 4
