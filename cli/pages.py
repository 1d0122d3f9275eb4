"""Formats each case's page, for `explain` and for `docs/cases.md`. Run this module to print the latter."""

import textwrap
from typing import Any

import msgspec

from stallwatch.analyzers.case import Case
from stallwatch.analyzers.registry import CASES

INTRODUCTION = """\
# Cases

`stallwatch explain CASE` prints the same pages. Each says how the case was proven: **lab** is a real fault on a real
kernel, **real file** is a file from someone's machine, and **simulated** is a tree or samples that we made.
The figures of incidents are other people's, and are never used as thresholds. Thresholds go in the table
`[cases.CASE]` of the [config](configuration.md).
"""


def _thresholds(case: Case[Any]) -> dict[str, Any]:
    return {name: value for name, value in msgspec.structs.asdict(case.limits()).items() if name != "enabled"}


def sections(case: Case[Any]) -> list[tuple[str, str]]:
    """Returns the label and the text of each section of a case's page."""
    page = case.page
    thresholds = (
        f"`{name}` (unset)" if value is None else f"`{name} = {value}`" for name, value in _thresholds(case).items()
    )
    return [
        ("Raised", page.raised),
        ("Quiet", page.quiet),
        ("Cost", page.cost),
        ("Fix", page.fix),
        ("Thresholds", ", ".join(thresholds)),
        ("Proven", f"{page.proof}. {page.proof_detail}"),
        *(("Incident", incident) for incident in page.incidents),
    ]


def page_json(case: Case[Any]) -> dict[str, Any]:
    return {"case": case.id, **msgspec.to_builtins(case.page), "thresholds": _thresholds(case)}


def markdown() -> str:
    """Returns the text of `docs/cases.md`."""
    parts = [INTRODUCTION]
    for case in CASES.values():
        parts.append(f"## {case.id}\n\n{case.page.title}.\n")
        items = (f"- **{label}:** {text}" for label, text in sections(case))
        parts.append(
            "".join(textwrap.fill(item, 120, subsequent_indent="  ", break_on_hyphens=False) + "\n" for item in items)
        )
    return "\n".join(parts)


if __name__ == "__main__":
    print(markdown(), end="")
