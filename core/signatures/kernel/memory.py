"""Lists the signatures of processes that were killed for lack of memory."""

from functools import partial

from stallwatch.signatures.kernel.signature import LINUX, OLDER, KernelSignature

_VICTIM = r"(?P<pid>\d{1,9})(?:, UID \d+,)? \((?P<victim>.{1,64}?)\)"
_AT_LIMIT = r"Memory cgroup out of memory|CONSTRAINT_MEMCG|as a result of limit of"
_LESS = "use fewer loader workers, a smaller prefetch_factor or less pinned memory"
_kill = partial(
    KernelSignature,
    case="memory-pressure",
    origin=f"{LINUX}mm/oom_kill.c, mm/memcontrol.c{OLDER}",
    owner="job",
    subject="{victim}",
    ends_jobs=True,
    verify="The next run's memory stays under its limit, and the log shows no new kill.",
)

# The reader tells the first three apart by the report before the kill, which also gives `{limit}` and `{of_job}`.
SIGNATURES = (
    _kill(
        id="oom-kill",
        words=("Killed process ", "Kill process ", "oom-kill:constraint="),
        pattern=r"(?:(?:Memory cgroup o|O)ut of memory(?: \(\w+\))?: Kill(?:ed)? process "
        rf"|Killed process (?=.{{1,100}}total-vm)){_VICTIM}"
        r"|oom-kill:constraint=\S{1,1500},task=(?P<task>.{1,64}?),pid=(?P<task_pid>\d{1,9})",
        what="The node ran out of memory, and the OOM killer ended {victim} (PID {pid}){of_job}",
        remedy=f"Run less on the node at once, or {_LESS}. A memory limit for each job protects the others.",
    ),
    _kill(
        id="oom-kill-at-limit",
        words=(),
        pattern=_AT_LIMIT,
        what="The OOM killer ended {victim} (PID {pid}){of_job} at its cgroup's memory limit{limit}",
        remedy=f"Give the job more memory (Slurm's --mem, or the pod's limit), or {_LESS}.",
    ),
    _kill(
        id="oom-kill-of-service",
        words=(),
        pattern=_AT_LIMIT,
        severity="note",
        what="The OOM killer ended {victim} (PID {pid}), which seems to be no GPU job",
        remedy="If it matters, give it more memory.",
    ),
    _kill(
        id="oomd-kill",
        words=(" due to memory pressure for /", " due to memory used (", " due to swap used ("),
        pattern=r"(?:Killed|Marked) (?:/[^\s/]{1,255}){0,20}/(?P<victim>[^\s/]{1,255})(?: for killing)?"
        r" due to (?:memory pressure for|memory used|swap used)",
        origin="systemd-oomd, from public reports",
        what="systemd-oomd ended {victim} for lack of memory",
        remedy=f"Run less on the node at once, or {_LESS}. `oomctl` shows the limits that it applies.",
    ),
    _kill(
        id="earlyoom-kill",
        words=("sending SIGTERM to process ", "sending SIGKILL to process "),
        pattern=r'sending SIG(?:TERM|KILL) to process (?P<pid>\d{1,9})(?: uid \d+)? "(?P<victim>[^"]{1,64})":'
        r" (?:badness|oom_score)",
        origin="earlyoom: kill.c",
        what="The node ran low on memory, and earlyoom ended {victim} (PID {pid})",
        remedy=f"Run less on the node at once, or {_LESS}.",
    ),
)
