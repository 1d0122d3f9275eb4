"""Reads the settings, libraries, devices and topology file that a rank's NCCL or HCCL has to work with."""

import json
import subprocess
import sys

from msgspec.structs import replace

from stallwatch.probes.files.collectives.hcl_log import HclLog
from stallwatch.probes.files.reader import Block
from stallwatch.probes.jobs.environment.process import KEPT, MAX_VALUE, RankProcess
from stallwatch.probes.sandbox import topology_xml
from stallwatch.probes.sandbox.job_root import JobRoot, Unreadable
from stallwatch.samples import Job
from stallwatch.samples.environment import Collectives, ContainerInfo, SourcedValue, TopologyFile, nccl_number

DEFAULT_TOPOLOGY = "/var/run/nvidia-topologyd/virtualTopology.xml"
SYSTEM_CONF = "/etc/nccl.conf"
PARSE_DEADLINE_S = 10.0
MAX_PLUGINS = 16
# This plugin uses verbs itself, and lies in most of NVIDIA's images.
_VERBS_PLUGIN = ("hpcx", "nccl_rdma_sharp")


def parse_conf(text: str, source: str) -> dict[str, SourcedValue]:
    """Parses an `nccl.conf` as NCCL does: nothing is trimmed or unquoted, and the first value counts."""
    settings: dict[str, SourcedValue] = {}
    for number, line in enumerate(text.split("\n"), 1):
        name, equals, value = line.partition("=")
        if equals and name in KEPT:
            settings.setdefault(name, SourcedValue(value=value[:MAX_VALUE], source=f"{source}:{number}"))
    return settings


def describe(process: RankProcess, job: Job) -> Collectives | None:
    """Returns a job's view of NCCL or HCCL, or None if it shows no sign of either library."""
    many_nodes, nodes = process.nodes(len(job.ranks))
    view = Collectives(library="nccl", source=f"/proc/{process.pid}", job=job.id, many_nodes=many_nodes, nodes=nodes)
    if process.sets_any("HCCL_") or process.mapped("libhcl.so", "libSynapse.so"):
        return _hccl(process, view)
    launched = job.gpus and any(map(process.number, ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE")))
    linked = process.mapped("libnccl.so", "libtorch_cuda.so")
    # PyTorch links it for every job, also for tasks that only share an allocation.
    used = linked and (launched or not process.mapped("libtorch") or process.mapped("libibverbs", "libnccl-net"))
    # A site may set NCCL's variables for every job, also for one that is seen to run on CUDA without it.
    likely = process.sets_any("NCCL_") or (job.gpus and many_nodes)
    configured = likely and not process.mapped("libcuda.so")
    if not (used or launched or configured) or process.number("WORLD_SIZE") == 1:
        return None
    if any("nvidia-caps-imex-channels" in target for target in process.open_files):
        view = replace(view, many_nodes=None)  # its nodes may be one NVLink domain
    return _nccl(process, view)


def _nccl(process: RankProcess, view: Collectives) -> Collectives:
    root, settings = process.root, process.settings()
    if not root.visible:
        return replace(view, settings=settings)
    in_homes = filter(root.is_file, (f"{home}/.nccl.conf" for home in process.homes()))
    for path in filter(None, (process.variable("NCCL_CONF_FILE") or next(in_homes, None), SYSTEM_CONF)):
        settings = parse_conf(root.text(path), path[:MAX_VALUE]) | settings
    inside = ContainerInfo(
        source=root.path,
        verbs_library=bool(process.mapped("libibverbs") or process.finds("libibverbs.so.1", "libibverbs.so")),
        verbs_devices=any(name.startswith("uverbs") for name in root.names("/dev/infiniband")),
        verbs_open=any(target.startswith("/dev/infiniband/uverbs") for target in process.open_files),
        plugin=_plugin(process, settings),
        as_started=process.as_started,
    )
    named = settings.get("NCCL_TOPO_FILE")
    if named is None and root.exists(DEFAULT_TOPOLOGY):  # an empty name also keeps NCCL from the default
        named = SourcedValue(value=DEFAULT_TOPOLOGY, source=root.path)
    topology = _topology(root, named) if named and named.value else None
    return replace(view, settings=settings, inside=inside, topology=topology)


def _plugin(process: RankProcess, settings: dict[str, SourcedValue]) -> str | None:
    """Returns the name of a network plugin that may take the place of NCCL's own use of verbs."""
    asked = settings["NCCL_NET_PLUGIN"].value if "NCCL_NET_PLUGIN" in settings else ""
    if asked.lower() == "none":
        return None
    listed = [name for name in asked.split(",")[:MAX_PLUGINS] if name]
    names = [file for name in listed for file in (name, f"libnccl-net-{name}.so")] or ["libnccl-net.so"]
    found = process.mapped("libnccl-net") or next(filter(process.root.is_file, listed), None) or process.finds(*names)
    # The plugin for verbs has a switch of its own, and does not heed NCCL's.
    overrides = nccl_number(settings, "NCCL_IB_DISABLE") and not nccl_number(settings, "NCCL_IBEXT_DISABLE")
    if not found or (any(name in found for name in _VERBS_PLUGIN) and not overrides):
        return None
    return found.rpartition("/")[2][:100]


def _topology(root: JobRoot, named: SourcedValue) -> TopologyFile:
    """Checks a job's topology file. It is untrusted, so an unprivileged child process parses it."""
    topology = TopologyFile(path=named.value, source=named.source)
    command = [sys.executable, "-I", "-S", topology_xml.__file__]
    try:
        data = root.whole(named.value)
        done = subprocess.run(command, input=data, capture_output=True, timeout=PARSE_DEADLINE_S, cwd="/", check=True)
    except Unreadable as error:  # our own lack of permission says nothing of the job's
        return topology if "permission denied" in str(error) else replace(topology, problem=str(error))
    except (OSError, subprocess.SubprocessError):
        return topology
    found = json.loads(done.stdout)
    problem = found["problem"] if data else "is empty"
    return replace(topology, problem=problem, gpus=() if problem else tuple(found["gpus"]), loaded=not problem)


def _hccl(process: RankProcess, view: Collectives) -> Collectives:
    """Adds HCCL's settings to the view, and what its log says of the network."""
    view = replace(view, library="hccl", settings=process.settings())
    # Only the log that it has open is read, since the folder holds the logs of other ranks and runs too.
    path = next((target for target in process.open_files if target.endswith("/hcl.log")), None)
    if not path:
        return view
    log = HclLog(path)
    log.feed(Block(process.root.text(process.root.from_outside(path))))
    logged = log.view()
    return replace(
        view, network=logged.network, direct=logged.direct, bounced=logged.bounced, no_direct=logged.no_direct
    )
