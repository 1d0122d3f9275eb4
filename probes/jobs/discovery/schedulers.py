"""Tells which Slurm job or Kubernetes pod a process is in, by its cgroups and its ancestors."""

import os
import re
from contextlib import suppress
from typing import NamedTuple

from stallwatch.probes.host import Host
from stallwatch.probes.processes.cgroups import memberships
from stallwatch.probes.processes.table import Process, read_uid
from stallwatch.probes.sandbox.job_root import JobRoot, Unreadable

SLURMSTEPD = "slurmstepd"
POD_LOGS = "/var/log/pods"
NAMESPACE_FILE = "/var/run/secrets/kubernetes.io/serviceaccount/namespace"

_SLURM = re.compile(r"slurm[^\n]*?/(?:job_(\d+)|(s[0-9A-HJKMNP-TV-Z]{13}))(?:/|$)", re.MULTILINE)
_STEP_TITLE = re.compile(rb"slurmstepd: \[(\d{1,12})[.\]]")
_POD = re.compile(r"kubepods[^\n]*?pod([0-9a-f]{8}(?:[-_]?[0-9a-f]{4}){3}[-_]?[0-9a-f]{12})")
_DNS_NAME = r"[a-z0-9][a-z0-9.-]{0,252}"


class SchedulerJob(NamedTuple):
    """Identifies a Slurm job or a Kubernetes pod."""

    id: str
    cgroup: str | None = None
    """The path of the cgroup that holds the whole job."""
    step: Process | None = None
    """The slurmstepd above the process."""
    namespace: str | None = None
    pod: str | None = None


def environment_value(host: Host, pid: int, *names: str, shape: str = r"\d{1,12}") -> str | None:
    """Returns the first of these variables that a process has. Nothing else of its environment is kept."""
    block = b"\0" + (host.data(f"/proc/{pid}/environ") or b"")
    for name in names:
        if match := re.search(rf"\0{name}=({shape})(?:\0|$)".encode(), block):
            return match[1].decode()
    return None


def _step_above(host: Host, process: Process) -> tuple[Process, str] | tuple[None, None]:
    """Returns the slurmstepd above a process, and its job's number.

    Anybody can give a process that name, so it counts only if it belongs to root or to our own user.
    """
    for step in (one for one in process.ancestors() if one.name == SLURMSTEPD):
        # The owner is checked first, since reading a command line can block for ever on a page fault.
        trusted = read_uid(host, step.pid) in (0, os.geteuid())
        if trusted and (title := _STEP_TITLE.match(host.data(f"/proc/{step.pid}/cmdline") or b"")):
            return step, title[1].decode()
    return None, None


def _pod_names(host: Host, pid: int, uid: str) -> tuple[str | None, str | None]:
    """Returns a pod's namespace and name, from the name of the kubelet's log folder.

    Failing that, they are read from inside the container, which could have changed them.
    """
    for folder in host.names(POD_LOGS):
        if match := re.fullmatch(rf"({_DNS_NAME})_({_DNS_NAME})_{uid}", folder):
            return match[1], match[2]
    with suppress(Unreadable):
        namespace = JobRoot(host, pid).read(NAMESPACE_FILE, 128).decode(errors="replace").strip()
        pod = environment_value(host, pid, "POD_NAME", "HOSTNAME", shape=_DNS_NAME)
        if pod and re.fullmatch(r"[a-z0-9-]{1,63}", namespace):
            return namespace, pod
    return None, None


def scheduler_job_of(host: Host, process: Process) -> SchedulerJob | None:
    """Returns the Slurm job or the pod of a process, if it is in one."""
    step, number = _step_above(host, process)
    paths = memberships(host, process.pid).values()
    for slurm in filter(None, map(_SLURM.search, paths)):
        number = slurm[1] or number or environment_value(host, process.pid, "SLURM_JOB_ID") or slurm[2]
        return SchedulerJob(f"slurm:{number}", slurm.string[: slurm.end()], step)
    if step:
        return SchedulerJob(f"slurm:{number}", None, step)
    for pod in filter(None, map(_POD.search, paths)):
        uid, path = pod[1].replace("_", "-"), pod.string[: pod.end()] + pod.string[pod.end() :].partition("/")[0]
        return SchedulerJob(f"pod:{uid}", path, None, *_pod_names(host, process.pid, uid))
    return None
