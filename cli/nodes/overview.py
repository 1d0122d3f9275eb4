"""Formats what `analyze` found on many nodes as one screen, with equal findings merged as `fleet` merges them."""

import shutil
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import takewhile

import click
from msgspec.structs import replace

from stallwatch.analyzers.cluster.groups import equal_findings
from stallwatch.analyzers.cluster.peers import figures_of, kinds_of_hardware, odd_nodes
from stallwatch.analyzers.history.comparison import ComparedSide, without_node_details
from stallwatch.cli.offline.analysis import Analysis
from stallwatch.cli.render import COLOURS, INDENT, headline, text_width, verdict_block, verdict_text
from stallwatch.schema.fleets import Group, fold
from stallwatch.schema.verdicts import Answer, Verdict
from stallwatch.text import count, printable, some_of

# With no more than these, each verdict is printed in full.
MAX_NODES, MAX_NODES_WITH_VERDICTS = 12, 4
MIN_HEIGHT, MAX_HEIGHT, MIN_FINDINGS = 24, 50, 4
MAX_ODD, MAX_NODESET_CHARS, LABEL_CHARS = 3, 32, 14


def is_of_many_nodes(analysis: Analysis) -> bool:
    with_verdicts = sum(bool(answer.verdicts) for _, answer in analysis.nodes)
    return len(analysis.nodes) > MAX_NODES or with_verdicts > MAX_NODES_WITH_VERDICTS


def _by_name(nodes: Sequence[tuple[str, Answer]]) -> dict[str, Answer]:
    """Returns the nodes' answers by names that differ. Of paths, the folder that all of them share is left out."""
    folders = [name.split("/")[:-1] for name, _ in nodes if "/" in name]
    shared = "/".join(parts[0] for parts in takewhile(lambda parts: len(set(parts)) == 1, zip(*folders, strict=False)))
    by_name, seen = dict[str, Answer](), Counter[str]()
    for name, answer in nodes:
        name = name.removeprefix(f"{shared}/")
        seen[name] += 1
        by_name[name if seen[name] == 1 else f"{name}#{seen[name]}"] = answer
    return by_name


def _verdicts_by_node(answer: Answer, nodes: Mapping[str, Answer]) -> dict[str, list[Verdict]]:
    """Sorts the verdicts by node. One on a whole job goes by the host that it names, or else by its file."""
    # A verdict that explains a job's failure has been reworded, but has kept its first evidence.
    node_of = {(one.id, one.evidence[:1]): name for name, its in nodes.items() for one in its.verdicts}
    by_node: defaultdict[str, list[Verdict]] = defaultdict(list)
    for verdict in answer.verdicts:
        source = verdict.evidence[0].source.rsplit(":", 1)[0] if verdict.evidence else verdict.subject
        node = node_of.get((verdict.id, verdict.evidence[:1])) or next(iter(verdict.hosts), source)
        by_node[node].append(replace(verdict, summary=verdict.summary.removeprefix(f"{node}: ")))
    return by_node


def _cut(text: str, width: int) -> str:
    return text if len(text := printable(text)) <= width else f"{text[: width - 3].rstrip()}..."


def _nodes_text(nodes: Collection[str]) -> str:
    """Returns the nodes as a node set, or only their number if that is long."""
    return nodeset if len(nodeset := fold(nodes)) <= MAX_NODESET_CHARS or len(nodes) == 1 else count(len(nodes), "node")


def _line(group: Group) -> str:
    """Formats a finding in one line."""
    verdict = group.verdict
    title = f"{verdict.kind.upper()} {printable(verdict.case)}"
    rest = f"{_nodes_text(group.nodes)}{', warrants a drain' * verdict.drain}: {verdict.summary}"
    styled = click.style(title, fg=COLOURS[verdict.kind], bold=verdict.alarming)
    return f"{styled}  {_cut(rest, text_width() - len(title) - 2)}"


def _block(group: Group) -> str:
    """Formats a finding with its nodes and its remedy. A job's failure that has no equal is given in full."""
    verdict = group.verdict
    if (verdict.timeline or verdict.ranks) and len(group.nodes) == 1:
        return verdict_text(verdict, cited=True)
    notes = [count(len(group.nodes), "node"), f"owner: {verdict.owner}", *["warrants a drain"] * verdict.drain]
    nodes = [("nodes", _cut(group.nodeset, text_width() - INDENT))] * (len(group.nodes) > 1)
    rows = [*nodes, ("what", f"{group.worst}: {verdict.summary}"), ("next", verdict.remedy)]
    return verdict_block(verdict, ", ".join(notes), rows)


def _findings(groups: Sequence[Group], room: int) -> list[str]:
    """Gives each finding a line, and the most serious ones a block while there is room. The first always has one."""
    texts = list(map(_line, groups))
    for at, group in enumerate(groups[:room]):
        block = _block(group) + "\n" * (at + 1 < len(groups))
        if at and sum(text.count("\n") + 1 for text in texts) + block.count("\n") > room:
            break
        texts[at] = block
    lines = "\n".join(texts).splitlines()
    if (left_out := min(len(lines) - room + 1, len(groups) - MIN_FINDINGS)) > 1:
        cases = some_of(dict.fromkeys(group.case for group in groups[-left_out:]))
        lines[-left_out:] = [_cut(f"and {count(left_out, 'more finding')}: {cases}", text_width())]
    return lines


def _counted(counts: Counter[str]) -> str:
    return "; ".join(f"{text} ({number})" for text, number in counts.most_common())


def _settings(answer: Answer) -> dict[str, str]:
    """Returns a node's settings, with the versions of its kernel and its driver where its files show them."""
    facts = (fact for entry in answer.inputs for fact in entry.facts.items())
    versions = {name: str(value) for name, value in facts if name in ("kernel", "driver")}
    return versions | ComparedSide("", answer).configuration


def _footer(answer: Answer, nodes: Mapping[str, Answer]) -> Iterator[tuple[str, str]]:
    """Yields the label and text of each line on the odd settings, on what was read, and on what is unknown."""
    known = {name: replace(its, configuration=_settings(its)) for name, its in nodes.items()}
    figures = {name: figures_of(its.signals) for name, its in known.items()}
    odd = list(odd_nodes(known, figures, kinds_of_hardware(known), of_one_job=False))
    odd.sort(key=lambda one: len(one.nodes))
    for at, one in enumerate(odd[:MAX_ODD]):
        more = f"Stand out ({len(odd)})" if len(odd) > MAX_ODD else "Stand out"
        yield "" if at else more, f"{_nodes_text(one.nodes)}: {one.summary}"
    yield "Read", _counted(Counter(entry.kind for entry in answer.inputs))
    if skipped := answer.skipped:
        example = {without_node_details(one.reason): one.reason for one in skipped}
        reasons = Counter(example[without_node_details(one.reason)] for one in skipped)
        yield "Skipped", f"{skipped[0].path}: {skipped[0].reason}" if len(skipped) == 1 else _counted(reasons)
    if answer.collect:
        yield "Collect next", answer.collect
    ruled_out, unchecked = count(len(answer.ruled_out), "case"), len(answer.unjudged)
    yield "Checked", f"{ruled_out} ruled out, {unchecked} unchecked. --all lists everything."


def _title(analysis: Analysis, groups: Sequence[Group], nodes: Mapping[str, Answer]) -> str:
    alarms = [group for group in groups if group.verdict.alarming]
    if not alarms:
        return f"{count(len(nodes), 'node')}. {headline(analysis.answer)}"
    alarmed = nodes.keys() & {node for group in alarms for node in group.nodes}
    to_drain = {node for group in alarms if group.verdict.drain for node in group.nodes}
    parts = [f"{len(alarmed)} with a stall or risk"] * bool(alarmed)
    parts += [count(len(alarms), "finding")] * (not alarmed)
    parts += [f"{_nodes_text(to_drain)} to drain"] * bool(to_drain)
    return f"{count(len(nodes), 'node')}: {', '.join(parts)}."


def overview_text(analysis: Analysis) -> str:
    """Returns a text that fits the terminal, unless its first finding alone is longer."""
    nodes = _by_name(analysis.nodes)
    groups = equal_findings(_verdicts_by_node(analysis.answer, nodes))
    footer = [_cut(f"{label:<{LABEL_CHARS}} {text}", text_width()) for label, text in _footer(analysis.answer, nodes)]
    height = max(MIN_HEIGHT, min(shutil.get_terminal_size().lines, MAX_HEIGHT))
    findings = _findings(groups, height - len(footer) - 4)  # the title, two blank lines, and the next prompt
    blocks = click.style(_title(analysis, groups, nodes), bold=True), "\n".join(findings), "\n".join(footer)
    return "\n\n".join(filter(None, blocks))
