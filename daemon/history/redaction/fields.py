"""Says what each text field of the stored types holds, so that `export --redact` knows what to do with it.

A field that is not listed here is taken for a secret, and each string in it is replaced. List a new field only if a
vendor needs it, or a case does in `analyze --rejudge`. A rule covers all strings in its field, a dict's keys included.
"""

from collections.abc import Callable
from enum import Enum
from typing import Any

from stallwatch import config, samples
from stallwatch.analyzers.engine.tracker import Entry
from stallwatch.daemon.history.redaction.public_code import is_public_library
from stallwatch.daemon.history.storefile import Run
from stallwatch.samples import devices, environment, matches, ranks, requests
from stallwatch.samples.records import Sample
from stallwatch.schema import history, resources, signals, stacks, steps, verdicts
from stallwatch.schema.requests import ServerSignal, StartSignal


class Text(Enum):
    """Classifies a string for redaction. The value of each kind of name begins its aliases, as in `host-1`."""

    PUBLIC = "public"
    """A word of ours, of the kernel or of a maker, such as a device's name or a version. It stays."""
    SYSTEM = "system"
    """A text from the kernel or a driver. The names, paths and addresses in it are replaced."""
    SENTENCE = "sentence"
    """A text that stallwatch put together. Words that are neither its own nor public are replaced too."""
    VERDICT_ID = "verdict"
    HOST = "host"
    USER = "user"
    JOB = "job"
    NAMESPACE = "namespace"
    POD = "pod"
    PROCESS = "process"
    PATH = "path"
    SERIAL = "serial"
    BOOT = "boot"
    PYTHON_FRAME = "frame"
    FUNCTION = "function"
    LIBRARY = "library"
    DROPPED = "redacted"
    """Free text that nothing else refers to."""
    UNKNOWN = "text"

    __hash__ = object.__hash__  # an enum's own is written in Python, and kinds are looked up for every string


Rule = Text | Callable[[Any], Text]
"""A function gets the struct that holds the field."""

PUBLIC, SYSTEM, SENTENCE = Text.PUBLIC, Text.SYSTEM, Text.SENTENCE


def _task_name(task: samples.Holder | samples.Issuer) -> Text:
    if task.in_kernel:
        return SYSTEM
    return SENTENCE if task.pid is None else Text.PROCESS


def _awaited(wait: samples.Wait) -> Text:
    if wait.kind == "thread" and wait.whom != samples.OWN_THREADS:
        return Text.PROCESS
    return Text.PATH if wait.kind == "file system" else SENTENCE


def _server(wait: samples.Wait) -> Text:
    return Text.PROCESS if wait.system == "FUSE" else Text.HOST


def _symbol(stack: samples.Stack) -> Text:
    return PUBLIC if stack.symbol == samples.GIL or is_public_library(stack.library or "") else Text.FUNCTION


def _mount_source(mount: samples.Mount) -> Text:
    return SENTENCE if mount.source.startswith("/proc/") else Text.DROPPED


def _volume_device(volume: samples.Volume) -> Text:
    return Text.PATH if "/" in volume.device else SENTENCE


_OF_A_JOB: dict[Rule, str] = {Text.JOB: "id part_of", Text.PROCESS: "name", Text.USER: "user"}
_OF_A_POD: dict[Rule, str] = {Text.NAMESPACE: "namespace", Text.POD: "pod"}

FIELDS: dict[type, dict[Rule, str]] = {
    # Jobs and their code
    Sample: {SENTENCE: "source"},
    samples.Frame: {Text.BOOT: "boot_id"},
    samples.Missing: {PUBLIC: "kind", SENTENCE: "reason enable"},
    samples.Job: {**_OF_A_JOB, **_OF_A_POD, PUBLIC: "busy_cpus"},
    samples.Rank: {Text.PROCESS: "name", PUBLIC: "allowed_cpus accelerators"},
    samples.Holder: {_task_name: "name"},
    samples.Wait: {_awaited: "whom", PUBLIC: "system", _server: "server"},
    samples.Crowd: {PUBLIC: "cpus"},
    samples.Quota: {Text.PATH: "cgroup limit_file"},
    samples.Stack: {
        Text.PROCESS: "name",
        PUBLIC: "frames",
        Text.LIBRARY: "library",
        _symbol: "symbol",
        Text.PYTHON_FRAME: "python own_line",
    },
    samples.Profile: {SENTENCE: "partial"},
    samples.Burst: {PUBLIC: "function frames"},
    # Steps
    samples.JobSteps: {Text.JOB: "id", Text.PATH: "checkpoint_folder", SENTENCE: "reason enable"},
    steps.StepSignal: {PUBLIC: "counted_by"},
    steps.HotLine: {PUBLIC: "phase", Text.PYTHON_FRAME: "function"},
    steps.StepChange: {PUBLIC: "phase", Text.PYTHON_FRAME: "functions"},
    # Servers. A URL gets one alias as a whole, since a service's name may be made of plain words.
    requests.JobRequests: {Text.JOB: "id", SENTENCE: "reason enable"},
    requests.ServerReading: {PUBLIC: "server", Text.HOST: "source", Text.JOB: "job"},
    requests.JobStart: {Text.JOB: "id", PUBLIC: "source disks", Text.PATH: "mount"},
    ServerSignal: {PUBLIC: "server", Text.HOST: "source"},
    StartSignal: {SENTENCE: "read_from"},
    # Hangs and crashes
    samples.JobPause: {Text.JOB: "id", SENTENCE: "reason"},
    samples.ThreadState: {
        Text.PROCESS: "name",
        SENTENCE: "target",
        Text.PATH: "mount",
        PUBLIC: "kernel",
        Text.PYTHON_FRAME: "frames",
    },
    samples.GroupCalls: {PUBLIC: "kind group"},
    samples.JobExits: {Text.JOB: "id"},
    samples.RankExit: {PUBLIC: "accelerators"},
    samples.StopRequest: {Text.PROCESS: "sender_name"},
    stacks.StackGroup: {Text.HOST: "hosts"},
    stacks.ThreadStack: {SENTENCE: "name doing", Text.PYTHON_FRAME: "frames"},
    stacks.RankPause: {SENTENCE: "what", Text.PYTHON_FRAME: "function", PUBLIC: "doing collective counts"},
    # A group's name and an error's text are the job's own.
    ranks.RankStates: {Text.JOB: "job", Text.HOST: "hosts"},
    ranks.Call: {PUBLIC: "name dtype", Text.PYTHON_FRAME: "line", SENTENCE: "source"},
    ranks.RankProgress: {SENTENCE: "source"},
    ranks.RankStack: {Text.HOST: "host", Text.PYTHON_FRAME: "frames line", SENTENCE: "source"},
    ranks.RankEnd: {Text.HOST: "host", PUBLIC: "signal", Text.PYTHON_FRAME: "line", SENTENCE: "source"},
    # CPUs and memory
    samples.Pressure: {PUBLIC: "some"},
    samples.Clocks: {PUBLIC: "turbo_off_by hot_cpus"},
    samples.ClockLimits: {PUBLIC: "cpus governor driver"},
    samples.IdleStates: {PUBLIC: "boot_limit"},
    samples.IdleState: {PUBLIC: "name"},
    samples.Interrupts: {SYSTEM: "received_packets"},
    samples.IrqCpu: {PUBLIC: "softirqs"},
    samples.IrqLine: {SYSTEM: "name"},
    samples.Iommu: {PUBLIC: "groups"},
    samples.Numa: {PUBLIC: "accelerator_nodes"},
    samples.NumaNode: {PUBLIC: "cpus"},
    samples.Memory: {PUBLIC: "events huge_page_defrag"},
    samples.MemoryLimit: {Text.JOB: "job", Text.PATH: "cgroup limit_file"},
    samples.Settings: {PUBLIC: "socket_buffers huge_pages"},
    # Storage
    samples.Disks: {PUBLIC: "idle"},
    samples.Disk: {PUBLIC: "name model"},
    samples.Issuer: {_task_name: "name"},
    samples.Writer: {Text.PROCESS: "name"},
    samples.RaidArray: {PUBLIC: "name level action disks faulty spares", SENTENCE: "source"},
    samples.IoLimits: {Text.JOB: "unreadable_jobs"},
    samples.IoLimit: {Text.JOB: "job", Text.PATH: "cgroup limit_file", PUBLIC: "device number"},
    samples.Drive: {PUBLIC: "name", SENTENCE: "source", Text.SERIAL: "serial"},
    samples.Volume: {Text.PATH: "mount", _volume_device: "device"},
    samples.NvmeQueue: {PUBLIC: "disk scheduler"},
    samples.Mount: {Text.PATH: "path", PUBLIC: "system", _mount_source: "source", Text.HOST: "server"},
    # The network. An interface's name may hold its MAC address.
    samples.RdmaPort: {SYSTEM: "name netdevs kind", PUBLIC: "events link_events parent", SENTENCE: "source"},
    samples.Nic: {SYSTEM: "name", PUBLIC: "pauses link_events", SENTENCE: "source"},
    samples.Link: {SYSTEM: "name"},
    # Accelerators and PCI
    devices.Gpus: {PUBLIC: "driver"},
    devices.Gpu: {
        PUBLIC: "address lines name",
        Text.SERIAL: "uuid",
        SYSTEM: "beyond_repair fabric recovery status lost",
        SENTENCE: "source",
    },
    devices.PcieLink: {SENTENCE: "source"},
    devices.Slice: {SYSTEM: "name"},
    samples.RankQueue: {SENTENCE: "reason enable"},
    samples.Feeding: {Text.LIBRARY: "library"},
    devices.Hang: {PUBLIC: "address"},
    devices.Pci: {PUBLIC: "others"},
    devices.PciDevice: {PUBLIC: "address driver parent errors", SYSTEM: "name", SENTENCE: "source acs_source"},
    devices.Bar: {SENTENCE: "source"},
    devices.KernelLog: {PUBLIC: "host_windows roles"},
    matches.Match: {PUBLIC: "signature", SYSTEM: "text values", SENTENCE: "source over since"},
    devices.DeviceEvent: {PUBLIC: "address", SYSTEM: "text", SENTENCE: "source"},
    # What a job's libraries see
    environment.Views: {Text.JOB: "unread_jobs"},
    environment.Collectives: {Text.JOB: "job", Text.HOST: "host", SENTENCE: "source settings"},
    environment.SourcedValue: {SENTENCE: "value source"},
    environment.ContainerInfo: {SENTENCE: "source", Text.LIBRARY: "plugin"},
    environment.TopologyFile: {Text.PATH: "path", SENTENCE: "source problem gpus"},
    environment.Count: {SENTENCE: "source"},
    environment.CuFile: {Text.JOB: "job", SENTENCE: "source"},
    # Verdicts and answers
    verdicts.Verdict: {
        **_OF_A_POD,
        Text.VERDICT_ID: "id",
        PUBLIC: "case since until",
        Text.JOB: "job overlaps",
        Text.HOST: "hosts",
        SENTENCE: "subject culprit summary remedy verify",
    },
    verdicts.Lost: {PUBLIC: "currency"},
    verdicts.Evidence: {SENTENCE: "name value unit source"},
    verdicts.Silence: {PUBLIC: "id until case", Text.DROPPED: "reason", SENTENCE: "subject", Text.JOB: "job"},
    verdicts.Answer: {
        Text.HOST: "host",
        PUBLIC: "time ruled_out not_applicable headroom version",
        SENTENCE: "collect shedding configuration",
    },
    verdicts.Unchecked: {PUBLIC: "case explained_by", SENTENCE: "reason enable"},
    verdicts.Period: {PUBLIC: "since until"},
    verdicts.Break: {PUBLIC: "since until"},
    resources.Headroom: {PUBLIC: "lowered_by"},
    signals.Signals: {PUBLIC: "pressure idle_states", SENTENCE: "missing"},
    signals.JobSignal: {
        **_OF_A_JOB,
        **_OF_A_POD,
        Text.JOB: "id part_of overlaps",
        PUBLIC: "origin currency usage",
        SENTENCE: "steps_unknown requests_unknown",
    },
    signals.RankSignal: {Text.PROCESS: "name", PUBLIC: "allowed_cpus accelerators"},
    signals.LedgerDetail: {PUBLIC: "part", SENTENCE: "name"},
    signals.SymbolSignal: {PUBLIC: "symbol"},
    signals.ClockSignal: {SENTENCE: "source"},
    signals.NumaSignal: {PUBLIC: "cpus"},
    signals.DiskSignal: {PUBLIC: "name"},
    signals.IssuerSignal: {Text.PROCESS: "name"},
    signals.RaidSignal: {PUBLIC: "name level action"},
    signals.PortSignal: {SYSTEM: "name", PUBLIC: "events"},
    signals.GpuSignal: {PUBLIC: "address name reasons", SYSTEM: "lost"},
    signals.SliceSignal: {SYSTEM: "name"},
    signals.PciSignal: {PUBLIC: "address role parent", SYSTEM: "name"},
    signals.NeighbourSignal: {PUBLIC: "address path", SYSTEM: "name"},
    # The history's own records
    history.Tick: {Text.VERDICT_ID: "lost_s backdated", PUBLIC: "sight", Text.JOB: "baselines"},
    history.Coverage: {SENTENCE: "reason enable", PUBLIC: "explained_by"},
    history.Digest: {PUBLIC: "sight", Text.JOB: "members", Text.DROPPED: "names"},
    history.VerdictSpan: {Text.VERDICT_ID: "id", Text.JOB: "job"},
    history.Series: {PUBLIC: "name", SENTENCE: "subject"},
    Entry: {Text.VERDICT_ID: "key"},
    Run: {Text.HOST: "host", PUBLIC: "version", SENTENCE: "configuration"},
    config.Config: {PUBLIC: "probes cases"},
    config.TrackerConfig: {PUBLIC: "drain_cases"},
    config.PriceConfig: {PUBLIC: "currency"},
    config.CapacityConfig: {PUBLIC: "storage net"},
}

SETTINGS: dict[str, Text] = {
    **dict.fromkeys(("kernel", "microcode", "bios", "model", "rdma_firmware", "nvme_firmware", "gpus"), PUBLIC),
    **dict.fromkeys(("gpu_driver", "gaudi_driver", "mlx5_driver", "cpufreq_driver", "cpuidle_driver"), PUBLIC),
    **dict.fromkeys(("cpufreq_governor", "idle_states", "clock_source", "smt", "nvme_scheduler"), PUBLIC),
    **dict.fromkeys(("kernel_arguments", "system", "transparent_hugepage"), SYSTEM),
}
"""The values of a `configuration` that are not of our own making. A version may look like an address."""
