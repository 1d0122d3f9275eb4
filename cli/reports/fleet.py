"""Formats the result of `fleet` as text, and provides the wording that its Markdown and HTML pages share."""

from collections.abc import Iterator, Sequence

import click

from stallwatch.cli.render import labelled, paragraph, table, verdict_block, verdict_text
from stallwatch.cli.reports.aftermath import Aftermath
from stallwatch.cli.reports.cards import Card, Row
from stallwatch.cli.reports.causes import causes_of
from stallwatch.cli.reports.setting import Setting
from stallwatch.schema.fleets import Fleet, FleetJob, Group, JobNode, Nodes, Service, fold
from stallwatch.schema.resources import amount_text
from stallwatch.schema.steps import PhaseShares
from stallwatch.schema.verdicts import Verdict, unix_time
from stallwatch.text import count, figure, percent, step_time
from stallwatch.util.step_figures import phase_times
from stallwatch.util.times import time_text

MAX_NODES, MAX_LINES = 12, 30
JOB_COLUMNS = ("node", "waits", "running", "SM activity", "SM clock", "traffic", "fullest port")
REPLICA_COLUMNS = ("node", "replica", "requests/s", "in flight", "p50", "p99", "stall")
PAGE_HEADINGS = {
    "Stand out": "Nodes that differ from their peers",
    "Unknown": "Nodes whose state is unknown",
    "As of": "Time of the answers",
    "Healthy": "Healthy nodes",
}


def nodes_text(nodes: Nodes) -> str:
    return f"{nodes.nodeset} ({len(nodes.nodes)})" if len(nodes.nodes) > 1 else nodes.nodeset


def group_remarks(group: Group) -> str:
    """Returns the short facts on a finding that nodes share: how many, the range of their loss, and its owner."""
    verdict = group.verdict
    shares = (group.least_share or 0.0, verdict.lost.share) if verdict.lost else ()
    lost = [f"{' to '.join(dict.fromkeys(map(percent, shares)))} lost"] if shares else []
    flags = {"warrants a drain": verdict.drain, "silenced": verdict.silenced, "closed": verdict.state == "closed"}
    marks = (word for word, holds in flags.items() if holds)
    return ", ".join([count(len(group.nodes), "node"), *lost, f"owner: {verdict.owner}", *marks])


def card_of(fleet: Fleet, verdict: Verdict, node: str) -> Card:
    """Returns the card of a verdict that one node gave, or that several show together."""
    setting = Setting(node, Aftermath(unix_time(fleet.time or verdict.since)))
    return Card(causes_of([verdict], {})[0], setting)


def card_facts(card: Card) -> list[Row]:
    """Returns the rows that open the card of a finding that nodes share."""
    return [row for row in card.facts() if row[0] in ("Job", "When", "Who should act")]


def first_facts(fleet: Fleet) -> list[Row]:
    """Returns the rows of a page's first screen, which are on the worst finding."""
    if (job := fleet.job) and (verdict := job.failure or job.straggler):
        nodes = fold(verdict.hosts or job.straggler_nodes)
        card = card_of(fleet, verdict, nodes)
    elif group := next((group for group in fleet.groups if group.verdict.alarming), None):
        nodes = nodes_text(group) + (f"; the figures are those of {group.worst}" if group.nodes[1:] else "")
        card = card_of(fleet, group.verdict, group.worst)
    else:
        return []
    facts = (row for row in card.facts(in_full=True) if row[0] not in ("Node", "Nodes"))
    return [("The worst", card.headline), *([("Nodes", nodes)] if nodes else []), *facts]


def job_nodes(job: FleetJob, limit: int = MAX_NODES) -> list[JobNode]:
    """Returns the nodes to list for a job: the stragglers, then those that wait least."""
    return sorted(job.nodes, key=lambda row: (row.node not in job.straggler_nodes, row.waits or 0.0))[:limit]


def job_cells(row: JobNode) -> Sequence[str]:
    """Returns a node's cell for each of `JOB_COLUMNS`."""
    shares = (row.waits, row.ledger.running if row.ledger else None, row.sm_active, row.link_share)
    waits, running, active, link = ("-" if share is None else percent(share) for share in shares)
    rate = "-" if row.bytes_per_s is None else amount_text("net", row.bytes_per_s)
    return row.node, waits, running, active, f"{row.sm_mhz:.0f} MHz" if row.sm_mhz else "-", rate, link


def step_table(job: FleetJob, limit: int = MAX_NODES) -> tuple[Sequence[str], list[Sequence[str]]] | None:
    """Returns the headings and rows of each node's step time, own work and phases. None if no steps are known."""
    rows = [(row, phase_times(row.steps) if row.steps else {}) for row in job_nodes(job, limit)]
    if not any(row.steps for row, _ in rows):
        return None
    phases = [phase for phase in PhaseShares.__struct_fields__ if any(times.get(phase) for _, times in rows)]

    def cells(row: JobNode, times: dict[str, float]) -> Sequence[str]:
        seconds = (row.steps.median_s if row.steps else None, row.own_s, *map(times.get, phases))
        return row.node, *("-" if one is None else step_time(one) for one in seconds)

    return ("node", "step", "own work", *phases), [cells(*row) for row in rows]


def services_in_full(fleet: Fleet) -> list[Service]:
    """Returns the services that get a table: those of the job that was asked for, and those with a slow replica."""
    return [service for service in fleet.services if fleet.job or service.replicas[0].slow][:MAX_LINES]


def service_lines(service: Service) -> list[str]:
    """Returns a service's summary, and a line for each slow replica."""
    slow = [f"{one.node}, {one.pod or one.job}: {one.slow}." for one in service.replicas if one.slow]
    return [f"{service.summary}.", *slow[:MAX_NODES], *_rest_note(len(slow) - MAX_NODES)]


def replica_rows(service: Service, limit: int = MAX_NODES) -> Iterator[Sequence[str]]:
    """Yields the cells of `REPLICA_COLUMNS` for the slowest replicas."""
    for one in service.replicas[:limit]:
        times = (step_time(seconds) if seconds else "-" for seconds in (one.p50_s, one.p99_s))
        yield one.node, one.pod or one.job, figure(one.arrived_per_s), str(one.in_flight), *times, one.case or "-"


def sections(fleet: Fleet) -> dict[str, list[str]]:
    """Returns the lines under each heading that has any."""
    in_full = services_in_full(fleet)
    found = {
        "Replicas": [service.summary for service in fleet.services if service not in in_full],
        "Stand out": [f"{nodes_text(one)}: {one.summary}" for one in fleet.odd],
        "Unknown": [f"{nodes_text(one)}: {one.reason}" for one in fleet.unanswered],
        "Remarks": [f"{nodes_text(one)}: {one.reason}" for one in fleet.remarks],
        "As of": [time_text(unix_time(fleet.time))] if fleet.time else [],
        "Healthy": [nodes_text(fleet.healthy)] if fleet.healthy.nodes else [],
    }
    return {label: lines for label, lines in found.items() if lines}


def page_sections(fleet: Fleet) -> dict[str, list[str]]:
    """Returns the same as `sections`, under headings for a reader who does not know the command."""
    return {PAGE_HEADINGS.get(label, label): lines for label, lines in sections(fleet).items()}


def _group_text(group: Group) -> str:
    verdict = group.verdict
    rows = [("nodes", group.nodeset), ("what", f"{group.worst}: {verdict.summary}"), ("next", verdict.remedy)]
    return verdict_block(verdict, group_remarks(group), rows)


def _rest_note(rest: int, what: str = "more") -> list[str]:
    """Returns the line that says how many items are left out, or no line if none is."""
    return [f"and {rest} {what}, which --json lists"] if rest > 0 else []


def _text_blocks(fleet: Fleet) -> Iterator[str]:
    yield click.style(f"{fleet.summary}.", bold=True)
    if job := fleet.job:
        yield verdict_text(found) if (found := job.failure or job.straggler) else paragraph("", f"{job.summary}.", 0)
        if rows := list(map(job_cells, job_nodes(job))):
            yield "\n".join([table(JOB_COLUMNS, rows), *_rest_note(len(job.nodes) - MAX_NODES)])
        if steps := step_table(job):
            yield table(*steps)
    for service in services_in_full(fleet):
        yield labelled({"Replicas": service_lines(service)}, 11)
        yield "\n".join([table(REPLICA_COLUMNS, replica_rows(service)), *_rest_note(len(service.replicas) - MAX_NODES)])
    yield from map(_group_text, fleet.groups[:MAX_LINES])
    yield from _rest_note(len(fleet.groups) - MAX_LINES, "more findings")
    for label, lines in sections(fleet).items():
        limit = len(lines) if label == "Unknown" else MAX_LINES
        yield labelled({label: lines[:limit] + _rest_note(len(lines) - limit)}, 11)


def fleet_text(fleet: Fleet) -> str:
    return "\n\n".join(filter(None, _text_blocks(fleet)))
