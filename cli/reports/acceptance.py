"""Formats the result of `accept` as text and as JUnit XML."""

from collections.abc import Iterator
from xml.etree import ElementTree

import click

from stallwatch.analyzers.cases import below_reference
from stallwatch.analyzers.cluster.gate import outcome_text
from stallwatch.cli.render import labelled, paragraph, table, verdict_text
from stallwatch.schema.acceptance import Accepted, Outcome
from stallwatch.text import figure, percent, printable


def _outcome_cells(one: Outcome) -> tuple[str, ...]:
    measured, reference = (f"{figure(value)} {one.unit}".strip() for value in (one.measured, one.reference))
    noise = "-" if one.noise is None else f"±{percent(one.noise)}"
    return (
        one.name,
        measured,
        reference,
        f"{one.ratio:.1%}",
        noise,
        f"{one.runs} against {one.reference_runs}",
        one.result,
    )


def _text_blocks(answer: Accepted) -> Iterator[str]:
    gate = answer.acceptance
    yield click.style(paragraph("", f"{gate.summary}.", 0), bold=True)
    yield table(
        ("measure", "here", "reference", "speed", "noise", "runs", "result"), map(_outcome_cells, gate.outcomes)
    )
    yield from (verdict_text(one) for one in answer.verdicts if one.kind != "note")
    lines = {
        "Differs": [one.summary for one in gate.changes],
        "Notes": [f"{one.case}: {one.summary}" for one in answer.verdicts if one.kind == "note"],
        "Remarks": gate.remarks,
    }
    yield labelled(lines)


def acceptance_text(answer: Accepted) -> str:
    return "\n\n".join(filter(None, _text_blocks(answer)))


def _junit_suite(name: str, cases: list[tuple[str, str | None, str, str]], output: str = "") -> bytes:
    """Returns a JUnit file. Each test case is its name, its tag (`failure`, `error` or None), a type and a message."""
    counts = {f"{tag}s": str(sum(case[1] == tag for case in cases)) for tag in ("failure", "error")}
    root = ElementTree.Element("testsuites", {"tests": str(len(cases)), **counts})
    suite = ElementTree.SubElement(root, "testsuite", {"name": printable(name), **root.attrib, "skipped": "0"})
    output = "\n".join(map(printable, click.unstyle(output).splitlines()))
    for label, tag, kind, message in cases:
        case = ElementTree.SubElement(suite, "testcase", classname="stallwatch.accept", name=printable(label))
        if tag:
            ElementTree.SubElement(case, tag, type=kind, message=printable(message)).text = output
    ElementTree.SubElement(suite, "system-out").text = output
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)) + b"\n"


def junit(answer: Accepted) -> bytes:
    """Returns a JUnit file with a test case for each measure, and one for each fault if no gap in speed was found."""
    tags = {"below": "failure", "too noisy": "error"}
    gate = answer.acceptance
    cases = [(one.name, tags.get(one.result), below_reference.CASE.id, outcome_text(one)) for one in gate.outcomes]
    faults = (one for one in answer.verdicts if one.alarming and gate.gap is None)
    cases += [(one.case, "failure", one.case, one.summary) for one in faults]
    return _junit_suite(f"stallwatch accept: {answer.host}", cases, acceptance_text(answer))


def junit_error(message: str) -> bytes:
    """Returns a JUnit file that says why the results could not be judged."""
    return _junit_suite("stallwatch accept", [("accept", "error", "refused", message)])
