"""Finds the node that a job's other nodes wait for."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median, median_high

from msgspec.structs import replace

from stallwatch.analyzers.answer.ledger_parts import is_wait_for_peers, names_a_file_system
from stallwatch.analyzers.answer.usage import BUSY_SHARE
from stallwatch.analyzers.case import fact
from stallwatch.analyzers.cases import remote_storage, straggler
from stallwatch.analyzers.cluster import node_steps
from stallwatch.analyzers.cluster.peers import MIN_PEERS, beyond
from stallwatch.schema.fleets import FleetJob, JobNode, fold
from stallwatch.schema.signals import JobSignal, LedgerDetail, LedgerShares
from stallwatch.schema.verdicts import Answer, Evidence, Lost, Owner, Verdict
from stallwatch.text import count, percent, step_time
from stallwatch.util.ids import id_of
from stallwatch.util.step_figures import wall_s

# The least gap between nodes that counts. As among a node's ranks, equal ones differ by a few percent.
LEAST_GAP = 0.12
LEAST_CLOCK_SHARE = 0.08
FULL_LINK_SHARE = 0.8
VERSION_CHARS = "0123456789."

_Outliers = tuple[list[str], float, float]
"""The nodes that stand out, the value of the first of them, and the nearest value among the others."""


@dataclass(frozen=True)
class _Sign:
    """Describes one figure in which a few nodes differ from the rest."""

    nodes: Sequence[str]
    what: str
    share: float | None
    evidence: Evidence
    usual: Evidence
    owner: Owner

    @property
    def is_of_host(self) -> bool:
        return self.owner == "job"


def find_job(answer: Answer, wanted: str) -> JobSignal | None:
    """Finds a job by its id or number, the name of its script or program, or the start of its pods' names."""
    jobs = answer.signals.jobs or ()
    tests: tuple[Callable[[JobSignal], object], ...] = (
        lambda job: wanted in (job.id, job.id.partition(":")[2]),
        lambda job: job.part_of and wanted in (job.part_of, job.part_of.partition(":")[2]),
        lambda job: (
            job.pod and any(f"{name}-".startswith(f"{wanted}-") for name in (job.pod, f"{job.namespace}/{job.pod}"))
        ),
        lambda job: job.name == wanted,
        lambda job: any(rank.name == wanted for rank in job.ranks),
    )
    return next((job for test in tests for job in jobs if test(job)), None)


def _peer_wait_share(ledger: LedgerShares, details: Sequence[LedgerDetail]) -> float | None:
    """Returns the share spent waiting for an accelerator, a peer or a rank; not for data loaders or file servers."""
    if ledger.network is None and ledger.accelerator is None:
        return None
    files = sum(one.share for one in details if one.part == "network" and names_a_file_system(one))
    others = sum(one.share for one in details if is_wait_for_peers(one))
    return max(0.0, (ledger.accelerator or 0.0) + (ledger.network or 0.0) - files + others)


def compared_part(job: JobSignal) -> JobSignal:
    """Returns a job without what only `job_row` reads. Of each rank, the number and the steps' figures are left."""
    ranks = (
        replace(rank, ledger=None, details=(), bytes_by_node=None, steps=node_steps.in_brief(rank.steps))
        for rank in job.ranks
        if rank.steps
    )
    return replace(job, ranks=tuple(ranks), details=(), steps=node_steps.in_brief(job.steps))


def job_row(node: str, answer: Answer, job: JobSignal) -> JobNode:
    """Returns the figures of a job on one of its nodes."""
    ledgers = [(rank.ledger, rank.details) for rank in job.ranks if rank.ledger]
    waits = [_peer_wait_share(*one) for one in ledgers or ([(job.ledger, job.details)] if job.ledger else [])]
    held = {address for rank in job.ranks for address in rank.accelerators}
    cards = [gpu for gpu in answer.signals.gpus or () if gpu.address in held and (gpu.utilisation or 0) >= BUSY_SHARE]
    activities = [r.sm_active for r in job.ranks if r.sm_active] or [gpu.sm_active for gpu in cards if gpu.sm_active]
    clocks = [rank.sm_mhz for rank in job.ranks if rank.sm_mhz] or [gpu.sm_mhz for gpu in cards if gpu.sm_mhz]
    ports = [port for port in answer.signals.rdma or () if port.rate_gbps and port.sent_bytes_per_s is not None]
    loads = [max(p.sent_bytes_per_s or 0, p.received_bytes_per_s or 0) / (1.25e8 * (p.rate_gbps or 1)) for p in ports]
    # A wait for a storage server is no wait for peers. A file system's is already left out, by its detail.
    reads = (one for one in answer.verdicts if one.case == remote_storage.CASE.id and one.job == job.id)
    remote = 0.0 if any(map(names_a_file_system, job.details)) else sum(one.lost.share for one in reads if one.lost)
    least = min((share for share in waits if share is not None), default=None)
    peer_share = None if least is None else round(max(0.0, least - remote), 3)
    steps = node_steps.of_latest_rank(
        job, lambda one: _peer_wait_share(one.ledger, one.details) if one.ledger else None
    )
    step_s = wall_s(steps) if steps else None
    return JobNode(
        node=node,
        ledger=job.ledger,
        waits=peer_share,
        sm_active=max(activities, default=None),
        sm_mhz=min(clocks, default=None),
        bytes_per_s=job.usage.get("net"),
        link_share=round(max(loads), 3) if loads else None,
        steps=steps,
        own_s=round((1 - peer_share) * step_s, 6) if step_s and peer_share is not None else None,
    )


def _column(rows: Sequence[JobNode], name: str) -> dict[str, float]:
    return {row.node: value for row in rows if (value := getattr(row, name)) is not None}


def _outliers(values: Mapping[str, float], gap: float) -> _Outliers | None:
    """Returns the few outlying nodes, the furthest one's value, and the nearest value among the rest.

    The outliers lie above the rest if `gap` is positive, and below if it is negative.
    """
    if len(values) < 2:
        return None
    ordered = sorted(values, key=lambda node: -values[node] * gap)
    odd = beyond(values, gap) if len(values) >= MIN_PEERS else []
    first, second, last = (values[ordered[index]] for index in (0, 1, -1))
    if not odd and len(values) <= 8 and abs(first - second) >= max(abs(gap), 2 * abs(second - last)):
        odd = ordered[:1]  # too few for their scatter to be known
    if odd and abs(first - (nearest := values[ordered[len(odd)]])) >= abs(gap) / 2:
        return odd, first, nearest
    return None


def _signs(rows: Sequence[JobNode], has_gpus: bool) -> Iterator[_Sign]:
    """Yields the signs of a straggler, the most reliable first."""

    def sign(found: _Outliers, what: str, share: float | None, name: str, unit: str, owner: Owner = "node") -> _Sign:
        scale, source = 100 if unit == "%" else 1, "the nodes' answers"
        own = fact(f"{name}, there", scale * found[1], unit, source)
        usual = fact(f"{name}, elsewhere", scale * found[2], unit, source)
        return _Sign(found[0], what, share, own, usual, owner)

    waits, activities, clocks = (_column(rows, name) for name in ("waits", "sm_active", "sm_mhz"))
    idle = 1 - min(activities.values(), default=0.0)  # a host cannot cost more than the SMs idle
    # A host with much slack of its own waits for its accelerator, and more work on its CPU delays nobody.
    if (found := _outliers(waits, -LEAST_GAP)) and found[1] <= found[2] - found[1]:
        share = min(idle, found[2] - found[1])
        yield sign(found, "its host is late", share, "waiting for peers or the GPU", "%", owner="job")
    elif found := _outliers(node_steps.input_shares(rows), LEAST_GAP):
        # Peers that spin seem not to wait. But a wait for input is a rank's own, and costs all if it has no slack.
        slack = waits.get(found[0][0], None if has_gpus else 0.0)
        if slack is not None and slack < LEAST_GAP / 2:
            yield sign(found, "its host is late", min(idle, found[1] - found[2]), "waiting for input", "%", owner="job")
    if found := _outliers(activities, LEAST_GAP):
        yield sign(found, "a GPU of it computes while theirs wait", found[1] - found[2], "SM activity", "%")
    if clocks and (found := _outliers(clocks, -LEAST_CLOCK_SHARE * median(clocks.values()))):
        yield sign(found, "a GPU of it runs at a lower clock", None, "SM clock", "MHz")
    loads = _column(rows, "link_share")
    if (found := _outliers(loads, 0.25)) and found[1] >= FULL_LINK_SHARE:
        yield sign(found, "a link of it is full", None, "load of the fullest port", "%")
    if (found := _outliers(loads, -0.05)) and found[1] < 0.02 * found[2] and _moves_data(rows, found[0][0]):
        yield sign(found, "its traffic passes no RDMA port", None, "load of the fullest port", "%")


def _moves_data(rows: Sequence[JobNode], node: str) -> bool:
    rates = _column(rows, "bytes_per_s")
    return node in rates and rates[node] >= median(rates.values()) / 2


def _verdict(
    wanted: str,
    signs: Sequence[_Sign],
    answers: Mapping[str, Answer],
    jobs: Mapping[str, JobSignal],
    lag: node_steps.Lag,
) -> Verdict:
    first, node = signs[0], signs[0].nodes[0]
    answer, job, nodeset = answers[node], jobs[node], fold(first.nodes)
    agreeing = [one for one in signs if node in one.nodes]
    causes = [v for v in answer.verdicts if v.kind != "note" and v.job in (job.id, None)]
    cost = f"loses {percent(first.share)} of its time to" if first.share else "is held up by"
    gpus, seconds = sum(one.gpus for one in jobs.values()), (first.share or 0.0) * job.watched_s
    hours = round(seconds * gpus / 3600, 6) if gpus else None
    return Verdict(
        id=id_of(straggler.CASE.id, wanted, nodeset),
        case=straggler.CASE.id,
        kind="stall" if first.share else "risk",
        owner=causes[0].owner if causes else first.owner,
        state="open",
        since=answer.period.since if answer.period else answer.time,
        subject=nodeset,
        job=job.id,
        culprit=node,
        summary=f"Job {wanted} {cost} {nodeset}: {', and '.join(one.what for one in agreeing)}"
        + (f"; {lag.text}" if lag.text else "")
        + (f"; {node} has {causes[0].case}" if causes else ""),
        lost=Lost(round(first.share, 3), round(seconds, 1), round(first.share, 3), hours) if first.share else None,
        evidence=(*(item for one in agreeing for item in (one.evidence, one.usual)), *lag.evidence),
        ranks=lag.ranks,
        remedy=causes[0].remedy
        if causes
        else f"Compare {node} with another node: `stallwatch export` on each, then `stallwatch diff`. If the job is as"
        f" slow without it (`sbatch --exclude={fold(first.nodes, suffixes=False)}`), its share of the work is uneven.",
        verify="`stallwatch fleet --job` shows like figures on every node.",
    )


def _step_doubt(rows: Sequence[JobNode]) -> str | None:
    """Tells how the nodes' steps differ, where that names no straggler and yet rules none out."""
    times = node_steps.step_times(rows)
    if times and (found := _outliers(times, LEAST_GAP * median(times.values()))):
        slower = f"steps take {step_time(found[1])} on {fold(found[0])} and {step_time(found[2])} elsewhere"
        return f"{slower}, so the nodes are not in lockstep, or their answers are of different times"
    found = _outliers(node_steps.input_shares(rows), LEAST_GAP)
    if found and found[0][0] not in _column(rows, "waits"):
        longer = f"input takes {percent(found[1])} of a step on {fold(found[0])} and {percent(found[2])} elsewhere"
        return f"{longer}, which the GPU's queue may hide"
    return None


def judge_job(
    wanted: str,
    answers: Mapping[str, Answer],
    jobs: Mapping[str, JobSignal],
    by_node: Mapping[str, JobNode],
    unseen: int,
) -> FleetJob:
    """Compares a job's nodes, and names its straggler. `unseen` nodes gave no answer, and may be the job's."""
    rows = [by_node[node] for node in sorted(jobs)]
    program = Counter(job.name for job in jobs.values()).most_common(1)[0][0]
    # Another program has another role, but python3 is python.
    alike = [row for row in rows if jobs[row.node].name.rstrip(VERSION_CHARS) == program.rstrip(VERSION_CHARS)]
    waits = _column(alike, "waits")
    short = [node for node, share in waits.items() if share <= median_high(waits.values()) - 1.5 * LEAST_GAP]
    signs, doubt = list(_signs(alike, any(job.gpus for job in jobs.values()))), _step_doubt(alike)
    # A slow GPU shows in whichever phase its host waits for it, which tells nothing.
    lag = node_steps.lag_of(signs[0].nodes, alike, jobs) if signs and signs[0].is_of_host else node_steps.Lag()
    verdict = _verdict(wanted, signs, answers, jobs, lag) if signs else None
    seen = [row for row in alike if row.waits is not None or row.sm_active is not None]
    if verdict:
        summary = verdict.summary
    elif len(alike) < 2:
        summary = f"Job {wanted} runs its program on only one of these nodes, so there is nothing to compare"
    elif doubt:
        summary = f"No straggler of job {wanted} is sure, but {doubt}"
    elif len(seen) < len(alike):
        unmeasured = fold({row.node for row in alike} - {row.node for row in seen})
        summary = f"No straggler of job {wanted} shows, but its waits are unknown on {unmeasured}; that takes eBPF"
    elif short:
        summary = f"No straggler of job {wanted} is sure, but the others wait more than {fold(short)}"
    else:
        summary = f"None of the {count(len(alike), 'node')} of job {wanted} is behind the others"
        if unseen:
            summary += f", but {count(unseen, 'node')} gave no usable answer"
    if others := jobs.keys() - {row.node for row in alike}:
        summary += f". Left out for running another program: {fold(others)}"
    settled = bool(verdict) or (len(seen) == len(alike) > 1 and not (unseen or short or doubt))
    return FleetJob(
        id=wanted,
        summary=summary,
        straggler=verdict,
        straggler_nodes=tuple(signs[0].nodes) if signs else (),
        settled=settled,
        nodes=tuple(rows),
        phase=lag.phase,
    )
