"""What is said of many nodes, whatever the form."""

from collections.abc import Iterator, Sequence

import click

from stallwatch.cli.render import labelled, paragraph, table, verdict_block, verdict_text
from stallwatch.schema.fleets import Fleet, FleetJob, Group, JobNode, Nodes
from stallwatch.schema.resources import amount_text
from stallwatch.schema.verdicts import unix_time
from stallwatch.text import count, percent
from stallwatch.util.times import time_text

MOST_NODES, MOST_LINES = 12, 30
JOB_COLUMNS = ("node", "waits", "running", "SM activity", "SM clock", "traffic", "fullest port")


def nodes_text(nodes: Nodes) -> str:
    return nodes.nodeset + f" ({len(nodes.nodes)})" * (len(nodes.nodes) > 1)


def group_remarks(group: Group) -> str:
    verdict = group.verdict
    shares = (group.least_share or 0.0, verdict.lost.share) if verdict.lost else ()
    told = [f"{' to '.join(dict.fromkeys(map(percent, shares)))} lost"] * bool(shares) + [f"owner: {verdict.owner}"]
    flags = {"warrants a drain": verdict.drain, "silenced": verdict.silenced, "closed": verdict.state == "closed"}
    return ", ".join([count(len(group.nodes), "node"), *told, *(word for word, holds in flags.items() if holds)])


def job_nodes(job: FleetJob, most: int = MOST_NODES) -> list[JobNode]:
    """The stragglers, then those that wait least."""
    return sorted(job.nodes, key=lambda row: (row.node not in job.straggler_nodes, row.waits or 0.0))[:most]


def job_cells(row: JobNode) -> Sequence[str]:
    shares = (row.waits, row.ledger.running if row.ledger else None, row.sm_active, row.link_share)
    waits, running, active, link = ("-" if share is None else percent(share) for share in shares)
    rate = "-" if row.bytes_per_s is None else amount_text("net", row.bytes_per_s)
    return row.node, waits, running, active, f"{row.sm_mhz:.0f} MHz" if row.sm_mhz else "-", rate, link


def sections(fleet: Fleet) -> dict[str, list[str]]:
    found = {
        "Stand out": [f"{nodes_text(one)}: {one.summary}" for one in fleet.odd],
        "Unknown": [f"{nodes_text(one)}: {one.reason}" for one in fleet.unanswered],
        "Remarks": [f"{nodes_text(one)}: {one.reason}" for one in fleet.remarks],
        "As of": [time_text(unix_time(fleet.time))] if fleet.time else [],
        "Healthy": [nodes_text(fleet.healthy)] * bool(fleet.healthy.nodes),
    }
    return {label: lines for label, lines in found.items() if lines}


def _group_text(group: Group) -> str:
    verdict = group.verdict
    rows = [("nodes", group.nodeset), ("what", f"{group.worst}: {verdict.summary}"), ("next", verdict.remedy)]
    return verdict_block(verdict, group_remarks(group), rows)


def _blocks(fleet: Fleet) -> Iterator[str]:
    yield click.style(f"{fleet.summary}.", bold=True)
    if job := fleet.job:
        yield verdict_text(job.straggler) if job.straggler else paragraph("", f"{job.summary}.", 0)
        rest = f"\nand {len(job.nodes) - MOST_NODES} more, which --json lists" * (len(job.nodes) > MOST_NODES)
        yield table(JOB_COLUMNS, map(job_cells, job_nodes(job))) + rest
    yield from map(_group_text, fleet.groups[:MOST_LINES])
    yield f"and {len(fleet.groups) - MOST_LINES} more findings, which --json lists" * (len(fleet.groups) > MOST_LINES)
    for label, lines in sections(fleet).items():
        most = len(lines) if label == "Unknown" else MOST_LINES
        shown = lines[:most] + [f"and {len(lines) - most} more, which --json lists"] * (len(lines) > most)
        yield labelled({label: shown}, 11)


def fleet_text(fleet: Fleet) -> str:
    return "\n\n".join(filter(None, _blocks(fleet)))
