"""Detects a job that spans nodes and uses TCP on a host that has RDMA."""

from stallwatch.analyzers.case import CannotTell, Case, Finding, Limits, NotApplicable, Outcome, Page, fact, lacks
from stallwatch.analyzers.queries import environment
from stallwatch.analyzers.queries.evidence import RDMA_FOLDER
from stallwatch.analyzers.window import Window
from stallwatch.samples import Rdma
from stallwatch.samples.environment import Collectives, SourcedValue, Views
from stallwatch.text import some_of

UNKNOWN_CAUSE = "Look above that line in the log for why NET/IB was not used, and at NCCL_IB_HCA"


def judge(window: Window, limits: Limits) -> Outcome:
    return environment.each_job(window, lambda sample, view: _judge_job(window, sample, view), "nccl")


def _rdma_evidence(window: Window, sample: Views, view: Collectives) -> SourcedValue | None:
    """Returns evidence that the host has RDMA, which may come from another rank's log."""
    if ports := environment.fabric_ports(window):
        return SourcedValue(value=some_of(port.name for port in ports), source=ports[0].source or RDMA_FOLDER)
    return view.ports or next((one.ports for one in sample.collectives if one.ports and one.job == view.job), None)


def _rdma_in_use(sample: Views) -> SourcedValue | None:
    """Returns a line of the job's log in which some rank uses RDMA."""
    for view in (view for view in sample.collectives if view.library == "nccl" and not view.job):
        if view.network and view.network.value.startswith("IB"):
            return view.network
        if view.direct:
            return SourcedValue(value="channels with GDRDMA", source=view.direct.source)
    return None


def _judge_job(window: Window, sample: Views, view: Collectives) -> environment.Judgement:
    if view.many_nodes is False:
        return None
    rdma = _rdma_evidence(window, sample, view) if view.job or environment.uses_sockets(view) else None
    if view.job and not rdma:
        return NotApplicable() if window.latest(Rdma) else lacks(window, Rdma)
    cause = environment.kept_from_verbs(view)
    if not environment.uses_sockets(view) and not (view.job and cause):
        if view.inside and view.inside.plugin and not view.inside.verbs_open:
            return CannotTell("the job has a network plugin, and no RDMA device open", environment.NCCL_LOG)
        if view.job:
            return None if view.inside else environment.UNSEEN
        used = view.network or view.direct or view.bounced
        return None if used else environment.NotLogged("the log does not name its network", environment.NCCL_LOG)
    if view.many_nodes is None:
        return environment.UNKNOWN_SPREAD
    where = "on a host with RDMA" if rdma else "though other ranks use RDMA"
    if not (rdma := rdma or _rdma_in_use(sample)) and view.no_plugin:
        where = "though it has a plugin for a faster network"
    elif not rdma:
        return CannotTell("the job uses TCP, and whether its hosts have RDMA is unknown", "add the output of `ibstat`")
    why, remedy, seen = cause or ("", UNKNOWN_CAUSE, None)
    sockets = view.sockets
    cause_name = next((name for name, setting in view.settings.items() if setting is seen), "cause")
    return Finding(
        subject="NCCL",
        owner="job",
        job=environment.job_of(window, view.job),
        culprit=why or None,
        what=f"{environment.job_label(window, view.job)} uses TCP between nodes, {where}" + (f": {why}" if why else ""),
        evidence=(
            *environment.cited("network", view.network),
            *([fact("channels over TCP", sockets.lines, "", sockets.source)] if sockets else []),
            *environment.cited(cause_name, seen),
            *environment.cited("nodes", view.nodes),
            *environment.cited("RDMA", rdma),
        ),
        remedy=f"{remedy}. Then start the job again.",
        verify="With NCCL_DEBUG=INFO, its channels read `via NET/IB`.",
    )


CASE = Case(
    "nccl-socket-fallback",
    Limits,
    judge,
    Page(
        title="NCCL falls back to TCP",
        raised="A job runs on several nodes and uses TCP, although the host has an active RDMA port. Its log shows the"
        " Socket network, or a setting turns RDMA off, or its container lacks the verbs library or the RDMA devices."
        "\nWith only a log, the host's ports may be unknown. It is then enough that other ranks use RDMA, or that the"
        " job's network plugin fails to start.",
        quiet="The job runs on one node, has a network plugin that works, or runs on a host without RDMA. NCCL"
        " normally sets up its connections over Ethernet, and that raises nothing.",
        cost="It is a risk: the time that it costs is not measured.",
        fix="Give the job the RDMA library, devices or setting that the verdict names.",
        proof="lab",
        proof_detail="A job in a mount namespace on Soft-RoCE, with and without the verbs library and the devices."
        " That job is a stand-in that does not run NCCL. Real logs of healthy jobs raise nothing.",
        incidents=(
            "A job ran about 40 times slower because its image had no libibverbs (PrimeIntellect-ai/prime-rl#1599).",
        ),
    ),
    needs_load=False,
    tenant_safe=True,
    idles_gpus=True,
    in_job_log=True,
    cause=lambda _: "NCCL falling back to TCP",
)
