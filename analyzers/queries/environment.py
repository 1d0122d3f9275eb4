"""Answers the cases' questions about a job's NCCL, HCCL and cuFile."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

from stallwatch.analyzers.case import CannotTell, Finding, NotApplicable, Outcome, fact
from stallwatch.analyzers.queries.jobs import NO_JOB, current_jobs, label
from stallwatch.analyzers.window import Window
from stallwatch.samples import Job, Rdma, RdmaPort
from stallwatch.samples.devices import Gpus
from stallwatch.samples.environment import Collectives, SourcedValue, Views, nccl_number
from stallwatch.schema.verdicts import Evidence
from stallwatch.text import some_of

NCCL_LOG = "give `stallwatch analyze` its log with NCCL_DEBUG=INFO"
UNKNOWN_SPREAD = CannotTell("whether the job spans nodes is unknown", NCCL_LOG)
UNSEEN = CannotTell("the job's root cannot be seen", "run as root, or copy /proc/PID/root too")

Judgement = Finding | CannotTell | NotApplicable | None
"""A case's result for one job. None rules the case out for it."""


class NotLogged(CannotTell):
    """Marks a host whose log neither shows a fault nor rules it out. The logs of other hosts may decide."""


def job_of(window: Window, job_id: str | None) -> Job | None:
    return next((job for job in current_jobs(window) if job.id == job_id), None)


def job_label(window: Window, job_id: str | None) -> str:
    """Returns a job's label, to begin a sentence with."""
    job = job_of(window, job_id)
    return label(job) if job else "The job"


def may_set_itself(view: Collectives) -> str:
    """Returns a sentence for a remedy, where the job's memory could not be read for what it has set since its start."""
    unseen = view.job and (view.inside is None or view.inside.as_started)
    return " If the program sets this itself, its log with NCCL_DEBUG=INFO will show it." if unseen else ""


def cited(name: str, seen: SourcedValue | None) -> tuple[Evidence, ...]:
    """Returns a value as evidence, or nothing if it is absent."""
    return (fact(name, seen.value, "", seen.source),) if seen else ()


def no_user_outcome(window: Window, views: Views, library: str) -> CannotTell | NotApplicable:
    """Returns the outcome for when no job is seen to use a library."""
    if views.host is None:
        return CannotTell(f"no file shows {library}", f"add a job's {library} log")
    if views.unread_jobs:
        return CannotTell("the job's environment cannot be read", "run as root, or as the job's user")
    no_gpus = (missing := window.missing(Gpus)) and missing.absent
    return NotApplicable() if no_gpus or any(job.origin != "busiest" for job in current_jobs(window)) else NO_JOB


def _with_all_hosts(views: Views, alike: list[Finding]) -> Finding:
    """Returns the first of the findings for the hosts of them all. It names these if the job has others."""
    first, hosts = alike[0], tuple(sorted({host for finding in alike for host in finding.hosts}))
    all_hosts = {view.host for view in views.collectives if view.host}
    if not hosts or len(all_hosts) < 2:
        return replace(first, hosts=hosts)
    evidence = (*first.evidence, fact("hosts", some_of(hosts), "", ""))
    where = f" (on {some_of(hosts)}, of {len(all_hosts)} hosts in the log)" if len(hosts) < len(all_hosts) else ""
    return replace(first, hosts=hosts, evidence=evidence, what=first.what + where, key=f"{first.subject} {hosts[0]}")


def _distinct(views: Views, findings: list[Finding]) -> list[Finding]:
    """Returns one finding for each job and subject, unless hosts have it for different reasons."""
    alike: defaultdict[tuple[str | None, str, str], list[Finding]] = defaultdict(list)
    first_reason: dict[tuple[str | None, str, str | None], str] = {}
    # A host's first reason stands, an alarm before a note. Lines that name no host go with any.
    for finding in sorted(findings, key=lambda finding: (finding.advice, not finding.hosts)):
        job = finding.job.id if finding.job else None
        any_reason = first_reason.setdefault((job, finding.subject, None), finding.what)
        reason = any_reason
        if finding.hosts:
            reason = first_reason.setdefault((job, finding.subject, finding.hosts[0]), finding.what)
        alike[job, finding.subject, reason].append(finding)
    return [_with_all_hosts(views, some) for some in alike.values()]


def combine(views: Views, judgements: Iterable[Judgement]) -> Outcome:
    """Combines the results for each job into one outcome. The logs of a job's ranks tell of one fault."""
    results = list(judgements)
    if findings := [result for result in results if isinstance(result, Finding)]:
        return _distinct(views, findings)
    if unsure := next((result for result in results if isinstance(result, CannotTell)), None):
        return unsure
    if views.unread_jobs:
        return CannotTell("a job's environment cannot be read", "run as root")
    return [] if None in results else NotApplicable()


def each_job(window: Window, judge: Callable[[Views, Collectives], Judgement], *libraries: str) -> Outcome:
    """Runs `judge` on each job that uses one of the libraries, and combines the results."""
    views = window.require_latest(Views)
    users = [view for view in views.collectives if view.library in libraries]
    if not users:
        return NotApplicable() if views.collectives else no_user_outcome(window, views, "NCCL")
    results = [(view, judge(views, view)) for view in users]
    # A log seldom has every line of every host. What it shows of some settles the case.
    settled = {view.source for view, result in results if not view.job and not isinstance(result, CannotTell)}
    kept = ((view.host, one) for view, one in results if not (isinstance(one, NotLogged) and view.source in settled))
    with_hosts = (replace(one, hosts=(host,)) if isinstance(one, Finding) and host else one for host, one in kept)
    return combine(views, with_hosts)


def fabric_ports(window: Window) -> list[RdmaPort]:
    """Returns the active RDMA ports."""
    rdma = window.latest(Rdma)
    return [port for port in rdma.ports if port.active] if rdma else []


def is_on(value: str | None) -> bool:
    """Tells whether one of HCCL's switches is on. They take words as well as numbers."""
    return (value or "").strip().lower() not in ("", "0", "false", "no")


def kept_from_verbs(view: Collectives) -> tuple[str, str, SourcedValue] | None:
    """Returns why a job cannot use RDMA, the remedy and the evidence; or None if nothing is seen to prevent it."""
    settings, inside = view.settings, view.inside
    if (view.setting("NCCL_NET") or "").lower() == "socket":
        return "NCCL_NET is Socket", "Unset NCCL_NET", settings["NCCL_NET"]
    if inside and (inside.plugin or (view.setting("NCCL_NET") or "IB").upper() not in ("IB", "IBEXT")):
        return None
    if nccl_number(settings, "NCCL_IB_DISABLE"):
        return "NCCL_IB_DISABLE is set", "Unset NCCL_IB_DISABLE", settings["NCCL_IB_DISABLE"]
    if view.no_plugin:
        remedy = "Give the job its EFA devices (`--device=/dev/infiniband`, or the resource vpc.amazonaws.com/efa), and"
        return "its network plugin fails to start", f"{remedy} check them with `fi_info -p efa`", view.no_plugin
    no_library = "Add the verbs library and its providers to the image: `apt-get install libibverbs1 ibverbs-providers`"
    no_devices = (
        "Give the container the devices and let it lock memory: `--device=/dev/infiniband --ulimit memlock=-1`, or the"
        " RDMA device plugin's resource; the image also needs ibverbs-providers"
    )
    if view.no_verbs:
        lacks_library = "libibverbs" in view.no_verbs.value
        why = "the verbs library does not load" if lacks_library else "it can open no RDMA device"
        return why, no_library if lacks_library else no_devices, view.no_verbs
    if inside and not inside.verbs_open and not inside.verbs_library:
        also = "" if inside.verbs_devices else f". {no_devices}"
        evidence = SourcedValue(value="no libibverbs.so.1", source=inside.source)
        return "it sees no libibverbs", no_library + also, evidence
    if inside and not inside.verbs_open and not inside.verbs_devices:
        evidence = SourcedValue(value="no /dev/infiniband/uverbs*", source=inside.source)
        return "it sees no RDMA device", no_devices, evidence
    return None


def uses_sockets(view: Collectives) -> bool:
    """Tells whether a job's collectives go over TCP, by its log or else by its container."""
    if view.network or view.sockets:
        return bool(view.sockets) or (view.network is not None and view.network.value == "Socket")
    return view.inside is not None and kept_from_verbs(view) is not None
