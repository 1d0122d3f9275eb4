"""Replaces the names of hosts, users, jobs, processes and paths, each always by the same alias.

Every string of a stored type is searched unless its field is known to hold no name, so a new field is safe by default.
"""

import hashlib
import ipaddress
import re
import secrets
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from functools import cache, lru_cache, partial
from typing import Any, Literal, TypeVar, get_args, get_origin

import msgspec
from msgspec import Struct

from stallwatch.history import NameKind
from stallwatch.samples import OWN_THREADS
from stallwatch.text import printable

T = TypeVar("T")

# Fields, as `Type.field` or by their name alone, that hold only our own words, the kernel's or a maker's.
_OURS = {
    *("case", "unit", "frames", "symbol", "function", "part", "since", "until", "time", "version", "config"),
    *("address", "parent", "accelerators", "cpus", "allowed_cpus", "busy_cpus", "system", "level", "action"),
    *("ruled_out", "not_applicable", "events", "link_events", "pauses", "softirqs", "some", "pressure", "groups"),
    *(
        "Missing.kind",
        "Series.name",
        "Silence.id",
        "Digest.sight",
        "Digest.names",
        "origin",
        "reasons",
        "driver",
        "Answer.configuration",
        "Run.configuration",
        "currency",
        "lowered_by",
    ),
    *("GpuSignal.name", "Gpu.name", "Disk.name", "Disk.model", "DiskSignal.name", "PciSignal.role"),
}
_FREE_SETTINGS = ("kernel_arguments", "nccl_settings", "system")
_PROCESSES = {f"{kind}.name" for kind in ("Rank", "Job", "Stack", "RankSignal", "JobSignal", "IssuerSignal", "Writer")}
_OF_PODS = ("Job", "JobSignal", "Verdict")
_KERNEL_THREAD = re.compile(
    r"(kworker/(u?\d+:|R-)|(ksoftirqd|migration|cpuhp|rcuo?[cgp]|irq|swapper)/\d+)[\w/:+.-]*|swapper|rcu_(sched|preempt)"
    r"|k(swapd|compactd)\d+|khugepaged|md\d+_(resync|reshape|raid\d+)|loop\d+|\[(other processes|unknown)\]"
)
# Programs that everybody has, and words that tell of nobody and that our own sentences are made of.
_PROGRAM = re.compile(
    r"python[\d.]*t?|pt_(main_thread|data_worker)|stallwatch|systemd|bash|[A-Za-z]{1,2}|sleep|time|env|top|run|check|watch"
    r"|status|flame|job|node|disk|read|write|wait|cat|echo|find|less|more|set|test|limit|loader|thread|rank|host|kernel"
    r"|memory|mount|sync|taskset|numactl|nice|ionice|srun|mpirun|sudo|main|file|share|queue|busy|idle|the|for|and|its"
)
_LIBRARY = re.compile(
    r"(lib(c|m|dl|rt|z|pthread|gomp|stdc\+\+|gcc_s|python[\d.]*t?|c10|(torch|c10)_\w+|cud\w+|cublas\w*|cufile|nccl"
    r"|rccl|hcl|Synapse|hsa-runtime64|ibverbs|mlx5|nvidia-ml)|ld-linux[\w-]*)(-[\d.]+)?\.so[\d.]*|\[?vdso\]?"
)
# The steps of a Python file's path that stay, beside those of the standard library.
_MODULES = re.compile(
    r"python3[\d.]*t?|<[\w .]+>|futures|torch|data|_utils|loops|serialization|evaluation_loop|dataloader"
)
_CGROUPS = re.compile(r"/sys/fs/cgroup(?:/(?:cpu|cpuacct|cpu,cpuacct|cpuset|memory|blkio|unified)(?=/|$))?")
_CONTROL_FILE = re.compile(r"(cpu|cpuset|memory|io|blkio|cgroup)\.[a-z_.]+")
_SYSTEM = re.compile(
    r"/(sys|proc)(/.*)?|/dev(/(accel|infiniband|nvidia-caps|cpu/\d+))?(/[^/]+)?|/GDRDMA"
    r"|/etc/(nccl\.conf|cufile\.json|default/grub|fstab|(sysctl|modprobe)\.d/?|stallwatch(/config\.toml)?)"
    r"|/(var/)?run/(udev|nvidia-topologyd(/virtualTopology\.xml)?|stallwatch(-devices)?(/[\w.-]+)?)"
)
_LUSTRE_NAME = re.compile(r"(/lustre/\w+/)([^/]+)")
_IN_A_PROCESS = re.compile(r"/proc/\d+/(root|cwd)(?=/)")
# ODD stands for the known paths that hold spaces or the like.
_SHAPES = (
    r"(?P<frame>(?<= \()(?:[^()\n]|\([^()\n]*\))+?(?=:\d+\)))"
    r"|(?P<path>(?:(?<![\w/.)\]>*%])~?|(?<=\w:))(?:ODD|/(?:[^\s/`'\",;:()]|[,:](?=[^\s/]))+)+(?<!\.))"
    r"|(?P<uuid>\b(?:GPU-|MIG-)?[0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}\b)"
    r"|(?P<ip>(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?![\w-]|\.\d)|(?<![\w:)>])[0-9a-f]{0,4}(?::[0-9a-f.]{0,15}){2,8}(?![\w:]))"
    r"|(?P<mac>\b(?:enx|wlx)[0-9a-f]{12}\b)"
)


def _is_words(kind: object) -> bool:
    """Whether a field's type admits only fixed words."""
    parts = [part for part in get_args(kind) if part not in (type(None), ...)]
    return get_origin(kind) is Literal or (bool(parts) and all(map(_is_words, parts)))


@cache
def _fields(kind: type[Struct]) -> list[tuple[str, str]]:
    named = ((field.name, f"{kind.__name__}.{field.name}", field.type) for field in msgspec.structs.fields(kind))
    return [(name, full) for name, full, held in named if not ({name, full} & _OURS or _is_words(held))]


class Redactor:
    def __init__(self) -> None:
        self._aliases: dict[tuple[str, str], str] = {}
        self._counts: Counter[str] = Counter()
        self._known: dict[str, str] = {}
        self._secret = secrets.token_bytes(16)
        self._pattern: re.Pattern[str] | None = None
        self._text = lru_cache(maxsize=1 << 16)(self._search)
        self._rules: dict[str, Callable[[str], str]] = {
            **dict.fromkeys(_PROCESSES, self._process),
            **dict.fromkeys(("Verdict.id", "Spell.id", "Entry.key", "Tick.lost_s", "Tick.backdated"), self._id),
            **{f"{kind}.{name}": partial(self.alias, name) for kind in _OF_PODS for name in ("namespace", "pod")},
            "Stack.library": self._library,
            "Frame.boot_id": lambda name: self.alias("boot", name),
            "Silence.reason": lambda _: "redacted",
            "Mount.source": lambda source: self._text(source) if source.startswith("/proc/") else "redacted",
        }

    def alias(self, kind: str, name: str) -> str:
        if (kind, name) not in self._aliases:
            self._counts[kind] += 1
            self._aliases[kind, name] = f"{kind}-{self._counts[kind]}"
        return self._aliases[kind, name]

    def learn(self, names: Mapping[str, NameKind]) -> None:
        """Names that stand in sentences, where no shape gives them away. All come before the first `of`."""
        for name, kind in names.items():
            for real, alias in self._forms(name, kind).items():
                if real != alias and real.strip("/ "):
                    self._known.setdefault(real, alias)
                    self._known.setdefault(printable(real), alias)

    def _forms(self, name: str, kind: NameKind) -> dict[str, str]:
        if kind == "job":
            scheme, _, rest = name.partition(":")
            hidden = rest if scheme == "pid" else self._path(rest) if scheme == "cgroup" else self.alias("job", rest)
            said = {f"{word} {rest}": f"{word} {hidden}" for word in ("Job", "job")}
            return {name: f"{scheme}:{hidden}", **said, **({rest: hidden} if scheme == "pod" else {})}
        if kind == "pod":
            namespace, _, pod = name.partition("/")
            return {name: f"{self.alias('namespace', namespace)}/{self.alias('pod', pod)}"}
        if kind == "host":
            alias = self.alias("host", name)
            return {name: alias} if name[:1].isdigit() else {name: alias, name.partition(".")[0]: alias}
        if kind == "path":  # others are found by their shape
            return {name: self._path(name)} if re.search(r"^[^/]|[\s`'\",;:()]", name) else {}
        return {name: self._process(name) if kind == "process" else self.alias(kind, name)}

    def of(self, value: T) -> T:
        hidden: T = self._walk(value, self._text)
        return hidden

    def _walk(self, value: Any, rule: Callable[[str], str]) -> Any:
        if isinstance(value, str):
            return rule(value) if value else value
        if isinstance(value, tuple):
            return value if value and isinstance(value[0], int) else tuple(self._walk(one, rule) for one in value)
        if isinstance(value, dict):
            ids = rule == self._id
            return {
                self._walk(key, rule) if ids or ":" in str(key) else key: self._walk(one, rule)
                for key, one in value.items()
            }
        if not isinstance(value, Struct):
            return value
        changed = {
            name: self._walk(held, self._rules.get(full, self._text))
            for name, full in _fields(type(value))
            if (held := getattr(value, name)) and not isinstance(held, int | float)
        }
        if hasattr(value, "names"):
            changed["names"] = {}
        if settings := getattr(value, "configuration", None):  # a version may look like an address
            changed["configuration"] = settings | {k: self._text(v) for k, v in settings.items() if k in _FREE_SETTINGS}
        return msgspec.structs.replace(value, **changed)

    def _id(self, name: str) -> str:
        """A verdict's id is a hash of names, against which a guess could be tried."""
        return hashlib.blake2s(name.encode(), digest_size=6, key=self._secret).hexdigest()

    def _process(self, name: str) -> str:
        common = _KERNEL_THREAD.fullmatch(name) or _PROGRAM.fullmatch(name) or name == OWN_THREADS
        return name if common else self.alias("process", name)

    def _library(self, name: str) -> str:
        return name if _LIBRARY.fullmatch(name) or _PROGRAM.fullmatch(name) else self.alias("path", name)

    def _steps(self, path: str) -> str:
        return "/".join(step if step in ("", ".", "..", "~") else self.alias("path", step) for step in path.split("/"))

    def _path(self, path: str) -> str:
        if match := _CGROUPS.match(path):
            folder, _, last = path[match.end() :].rpartition("/")
            is_file = _CONTROL_FILE.fullmatch(last) and not last.endswith((".slice", ".scope", ".service"))
            return match[0] + (f"{self._steps(folder)}/{last}" if is_file else self._steps(path[match.end() :]))
        if match := _IN_A_PROCESS.match(path):
            return match[0] + self._path(path[match.end() :])
        if _SYSTEM.fullmatch(path):
            return _LUSTRE_NAME.sub(lambda found: found[1] + self.alias("path", found[2]), path)
        return self._steps(path)

    def _python_file(self, path: str) -> str:
        stem = path.removesuffix(".py")
        known = (step in sys.stdlib_module_names or _MODULES.fullmatch(step) for step in stem.split("/"))
        steps = (
            step if stays else self.alias("path", step) for step, stays in zip(stem.split("/"), known, strict=True)
        )
        return "/".join(steps) + path[len(stem) :]

    def _replace(self, match: re.Match[str]) -> str:
        found = match[0]
        if match.lastgroup == "known":
            return self._known[found]
        if match.lastgroup == "frame":
            return self._python_file(found)
        if match.lastgroup == "path":
            return self._path(found)
        if match.lastgroup != "ip":
            return self.alias("serial", found)
        try:
            ipaddress.ip_address(found)
        except ValueError:
            return found
        return self.alias("host", found) if found.strip(":") else found

    def _search(self, text: str) -> str:
        if self._pattern is None:
            names = sorted(self._known, key=len, reverse=True)
            words = "|".join(re.escape(name) for name in names if name[0] != "/") or "(?!)"
            odd = "|".join(re.escape(name) for name in names if name[0] == "/") or "(?!)"
            shapes = _SHAPES.replace("ODD", odd)
            self._pattern = re.compile(rf"(?P<known>(?<![\w-])(?:{words})(?![\w-]))|{shapes}")
        return self._pattern.sub(self._replace, text)
