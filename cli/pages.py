"""Formats each case's page for `explain`, and the index of cases. Run this module to print `docs/cases.md`."""

import textwrap
from typing import Any

import msgspec

from stallwatch.analyzers.case import Case
from stallwatch.analyzers.registry import CASES

INTRODUCTION = """\
# Cases

A case is one kind of fault that stallwatch can name. This page lists them all. A command such as
`stallwatch explain cpu-quota` gives a case's full page: when it is raised, what only looks like it, how its cost is
measured, and public incidents of its kind.

Each case was tested in one of three ways:

- **lab:** a real fault was staged on a real kernel, in [the lab](lab.md).
- **real file:** it was tested on a log or dump from somebody's real machine.
- **simulated:** it was tested only on data that we made.

Some parts of a case may be simulated even so, and `explain` says which. To change a threshold, put it in the table
`[cases.CASE]` of the [config](configuration.md#cases).
"""
TERMS = (
    "A stall is a measured loss of time, a risk is harmful but not measured, and a note is advice. Unchecked means"
    " that stallwatch could not see enough to tell."
)


def _thresholds(case: Case[Any]) -> dict[str, Any]:
    return {name: value for name, value in msgspec.structs.asdict(case.limits()).items() if name != "enabled"}


def _thresholds_text(case: Case[Any]) -> str:
    return ", ".join(
        f"`{name}` (unset)" if value is None else f"`{name} = {value}`" for name, value in _thresholds(case).items()
    )


def sections(case: Case[Any]) -> list[tuple[str, str]]:
    """Returns each paragraph of a case's page, with a label if it begins a section."""
    page = case.page
    texts = [
        ("Raised", page.raised),
        ("Not raised", page.quiet),
        ("Cost", page.cost),
        ("Fix", page.fix),
        ("Thresholds", _thresholds_text(case)),
        ("Proven", f"{page.proof}. {page.proof_detail}"),
        *(("Incident", incident) for incident in page.incidents),
        ("Terms", TERMS),
    ]
    return [
        ("" if index else label, paragraph)
        for label, text in texts
        for index, paragraph in enumerate(text.splitlines())
    ]


def page_json(case: Case[Any]) -> dict[str, Any]:
    return {"case": case.id, **msgspec.to_builtins(case.page), "thresholds": _thresholds(case)}


def markdown() -> str:
    """Returns the text of `docs/cases.md`."""
    parts = [INTRODUCTION]
    for case in CASES.values():
        lines = [f"## {case.id}", "", f"{case.page.title}. **Tested:** {case.page.proof}.", f"**Fix:** {case.page.fix}"]
        if thresholds := _thresholds_text(case):
            lines.append(f"**Thresholds:** {thresholds.replace(' = ', '=')}")
        parts.append("".join(textwrap.fill(line, 120, break_on_hyphens=False) + "\n" for line in lines))
    return "\n".join(parts)


if __name__ == "__main__":
    print(markdown(), end="")
