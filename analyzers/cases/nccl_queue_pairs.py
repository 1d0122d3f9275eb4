"""Detects a job that has one queue pair per connection, on ports that a single one cannot fill."""

from stallwatch.analyzers.case import Case, Finding, Limits, NotApplicable, Outcome, Page, fact, lacks
from stallwatch.analyzers.queries import environment
from stallwatch.analyzers.queries.evidence import RDMA_FOLDER
from stallwatch.analyzers.queries.gpus import is_loaded, recent_readings
from stallwatch.analyzers.window import Window
from stallwatch.config import Share
from stallwatch.samples import Nics, Rdma, RdmaPort
from stallwatch.samples.environment import Collectives, SourcedValue, nccl_number
from stallwatch.schema.verdicts import Evidence

SETTING = "NCCL_IB_QPS_PER_CONNECTION"
WIDE_DEVICES, WIDE_GBPS = (0x1023, 0x1025), 800  # ConnectX-8 and -9
# The least share of a port's rate. With less, its traffic is not a collective's.
LEAST_SHARE = 0.02


class QueuePairLimits(Limits, frozen=True):
    """Sets when the ports' traffic counts as uneven or as too low."""

    # The traffic of the least busy port in use, or member of a bond, as a share of the busiest one's.
    uneven_share: Share = 0.5
    # The share of the line rate that is in use while the GPUs wait.
    underused_share: Share = 0.5


def judge(window: Window, limits: QueuePairLimits) -> Outcome:
    return environment.each_job(window, lambda _, view: _judge_job(window, view, limits), "nccl")


def _is_wide(port: RdmaPort) -> bool:
    bonded = "_bond_" in port.name or len(port.netdevs) > 1
    return bonded or port.device_id in WIDE_DEVICES or (port.rate_gbps or 0) >= WIDE_GBPS


def _judge_job(window: Window, view: Collectives, limits: QueuePairLimits) -> environment.Judgement:
    if view.many_nodes is False or nccl_number(view.settings, SETTING, 1) != 1:
        return None
    if environment.uses_sockets(view) or (view.inside and view.inside.plugin):
        return NotApplicable()
    ports = environment.fabric_ports(window)
    # A bond beside faster ports is the node's front end, which NCCL passes over.
    fastest = max((port.rate_gbps or 0 for port in ports), default=0)
    wide = [port for port in ports if _is_wide(port) and (port.rate_gbps or 0) >= fastest]
    seen = view.wide_port or (SourcedValue(value=wide[0].name, source=wide[0].source or RDMA_FOLDER) if wide else None)
    if seen is None:
        if ports or view.job:
            return None if window.latest(Rdma) else lacks(window, Rdma)
        return environment.NotLogged("the log does not show what kind its ports are", "add the output of `ibstat`")
    if view.many_nodes is None:
        return environment.UNKNOWN_SPREAD
    setting = view.settings.get(SETTING) or SourcedValue(value="1, the default", source=view.source)
    symptom = _uneven(window, wide, limits) or _underused(window, view, wide, limits)
    return Finding(
        subject="NCCL",
        owner="job",
        job=environment.job_of(window, view.job),
        advice=symptom is None,
        what=f"{environment.job_label(window, view.job)} has one queue pair to a connection on {seen.value}"
        + (f", and its ports are {symptom[0]}" if symptom else ", which may not fill it"),
        evidence=(
            *environment.cited(SETTING, setting),
            *environment.cited("a bonded or 800 Gb/s port", seen),
            *(symptom[1:] if symptom else ()),
        ),
        remedy=f"Try `{SETTING}=4`, and measure: more queue pairs spread over more paths, but cost CPU time and can"
        " slow small messages." + environment.may_set_itself(view),
        verify="all_reduce_perf's bus bandwidth at large sizes rises, or the job's step time falls.",
    )


def _load_shares(sample: Rdma, ports: list[RdmaPort]) -> list[float]:
    """Returns the load of each port that carries traffic, as a share of its line rate."""
    names, span_s = {port.name for port in ports}, sample.span_s
    sent = (one for one in sample.ports if one.name in names and one.sent_bytes and one.rate_gbps)
    shares = (8 * (one.sent_bytes or 0) / span_s / 1e9 / (one.rate_gbps or 1) for one in sent) if span_s else ()
    return [share for share in shares if share >= LEAST_SHARE]


def _uneven(window: Window, ports: list[RdmaPort], limits: QueuePairLimits) -> tuple[str, Evidence] | None:
    shares = [_load_shares(sample, ports) for sample in window.recent(Rdma)]
    if not (shares and all(shares)):
        return None
    series = [shares]
    for port in (port for port in ports if len(port.netdevs) > 1):
        members = ([nic for nic in sample.nics if nic.name in port.netdevs] for sample in window.recent(Nics))
        series.append([[float(nic.sent_bytes) for nic in nics if nic.sent_bytes is not None] for nics in members])
    for readings in series:
        ratios = [min(loads) / max(loads) if any(loads) else 1.0 for loads in readings]
        if ratios and max(ratios) < limits.uneven_share:
            return "uneven", fact("the least busy carries, of the busiest", 100 * ratios[-1], "%", RDMA_FOLDER)
    return None


def _underused(
    window: Window, view: Collectives, ports: list[RdmaPort], limits: QueuePairLimits
) -> tuple[str, Evidence] | None:
    """Returns the symptom if traffic is low while the GPUs wait. Low traffic alone may be all that there is to send."""
    job, shares = environment.job_of(window, view.job), [_load_shares(sample, ports) for sample in window.recent(Rdma)]
    if not (job and shares and all(shares)) or max(map(max, shares)) >= limits.underused_share:
        return None
    readings = [gpu for rank in job.ranks for address in rank.accelerators for gpu in recent_readings(window, address)]
    if readings and all(is_loaded(gpu) and gpu.sm_active is not None and gpu.sm_active < 0.5 for gpu in readings):
        name = "of the line rate in use, while the GPUs wait"
        return "underused", fact(name, 100 * max(shares[-1]), "%", RDMA_FOLDER)
    return None


CASE = Case(
    "nccl-queue-pairs",
    QueuePairLimits,
    judge,
    Page(
        title="One queue pair on a port that needs more",
        raised="A job runs on several nodes with one queue pair for each connection, on ports that one queue pair may"
        " not fill. Those are bonded ports, ports of 800 Gb/s or more, and ConnectX-8 and ConnectX-9 NICs. By itself,"
        " this is a note."
        "\nIt becomes a risk if one port, or one member of a bond, carries less than half the traffic of the busiest."
        " It is also a risk if the ports stay under half their line rate while the GPUs read as busy with few active"
        " SMs.",
        quiet="The job runs on one node, already sets NCCL_IB_QPS_PER_CONNECTION above 1, or uses a network plugin. A"
        " bond beside faster ports is ignored, because NCCL does not use it.",
        cost="The cost is not measured.",
        fix="Try NCCL_IB_QPS_PER_CONNECTION=4, and measure. It does not help everywhere.",
        proof="simulated",
        proof_detail="Simulated sysfs trees and NCCL logs.",
        incidents=(
            "On 512 GB300 GPUs with ConnectX-8 NICs, four queue pairs cut the iteration time from 1.09 to 0.83 s"
            " (NVIDIA Technical Blog, Exemplar Cloud, 2026).",
        ),
    ),
    needs_load=False,
    tenant_safe=True,
    idles_gpus=True,
    in_job_log=True,
    cause=lambda _: "too few RDMA queue pairs",
)
