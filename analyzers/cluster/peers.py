"""Finds the nodes whose settings or signals stand out from those of like hardware."""

import math
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from statistics import median
from typing import NamedTuple

from stallwatch.analyzers.answer.usage import BUSY_SHARE
from stallwatch.analyzers.history.comparison import TOLERANCES, setting_changes, significance_order
from stallwatch.schema.fleets import Odd, named
from stallwatch.schema.signals import LEDGER_PARTS, Signals
from stallwatch.schema.verdicts import Answer
from stallwatch.text import figure, percent

MIN_PEERS = 3
# Among 10,000 nodes, chance alone reaches four standard deviations.
DEVIATIONS = 6.0
# If a larger share of the nodes stands out in a figure that depends on the workload, they just run another workload.
OTHER_WORKLOAD_SHARE = 0.2
LEAST_READS, LEAST_KERNEL_SAMPLES = 100, 200
OF_A_JOB = ("nccl_settings", "nccl_network")
# By signal, the settings that a node lacks because it has no such hardware.
_INVENTORY = {"gpus": "gpus", "rdma_ports": "rdma", "rdma_firmware": "rdma"}

Figures = tuple[tuple[str, object, float], ...]
"""A node's figures, each with its name, its class of load and its value."""


class Figure(NamedTuple):
    """Tells how one signal is compared between nodes, and how it is printed."""

    label: str
    text: Callable[[float], str]
    gap: float
    """The least gap that matters, signed towards the worse side. With `ratio`, it is a difference of logarithms."""
    ratio: bool = False
    of_workload: bool = True


def _unit(unit: str) -> Callable[[float], str]:
    return lambda value: f"{figure(value)} {unit}"


_FIGURES = {
    "busy_mhz": Figure("clock of busy CPUs", _unit("MHz"), -0.08, ratio=True, of_workload=False),
    "steal": Figure("steal", percent, 0.1, of_workload=False),
    "sm_mhz": Figure("clock of the slowest busy GPU", _unit("MHz"), -0.1, ratio=True, of_workload=False),
    "gpu_temperature_c": Figure("hottest busy GPU", _unit("°C"), 10),
    "sm_active": Figure("SM activity of busy GPUs", percent, -0.2),
    "read_ms": Figure("latency of like reads", _unit("ms"), math.log(2.5), ratio=True, of_workload=False),
    "rdma_events": Figure("RDMA congestion and loss events", figure, math.log(100), ratio=True),
    "kernel": Figure("busy time in the kernel", percent, 0.2),
    "numa_miss": Figure("allocations that miss their NUMA node", percent, 0.2),
    **{f"{name}_pressure": Figure(f"{name} pressure", percent, 0.2) for name in ("cpu", "io", "memory")},
    **{
        part: Figure(f"job's time {LEDGER_PARTS[part]}", percent, 0.15)
        for part in ("cpu_wait", "quota", "disk", "memory")
    },
}


def _figures(signals: Signals) -> Iterator[tuple[str, object, float | None]]:
    """Yields each figure's name, its class of load, and its value. Only values of the same class are compared.

    Figures that need a load come only from nodes that have one.
    """
    busy = [gpu for gpu in signals.gpus or () if (gpu.utilisation or 0) >= BUSY_SHARE]
    yield "busy_mhz", None, signals.clocks.busy_mhz if signals.clocks else None
    yield "steal", None, sum(signals.cpu.steal) / len(signals.cpu.steal) if signals.cpu and signals.cpu.steal else None
    yield "sm_mhz", None, min((gpu.sm_mhz for gpu in busy if gpu.sm_mhz), default=None)
    yield "gpu_temperature_c", None, max((gpu.temperature_c for gpu in busy if gpu.temperature_c), default=None)
    activities = [gpu.sm_active for gpu in busy if gpu.sm_active is not None]
    yield "sm_active", None, sum(activities) / len(activities) if activities else None
    reads = [disk.read for disk in signals.disks or () if disk.read and disk.read.requests >= LEAST_READS]
    if slowest := max(reads, key=lambda read: read.mean_ms, default=None):
        yield "read_ms", (slowest.size_bytes // slowest.requests).bit_length() // 3, slowest.mean_ms or None
    if counts := [sum(port.events.values()) for port in signals.rdma or () if port.events is not None]:
        yield "rdma_events", None, max(1, sum(counts))
    if ledgers := [job.ledger for job in signals.jobs or () if job.ledger]:
        for part in ("cpu_wait", "quota", "disk", "memory"):
            yield part, None, max((s for one in ledgers if (s := getattr(one, part)) is not None), default=None)
    if ledgers or busy or (signals.cpu and max(signals.cpu.busy, default=0) >= BUSY_SHARE):
        kernel = signals.kernel
        yield "kernel", None, kernel.share if kernel and kernel.samples >= LEAST_KERNEL_SAMPLES else None
        misses = [node.miss_share for node in signals.numa or () if node.miss_share is not None]
        yield "numa_miss", None, max(misses, default=None)
        yield from ((f"{name}_pressure", None, share) for name, share in (signals.pressure or {}).items())


def figures_of(signals: Signals) -> Figures:
    """Returns the figures of a node that can be compared."""
    return tuple(
        (sys.intern(name), load, value)
        for name, load, value in _figures(signals)
        if value is not None and abs(value) < 1e18 and name in _FIGURES and (value > 0 or not _FIGURES[name].ratio)
    )


def beyond(values: Mapping[str, float], gap: float) -> list[str]:
    """Returns the nodes that lie past the median by `gap`, and by far more than their peers scatter, furthest first."""
    middle = median(values.values())
    scatter = 1.4826 * median(abs(value - middle) for value in values.values())
    distances = {node: (value - middle) * math.copysign(1, gap) for node, value in values.items()}
    far = (node for node, distance in distances.items() if distance >= max(abs(gap), DEVIATIONS * scatter))
    return sorted(far, key=lambda node: -distances[node])


def _of_signals(figures: Mapping[str, Figures]) -> Iterator[Odd]:
    table: defaultdict[tuple[str, object], dict[str, float]] = defaultdict(dict)
    for node, its in figures.items():
        for name, load, value in its:
            table[name, load][node] = value
    for (name, _), values in table.items():
        kind = _FIGURES[name]
        scaled = {node: math.log(value) for node, value in values.items()} if kind.ratio else values
        odd = beyond(scaled, kind.gap) if len(values) >= MIN_PEERS else []
        if odd and not (kind.of_workload and len(odd) > max(1, OTHER_WORKLOAD_SHARE * len(values))):
            usual = median(values.values())
            span = " to ".join(dict.fromkeys(map(kind.text, sorted((values[odd[0]], values[odd[-1]])))))
            summary = f"{kind.label}: {span}, against {kind.text(usual)} on its peers"
            yield Odd(**named(odd), kind="signal", name=name, value=values[odd[0]], usual=usual, summary=summary)


def _nodes_by_value(answers: Mapping[str, Answer], name: str) -> dict[str, list[str]]:
    """Groups the nodes by their value of a setting. Numbers that are close count as one value."""
    by_value: defaultdict[str, list[str]] = defaultdict(list)
    for node, answer in answers.items():
        why = answer.signals.missing.get(_INVENTORY.get(name, ""), "")
        lacks_it = why.startswith("no ") and "in sight" not in why
        if (value := answer.configuration.get(name, "none" if lacks_it else None)) is not None:
            by_value[value].append(node)
    if name in TOLERANCES and by_value:
        usual = max(by_value, key=lambda value: len(by_value[value]))
        for value in [one for one in by_value if one != usual and not any(setting_changes({name: usual}, {name: one}))]:
            by_value[usual] += by_value.pop(value)
    return by_value


def _of_settings(answers: Mapping[str, Answer], of_one_job: bool) -> Iterator[Odd]:
    names = {name for answer in answers.values() for name in answer.configuration}
    for name in sorted(names if of_one_job else names.difference(OF_A_JOB), key=significance_order):
        by_value = _nodes_by_value(answers, name)
        usual = max(by_value, key=lambda value: len(by_value[value]))
        differing: defaultdict[tuple[str, object, object], list[str]] = defaultdict(list)
        for value, nodes in by_value.items():
            for change in setting_changes({name: usual}, {name: value}):
                differing[change.name, change.a, change.b] += nodes
        for (key, theirs, own), nodes in differing.items():
            theirs, own = (None if value is None else str(value) for value in (theirs, own))
            label, peers = key if key == name else f"{key} in {name}", len(by_value[usual])
            summary = f"{label}: {own or 'not set'}, against {theirs or 'not set'} on {peers} of its peers"
            yield Odd(**named(nodes), kind="configuration", name=key, value=own, usual=theirs, summary=summary)


def hardware_of(answer: Answer) -> str:
    """Returns a node's model, or where that is unknown, its commonest kind of GPU."""
    cards = re.findall(r"([^,]+) \((\d{1,6})\)", answer.configuration.get("gpus", ""))
    return answer.configuration.get("model") or max(cards, key=lambda card: int(card[1]), default=("",))[0].strip()


def kinds_of_hardware(answers: Mapping[str, Answer]) -> list[list[str]]:
    """Groups the nodes by hardware. Those of an unknown kind, or with too few peers, join the commonest kind."""
    has_models = any("model" in answer.configuration for answer in answers.values())
    kinds = {
        node: hardware_of(one) if has_models == ("model" in one.configuration) else "" for node, one in answers.items()
    }
    counts, groups = Counter(filter(None, kinds.values())), defaultdict(list)
    commonest = max(counts, key=counts.__getitem__, default="")
    for node, kind in kinds.items():
        groups[kind if counts[kind] >= MIN_PEERS else commonest].append(node)
    return list(groups.values())


def odd_nodes(
    answers: Mapping[str, Answer], figures: Mapping[str, Figures], kinds: Sequence[Sequence[str]], *, of_one_job: bool
) -> Iterator[Odd]:
    """Yields the signals and settings in which nodes stand out from their own kind of hardware."""
    for nodes in kinds:
        peers = {node: answers[node] for node in nodes}
        yield from _of_signals({node: figures[node] for node in nodes})
        yield from _of_settings(peers, of_one_job) if len(peers) >= MIN_PEERS else ()
