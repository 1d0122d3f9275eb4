"""Every case is laid out alike, so that one can be read like another."""

import ast

import pytest

from stallwatch.analyzers.registry import CASES
from support.command import PROJECT

PARTS = ("constant", "thresholds", "type", "judge", "helper", "finding", "CASE")
MODULES = sorted((PROJECT / "analyzers/cases").glob("[a-z]*.py"))


def part_of(node):
    if isinstance(node, ast.FunctionDef):
        return {"judge": "judge", "_finding": "finding", "_findings": "finding"}.get(node.name, "helper")
    if isinstance(node, ast.ClassDef):
        return "thresholds" if node.name.endswith("Limits") else "type"
    return "CASE" if ast.unparse(node).startswith("CASE =") else "constant"


def test_each_module_is_registered_under_its_name():
    assert sorted(module.stem.replace("_", "-") for module in MODULES) == sorted(CASES)


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.stem)
def test_its_parts_come_in_one_order(module):
    parts = [part_of(node) for node in ast.parse(module.read_text()).body]
    assert parts == sorted(parts, key=PARTS.index) and {"judge", "CASE"} <= set(parts)
