"""Gives each private name an alias, such as `host-1`, which is the same throughout one export."""

import hashlib
import re
import secrets
from collections import Counter

from stallwatch.daemon.history.redaction.public_code import is_public_frame, is_public_library

_KERNEL_THREAD = re.compile(
    r"(kworker/(u?\d+:|R-)|(ksoftirqd|migration|cpuhp|rcuo?[cgp]|irq|swapper)/\d+)[\w/:+.-]*|swapper|interrupts|rcu_(sched|preempt)"
    r"|k(swapd|compactd)\d+|khugepaged|md\d+_(resync|reshape|raid\d+)|loop\d+|\[(other processes|unknown)\]"
)
_EVERYDAY_PROGRAM = re.compile(
    r"python[\d.]*t?|pt_(main_thread|data_worker)|stallwatch|systemd|bash|sh|sleep|time|env|top|watch|cat|echo|find|less"
    r"|more|mount|sync|taskset|numactl|nice|ionice|srun|mpirun|sudo|dd|cp|mv|rm|ls|ps|du|xz|an exited process"
)
_ANONYMOUS = re.compile(r"<(module|locals|lambda|listcomp|dictcomp|setcomp|genexpr|string|stdin)>")
_CGROUPS = re.compile(r"/sys/fs/cgroup(?:/(?:cpu|cpuacct|cpu,cpuacct|cpuset|memory|blkio|unified)(?=/|$))?")
_CONTROL_FILE = re.compile(r"(cpu|cpuset|memory|io|blkio|cgroup)\.[a-z_.]+")
_SYSTEM = re.compile(
    r"/(sys|proc)(/.*)?|/dev(/(accel|infiniband|nvidia-caps|cpu/\d+))?(/[^/]+)?|/GDRDMA"
    r"|/etc/(nccl\.conf|cufile\.json|default/grub|fstab|(sysctl|modprobe)\.d/?|stallwatch(/config\.toml)?)"
    r"|/(var/)?run/(udev|nvidia-topologyd(/virtualTopology\.xml)?|stallwatch(-devices)?(/[\w.-]+)?)"
)
_LUSTRE_NAME = re.compile(r"(/lustre/\w+/)([^/]+)")
_IN_A_PROCESS = re.compile(r"/proc/\d+/(root|cwd)(?=/)")


class Aliases:
    """Hands out the aliases of one export. Each method returns a name as the export may show it."""

    def __init__(self) -> None:
        self.system_names: set[str] = set()
        """Further names of processes that are known to be the kernel's."""
        self._aliases: dict[tuple[str, str], str] = {}
        self._counts: Counter[str] = Counter()
        self._secret = secrets.token_bytes(16)

    def alias(self, kind: str, name: str) -> str:
        if (kind, name) not in self._aliases:
            self._counts[kind] += 1
            self._aliases[kind, name] = f"{kind}-{self._counts[kind]}"
        return self._aliases[kind, name]

    def verdict_id(self, name: str) -> str:
        """Hashes a verdict's id again with a secret.

        The id is a hash of names, against which a guess could be tried.
        """
        return hashlib.blake2s(name.encode(), digest_size=6, key=self._secret).hexdigest()

    def job(self, name: str) -> str:
        scheme, _, rest = name.partition(":")
        if scheme == "pid" and rest.isdecimal():
            return name
        if scheme == "cgroup":
            return f"cgroup:{self.path(rest)}"
        return f"{scheme}:{self.alias('job', rest)}" if scheme in ("slurm", "pod") else self.alias("job", name)

    def process(self, text: str) -> str:
        """Returns a process's alias, or its name if that is public. Its PID may follow, as in `backup (PID 9)`."""
        name, pid = split_pid(text)
        is_public = _KERNEL_THREAD.fullmatch(name) or _EVERYDAY_PROGRAM.fullmatch(name) or name in self.system_names
        return text if is_public else self.alias("process", name) + pid

    def library(self, name: str) -> str:
        return name if is_public_library(name) or _EVERYDAY_PROGRAM.fullmatch(name) else self.alias("library", name)

    def function(self, name: str) -> str:
        """Returns a function's alias. A class and each of its methods have aliases of their own."""
        return ".".join(
            part if _ANONYMOUS.fullmatch(part) else self.alias("function", part) for part in name.split(".")
        )

    def python_frame(self, function: str, file: str, line: str) -> str:
        if not is_public_frame(function, file):
            stem = file.removesuffix(".py")
            function = self.function(function)
            file = file if _ANONYMOUS.fullmatch(file) else self._steps(stem) + file[len(stem) :]
        return f"{function} ({file}:{line})"

    def path(self, path: str) -> str:
        """Returns a path with its private components replaced. The system's own paths stay."""
        if match := _CGROUPS.match(path):
            folder, _, last = path[match.end() :].rpartition("/")
            is_file = _CONTROL_FILE.fullmatch(last) and not last.endswith((".slice", ".scope", ".service"))
            return match[0] + (f"{self._steps(folder)}/{last}" if is_file else self._steps(path[match.end() :]))
        if match := _IN_A_PROCESS.match(path):
            return match[0] + self.path(path[match.end() :])
        if _SYSTEM.fullmatch(path):
            return _LUSTRE_NAME.sub(lambda found: found[1] + self.alias("path", found[2]), path)
        return self._steps(path)

    def _steps(self, path: str) -> str:
        return "/".join(step if step in ("", ".", "..", "~") else self.alias("path", step) for step in path.split("/"))


def split_pid(text: str) -> tuple[str, str]:
    """Splits `backup (PID 9)` into the name and the rest."""
    name = re.sub(r" \(PID \d+\)$", "", text)
    return name, text[len(name) :]
