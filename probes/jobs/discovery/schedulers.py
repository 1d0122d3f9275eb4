"""Tells which Slurm job or Kubernetes pod a process is in."""

import os
import re
from contextlib import suppress
from typing import NamedTuple

from stallwatch.probes.host import Host, to_int
from stallwatch.probes.processes.cgroups import memberships
from stallwatch.probes.processes.table import Process, status_field
from stallwatch.probes.sandbox.job_root import JobRoot, Unreadable

STEP = "slurmstepd"
POD_LOGS = "/var/log/pods"
NAMESPACE_FILE = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"

_SLURM = re.compile(r"slurm[^\n]*?/(?:job_(\d+)|(s[0-9A-HJKMNP-TV-Z]{13}))(?:/|$)", re.MULTILINE)
_STEP_TITLE = re.compile(rb"slurmstepd: \[(\d{1,12})[.\]]")
_POD = re.compile(r"kubepods[^\n]*?pod([0-9a-f]{8}(?:[-_]?[0-9a-f]{4}){3}[-_]?[0-9a-f]{12})")
_DNS_NAME = r"[a-z0-9][a-z0-9.-]{0,252}"


class Scheduled(NamedTuple):
    id: str
    cgroup: str | None = None
    """The path of the whole job's."""
    step: Process | None = None
    """The slurmstepd above the process."""
    namespace: str | None = None
    pod: str | None = None


def environment_value(host: Host, pid: int, *names: str, shape: str = r"\d{1,12}") -> str | None:
    """The first of these variables that a process has. Nothing else of its environment is kept."""
    block = b"\0" + (host.data(f"/proc/{pid}/environ") or b"")
    for name in names:
        if match := re.search(rf"\0{name}=({shape})(?:\0|$)".encode(), block):
            return match[1].decode()
    return None


def _step_above(host: Host, process: Process) -> tuple[Process, str] | tuple[None, None]:
    """With its job's number. Anybody can name a process so, but cannot make it root's."""
    for step in (one for one in process.ancestors() if one.name == STEP):
        # The owner comes first: a command line lies in the process's memory, whose pages may never come.
        trusted = to_int(status_field(host.text(f"/proc/{step.pid}/status"), "Uid")) in (0, os.geteuid())
        if trusted and (title := _STEP_TITLE.match(host.data(f"/proc/{step.pid}/cmdline") or b"")):
            return step, title[1].decode()
    return None, None


def _pod_names(host: Host, pid: int, uid: str) -> tuple[str | None, str | None]:
    """From the name of the kubelet's log folder; or else as the container has them, which it could change."""
    for folder in host.names(POD_LOGS):
        if match := re.fullmatch(rf"({_DNS_NAME})_({_DNS_NAME})_{uid}", folder):
            return match[1], match[2]
    with suppress(Unreadable):
        namespace = JobRoot(host, pid).read(NAMESPACE_FILE, 128).decode(errors="replace").strip()
        pod = environment_value(host, pid, "POD_NAME", "HOSTNAME", shape=_DNS_NAME)
        if pod and re.fullmatch(r"[a-z0-9-]{1,63}", namespace):
            return namespace, pod
    return None, None


def scheduled_as(host: Host, process: Process) -> Scheduled | None:
    step, number = _step_above(host, process)
    paths = memberships(host, process.pid).values()
    for slurm in filter(None, map(_SLURM.search, paths)):
        number = slurm[1] or number or environment_value(host, process.pid, "SLURM_JOB_ID") or slurm[2]
        return Scheduled(f"slurm:{number}", slurm.string[: slurm.end()], step)
    if step:
        return Scheduled(f"slurm:{number}", None, step)
    for pod in filter(None, map(_POD.search, paths)):
        uid, path = pod[1].replace("_", "-"), pod.string[: pod.end()] + pod.string[pod.end() :].partition("/")[0]
        return Scheduled(f"pod:{uid}", path, None, *_pod_names(host, process.pid, uid))
    return None
