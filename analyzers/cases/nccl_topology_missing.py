"""Detects a job that cannot see the host's topology file, or names one that is broken or another machine's."""

from stallwatch.analyzers.case import CannotTell, Case, Finding, Limits, Outcome, Page, fact
from stallwatch.analyzers.queries import environment
from stallwatch.analyzers.window import Window
from stallwatch.samples.devices import Gpus, Pci
from stallwatch.samples.environment import Collectives, TopologyFile, Views
from stallwatch.schema.verdicts import Evidence
from stallwatch.text import some_of


def judge(window: Window, limits: Limits) -> Outcome:
    outcome = environment.each_job(window, lambda sample, view: _judge_job(window, sample, view), "nccl")
    given = [file for file in window.require_latest(Views).topologies if file.gpus]
    if not given or (isinstance(outcome, list) and outcome):
        return outcome
    if not _machine_gpus(window):
        return CannotTell("no file shows the machine's GPUs", "add the output of `lspci` or `nvidia-smi -q`")
    findings = [_mismatch(window, None, file) for file in given]
    return [finding for finding in findings[:1] if finding] if all(findings) else []


def _machine_gpus(window: Window) -> dict[str, str]:
    """Returns the address of each NVIDIA GPU, with the source that shows it."""
    pci, gpus = window.latest(Pci), window.latest(Gpus)
    devices = pci.devices if pci else ()
    found = {one.address: one.source for one in devices if one.role == "gpu" and one.vendor == 0x10DE}
    return found | {gpu.address: gpu.cite("address") for gpu in (gpus.gpus if gpus else ()) if ":" in gpu.address}


def _mismatch(window: Window, job_id: str | None, file: TopologyFile) -> Finding | None:
    """Returns a finding if a topology file lacks some of the machine's GPUs."""
    machine = _machine_gpus(window)
    absent = sorted(machine.keys() - file.gpus) if file.gpus else []
    if not absent:
        return None
    return _finding(
        window,
        job_id,
        f"The topology file {file.path} is not this machine's: it lacks {len(absent)} of its {len(machine)} GPUs",
        "Use the file for this type of machine, or none on bare metal. NCCL reports no error for a wrong one.",
        fact("GPUs in the file", len(file.gpus), "", file.source),
        fact("not in it", some_of(absent), "", machine[absent[0]]),
    )


def _mount_advice(path: str) -> str:
    return f"Mount it and name it: `-v {path}:{path}:ro -e NCCL_TOPO_FILE={path}`."


def _judge_job(window: Window, sample: Views, view: Collectives) -> environment.Judgement:
    file, offered, who = view.topology, sample.host and sample.host.topology, environment.job_label(window, view.job)
    if file and file.problem:
        remedy = (
            _mount_advice(offered.value)
            if offered
            else "Mount the file at that path, mend it, or unset NCCL_TOPO_FILE."
        )
        evidence = fact("NCCL_TOPO_FILE", file.path, "", file.source)
        what = f"{who} names the topology file {file.path}, which {file.problem}"
        return _finding(window, view.job, what, remedy, evidence)
    if file:
        unsure = environment.NotLogged("whether its topology file loads is unknown", "add GRAPH to NCCL_DEBUG_SUBSYS")
        return _mismatch(window, view.job, file) or (None if file.loaded else unsure)
    if not view.job:
        reason = "a log does not show whether the host has a topology file"
        return environment.NotLogged(reason, "run `stallwatch check` beside the job")
    if not offered:
        return None
    if not view.inside:
        return environment.UNSEEN
    if view.inside.plugin:
        return CannotTell("the job's network plugin may set a topology file", environment.NCCL_LOG)
    return _finding(
        window,
        view.job,
        f"{who} does not see the host's topology file {offered.value}",
        _mount_advice(offered.value) + environment.may_set_itself(view),
        fact("on the host", offered.value, "", offered.source),
        fact("for the job", "no NCCL_TOPO_FILE, and no file at the default path", "", view.inside.source),
    )


def _finding(window: Window, job_id: str | None, what: str, remedy: str, *evidence: Evidence) -> Finding:
    return Finding(
        subject="NCCL topology",
        owner="job",
        job=environment.job_of(window, job_id),
        what=what,
        evidence=evidence,
        remedy=remedy,
        verify="With NCCL_DEBUG=INFO and NCCL_DEBUG_SUBSYS=INIT,GRAPH, the log says `Loading topology file`.",
    )


CASE = Case(
    "nccl-topology-missing",
    Limits,
    judge,
    Page(
        title="NCCL lacks the machine's topology",
        raised="The host has an NCCL topology file, at the default path or named in /etc/nccl.conf, but the job cannot"
        " see one. It is also raised if the job names a file that does not load, or that lacks some of the machine's"
        " GPUs.",
        quiet="The host has no topology file, as is normal on bare metal, or the job sees the file at the default"
        " path. If the job has a network plugin, that may set the file itself, so the case is unchecked.",
        cost="It is a risk: the time that it costs is not measured.",
        fix="Mount the host's topology file into the container, and set NCCL_TOPO_FILE.",
        proof="lab",
        proof_detail="A job in a mount namespace, with and without the host's file. That job is a stand-in that does"
        " not run NCCL. Real logs and vendors' topology files raise nothing.",
        incidents=(
            "A container had neither the topology file nor NCCL_TOPO_FILE. AllGather and ReduceScatter were slow, and"
            " no error was logged (NVIDIA Technical Blog, Exemplar Cloud, 2026).",
        ),
    ),
    needs_load=False,
    tenant_safe=True,
    in_job_log=True,
    cause=lambda _: "a missing or wrong NCCL topology file",
)
