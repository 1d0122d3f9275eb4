"""Detects a job whose accelerators send their data between nodes through the host's memory."""

from collections import defaultdict
from collections.abc import Sequence

from stallwatch.analyzers.case import CannotTell, Case, Finding, Limits, NotApplicable, Outcome, Page, fact, lacks
from stallwatch.analyzers.queries import environment
from stallwatch.analyzers.window import Window
from stallwatch.config import Count, Share
from stallwatch.samples import Rdma
from stallwatch.samples.environment import Collectives, DirectHost, Views, nccl_number
from stallwatch.schema.verdicts import Evidence, Owner

LEVEL = "NCCL_NET_GDR_LEVEL"
_PEERMEM = (
    "Load the module on every node: `sudo modprobe nvidia-peermem`, which needs NVIDIA's OFED. Or use dma-buf, which"
    " needs NVIDIA's open module and Linux 5.12."
)
_LOOK_CLOSER = (
    "If that is in place, NCCL_DEBUG_SUBSYS=INIT,NET shows whether the NICs can reach GPU memory, and"
    " `nvidia-smi topo -m` how far they are from the GPUs."
)
_CLOSER_NIC = (
    "Give each GPU a NIC behind its own switch, and a guest its topology file. NCCL_NET_GDR_LEVEL=SYS forces the direct"
    " path, which can be slower across sockets: measure it."
)
_SEE_DISTANCE = "`nvidia-smi topo -m` has PHB, NODE or SYS between a GPU and a NIC that are too far apart."
# The share is of at most this many channels, since containers on many machines may have one host name.
_MOST_CHANNELS_OF_A_HOST = 1000
_GAUDI_DIRECT = (
    "It needs libfabric 1.20 or newer but not 2.0, with a verbs or EFA provider, Linux 5.12, and ACS off; on EFA also"
    " FI_EFA_USE_DEVICE_RDMA=1."
)


class BounceLimits(Limits, frozen=True):
    """Sets how many channels through host memory a log must show."""

    # Both count one host's channels between nodes. A line or two of a log may only be torn.
    min_channels: Count = 2
    min_channel_share: Share = 0.02


def judge(window: Window, limits: BounceLimits) -> Outcome:
    bouncing = _bouncing_hosts(window.require_latest(Views).collectives, limits)

    def judge_job(sample: Views, view: Collectives) -> environment.Judgement:
        if view.many_nodes is False:
            return None
        if view.library == "hccl":
            return _judge_gaudi(window, view)
        if environment.uses_sockets(view):
            return CannotTell("the job uses TCP, which always goes through the host's memory")
        if view.job and sample.host:
            return _judge_running_job(window, view, sample.host)
        return _judge_log(window, view, (view.source, view.host) in bouncing)

    return environment.each_job(window, judge_job, "nccl", "hccl")


def _turned_off(window: Window, view: Collectives, *evidence: Evidence) -> Finding | None:
    """Returns a finding if a setting turns GPUDirect RDMA off."""
    if view.setting(LEVEL) not in ("0", "LOC"):
        return None
    evidence = (*environment.cited(LEVEL, view.settings[LEVEL]), *evidence)
    return _finding(window, view, f"{LEVEL} turns GPUDirect RDMA off", f"Unset {LEVEL}.", *evidence, owner="job")


def _bouncing_hosts(logs: Sequence[Collectives], limits: BounceLimits) -> set[tuple[str, str | None]]:
    """Returns the logs and hosts that have enough channels through host memory.

    One such host slows the whole job, however large that is. If there is none, a log's hosts are taken together.
    """

    def are_enough(hosts: Sequence[Collectives]) -> bool:
        bounced = sum(view.bounced.lines for view in hosts if view.bounced)
        direct = sum(view.direct.lines for view in hosts if view.direct)
        if len(hosts) == 1 and hosts[0].bounced_by_whole_ranks >= limits.min_channels:
            return True
        channels = min(bounced + direct, _MOST_CHANNELS_OF_A_HOST * len(hosts))
        return bounced >= max(limits.min_channels, limits.min_channel_share * channels)

    by_log: defaultdict[str, list[Collectives]] = defaultdict(list)
    for view in logs:
        by_log[view.source].append(view)
    found = []
    for hosts in by_log.values():
        alone = [view for view in hosts if are_enough([view])]
        if are_enough(hosts):
            alone += [view for view in hosts if view.bounced and not (alone and view.direct)]
        found += alone
    return {(view.source, view.host) for view in found}


def _judge_log(window: Window, view: Collectives, enough: bool) -> environment.Judgement:
    """Judges one host's part of an NCCL log. `enough` says that enough of its channels go through host memory."""
    bounced, direct = view.bounced, view.direct.lines if view.direct else 0
    lines = bounced.lines if bounced else 0
    # With no channel in the log, the ports' capability or NCCL's own summary has to do.
    unable = not view.direct and ((view.no_direct and not view.can_direct) or (bounced and not lines))
    if not (enough or unable):
        no_channels = environment.NotLogged("the log shows no channels between nodes", environment.NCCL_LOG)
        return None if view.direct else no_channels
    if view.many_nodes is None:
        return environment.UNKNOWN_SPREAD
    channels = f"of {lines + direct} channels" + (f" on {view.host}" if view.host else "")
    evidence = [fact(f"{channels}, without GDRDMA", lines, "", bounced.source)] if bounced and lines else []
    evidence += [fact("rings with GDR", "none", "", bounced.source)] if bounced and not lines else []
    if turned_off := _turned_off(window, view, *evidence):
        return turned_off
    if view.too_far and not view.no_direct:
        evidence += environment.cited("NCCL says", view.too_far)
        return _finding(window, view, "GPU and NIC are too far apart", _CLOSER_NIC, *evidence, advice=True)
    if view.can_direct and not view.no_direct:  # from 2.30 on, NCCL does not log the distance
        why = "the NICs can reach GPU memory, so GPU and NIC are likely too far apart"
        evidence += environment.cited("NCCL says", view.can_direct)
        return _finding(window, view, why, f"{_SEE_DISTANCE} {_CLOSER_NIC}", *evidence, advice=True)
    why = "the NICs cannot reach GPU memory" if view.no_direct else "GPUDirect RDMA is not in use"
    why = "GPUDirect RDMA is in use on only some channels" if direct else why
    # Where a rank has some direct channels, its machine has the module that it needs.
    has_module = direct and not view.bounced_by_whole_ranks
    unexplained = f"{_SEE_DISTANCE} {_CLOSER_NIC}" if has_module else f"{_PEERMEM} {_LOOK_CLOSER}"
    remedy = _PEERMEM if view.no_direct else unexplained
    return _finding(window, view, why, remedy, *evidence, *environment.cited("NCCL says", view.no_direct))


def _judge_running_job(window: Window, view: Collectives, host: DirectHost) -> environment.Judgement:
    """Judges a running NCCL job by its settings and the host's kernel modules."""
    if not environment.fabric_ports(window):
        return NotApplicable() if window.latest(Rdma) else lacks(window, Rdma)
    if view.many_nodes is None:
        return environment.UNKNOWN_SPREAD
    if turned_off := _turned_off(window, view):
        return turned_off
    if host.peermem:
        return None
    refused = view.settings["NCCL_DMABUF_ENABLE"] if not nccl_number(view.settings, "NCCL_DMABUF_ENABLE", 1) else None
    if (view.inside and view.inside.plugin) or not (refused or host.no_dma_buf):
        return CannotTell("without peermem, only the job's log shows whether its path is direct", environment.NCCL_LOG)
    no_dma_buf = host.no_dma_buf.value if host.no_dma_buf else "NCCL_DMABUF_ENABLE is 0"
    why = f"nvidia-peermem is not loaded, and {no_dma_buf}"
    evidence = (
        fact("nvidia-peermem", "not loaded", "", "/sys/module"),
        *environment.cited("dma-buf", host.no_dma_buf or refused),
    )
    return _finding(window, view, why, _PEERMEM, *evidence, owner="node" if host.no_dma_buf else "job")


def _judge_gaudi(window: Window, view: Collectives) -> environment.Judgement:
    over_ofi = view.settings["HCCL_OVER_OFI"] if environment.is_on(view.setting("HCCL_OVER_OFI")) else None
    asked = [view.setting(name) for name in ("HCCL_GAUDI_DIRECT", "HCCL_PEER_DIRECT")]
    if view.direct or (not view.bounced and any(map(environment.is_on, asked))):  # asked for, it works or the job ends
        return None
    if not (view.bounced or over_ofi):
        return CannotTell("only hcl.log shows whether the path is direct", "set LOG_LEVEL_ALL_HCL=2")
    if view.job and view.many_nodes is None:
        return environment.UNKNOWN_SPREAD
    evidence = [fact("scale-out", "host NICs, not direct", "", view.bounced.source)] if view.bounced else []
    if view.no_direct:
        return _finding(window, view, "Gaudi Direct was tried and failed", _GAUDI_DIRECT, *evidence)
    remedy = f"Set HCCL_GAUDI_DIRECT=1 beside HCCL_OVER_OFI=1, or set neither. {_GAUDI_DIRECT}"
    why = "it uses host NICs without HCCL_GAUDI_DIRECT"
    return _finding(window, view, why, remedy, *evidence, *environment.cited("HCCL_OVER_OFI", over_ofi), owner="job")


def _finding(
    window: Window,
    view: Collectives,
    why: str,
    remedy: str,
    *evidence: Evidence,
    advice: bool = False,
    owner: Owner = "node",
) -> Finding:
    proof = "its channels end in `/GDRDMA`" if view.library == "nccl" else "hcl.log says `Gaudi-direct is enabled`"
    level = "NCCL_DEBUG=INFO" if view.library == "nccl" else "LOG_LEVEL_ALL_HCL=2"
    return Finding(
        subject=view.library.upper(),
        owner=owner,
        job=environment.job_of(window, view.job),
        culprit=why,
        advice=advice,
        what=f"{environment.job_label(window, view.job)} sends its data between nodes through host memory: {why}",
        evidence=(*evidence, *environment.cited("nodes", view.nodes)),
        remedy=remedy,
        verify=f"With {level}, {proof}.",
    )


CASE = Case(
    "host-memory-bounce",
    BounceLimits,
    judge,
    Page(
        title="Data between nodes goes through host memory",
        raised="A job runs on several nodes, and its GPUs do not send directly to the network. Its NCCL log shows RDMA"
        " channels without GDRDMA on at least one host, or a setting turns GPUDirect RDMA off, or the host has neither"
        " the nvidia-peermem module nor support for dma-buf."
        "\nOn Gaudi, it is raised if the job uses the host's NICs without Gaudi Direct.",
        quiet="The job runs on one node, or only a garbled log line lacks GDRDMA. Sending from host memory while"
        " receiving directly is fine."
        "\nIf the log says that the GPU and the NIC are too far apart, it is a note. It is also a note if the log says"
        " that the NICs can reach GPU memory. The distance is then the likely cause, which NCCL no longer logs since"
        " version 2.30."
        "\nFor a running job on a host with dma-buf but no nvidia-peermem, only the job's log can tell, so the case is"
        " unchecked.",
        cost="It is a risk: the time that it costs is not measured.",
        fix="Enable GPUDirect RDMA or Gaudi Direct. The verdict names what is missing.",
        proof="real file",
        proof_detail="Real NCCL logs with and without GPUDirect RDMA. Running jobs and the log of Gaudi's HCL are"
        " simulated.",
        incidents=(
            "NCCL's bandwidth fell from 180 to 10 GB/s when it did not recognise the peermem module"
            " (NVIDIA/nccl#1676).",
            "Gaudi lost up to 50% of its performance on a cloud's host NICs (M. Piterberg, Breaking the Host Memory"
            " Bottleneck, 2026).",
        ),
    ),
    needs_load=False,
    tenant_safe=True,
    idles_gpus=True,
    in_job_log=True,
    cause=lambda _: "a detour through host memory for data between nodes",
)
