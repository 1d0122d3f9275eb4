"""Declares each BPF map that Python reads or writes, with the fields of its key and value.

The C files explain the fields. `tests/unit/probes/test_bpf_maps.py` compares their names, offsets and sizes with the
BTF of the compiled programs.
"""

from dataclasses import dataclass
from typing import Annotated, Any, Generic, TypeVar

from msgspec import defstruct

from stallwatch.probes.bpf.structs import U8, U16, U32, U64, At, CStruct
from stallwatch.probes.processes.table import Image
from stallwatch.probes.symbols.interpreters import Layout

K = TypeVar("K")
V = TypeVar("V")
Comm = Annotated[bytes, "16s"]
RawSpot = Annotated[bytes, "40s"]
"""A packed `Spot`. Looking its bytes up in a cache is faster than unpacking them."""
PYTHON_FRAMES = 96
INSTRUCTION_BITS = 0xFFFFF
"""The part of a Python stack's key that holds 1 + the instruction of the job's own frame (`python_frames.h`)."""
CHUNK_BYTES = 512


@dataclass(frozen=True)
class MapSpec(Generic[K, V]):
    """Names a map, and the types of its key and value: a `CStruct`, or `int` for an unsigned number."""

    name: str
    key: type[K]
    value: type[V]


class Thread(CStruct):
    """Holds one thread's state, and its total time in each state (`threads.h`)."""

    since_ns: U64
    tid: U32
    state: Annotated[U8, At("state", offset=16)]
    running_ns: Annotated[U64, At("spent_ns[0]", offset=24)]
    queued_ns: Annotated[U64, At("spent_ns[1]")]
    throttled_ns: Annotated[U64, At("spent_ns[2]")]
    on_disk_ns: Annotated[U64, At("spent_ns[3]")]
    on_memory_ns: Annotated[U64, At("spent_ns[4]")]
    tgid: Annotated[U32, At("tgid", offset=64)]
    cpu: U32
    spot: Annotated[RawSpot, At("spot", offset=128)]
    first_seen_ns: Annotated[U64, At("first_seen_ns", offset=216)]
    exec_ns: U64
    comm: Comm
    parent_tgid: U32
    size = 256


class BlameKey(CStruct):
    """Pairs a thread that waited for a CPU with a process that ran on it (`holders.h`)."""

    waiter_tid: U32
    holder_tgid: U32


class Spot(CStruct):
    """Tells where a thread went to sleep (`threads.h`)."""

    kernel_stack: U64
    python_stack: U64
    user_address: U64
    start_stack: U64
    futex: U64


class WaitKey(CStruct):
    """Tells where a thread waited, and who woke it (`waits.h`)."""

    spot: RawSpot
    waker_stack: U64
    waker_pid_tgid: U64
    tid: Annotated[U32, At("pid_tgid.low")]
    pid: Annotated[U32, At("pid_tgid.high")]
    device: U32
    state: U32


class WaitSum(CStruct):
    """Sums the waits that have one key (`waits.h`)."""

    ns: U64
    count: U64


class LinkKey(CStruct):
    """Identifies a TCP connection that a thread read from. `port` is in network byte order (`links.h`)."""

    tid: U32
    port: U16
    family: U16
    address: Annotated[bytes, "16s"]


class Traffic(CStruct):
    """Holds a thread's waits for a TCP connection, and that connection's counters (`links.h`)."""

    wait_ns: Annotated[U64, At("waits.ns")]
    wait_count: Annotated[U64, At("waits.count")]
    received: U64
    sent: U64
    round_trip_us: U32
    retransmits: U32
    out_of_order: U32
    accepted: U32


class WaitSettings(CStruct):
    """Tells BPF when the tick began, and how often it may take a thread's stack (`sites.h`)."""

    read_ns: U64
    stack_every_ns: U64
    reuse_ns: U64
    images_version: U64


class KernelStack(CStruct):
    """Holds the addresses of a kernel stack, innermost first (`stacks.h`)."""

    address: Annotated[bytes, f"{8 * 64}s"]


class PythonStack(CStruct):
    """Holds the keys of the functions on a Python stack, innermost first (`python.h`)."""

    function: Annotated[bytes, f"{8 * PYTHON_FRAMES}s"]
    own: U64


class PythonFunction(CStruct):
    """Holds a Python function's name and file, each with its length and its bytes per character (`python.h`)."""

    name_bytes: Annotated[U32, At("name.bytes")]
    name_width: Annotated[U32, At("name.width")]
    name: Annotated[bytes, "128s", At("name.data")]
    file_bytes: Annotated[U32, At("file.bytes")]
    file_width: Annotated[U32, At("file.width")]
    file: Annotated[bytes, "128s", At("file.data")]
    line: U64
    size = 288


class PathRule(CStruct):
    """Holds the hashes of a folder's name and of a name in it (`own_code.h`)."""

    folder: U64
    name: U64


class ChunkKey(CStruct):
    """Identifies a piece of a Python function's line table (`own_code.h`)."""

    function: U64
    index: U64


class Chunk(CStruct):
    """Holds a piece of a line table, with the length and the format of the whole (`own_code.h`)."""

    table_bytes: U32
    has_columns: U32
    data: Annotated[bytes, f"{CHUNK_BYTES}s"]


class SampleKey(CStruct):
    """Tells which thread a profiler sample hit, and in which code (`profile.bpf.c`)."""

    kernel_stack: U64
    python_stack: U64
    user_address: U64
    pid_tgid: U64
    start_stack: U64
    collector_pass: U32
    size = 48


class SampleCount(CStruct):
    """Counts the profiler samples that have one key (`profile.bpf.c`)."""

    count: U64
    comm: Comm


class BucketKey(CStruct):
    """Identifies a bucket of a disk's latency histogram (`block.bpf.c`)."""

    disk: U64
    is_write: Annotated[U32, At("op")]
    index: U32


class BucketCount(CStruct):
    """Counts the requests in one bucket (`block.bpf.c`)."""

    requests: U64
    disk_name: Annotated[bytes, "32s"]


class IssuerKey(CStruct):
    """Pairs a disk with a process that issued requests to it (`block.bpf.c`)."""

    disk: U64
    tgid: U64


class IssuerTotal(CStruct):
    """Sums the requests of one process to one disk (`block.bpf.c`)."""

    requests: U64
    size_bytes: U64
    latency_ns: U64
    comm: Comm


class CallTotal(CStruct):
    """Sums one thread's calls of the timed function (`timing.bpf.c`)."""

    calls: U64
    spent_ns: U64


class Caller(CStruct):
    """Holds the kernel stack of one call of the timed function (`timing.bpf.c`)."""

    stack: Annotated[bytes, f"{8 * 32}s", At("stack", offset=16)]


class MarkKey(CStruct):
    """Numbers the marks of one thread (`steps.bpf.c`)."""

    tid: U32
    tgid: U32
    number: U64


class Mark(CStruct):
    """Holds a thread's time in each phase, and its counts, at a moment that may end a step (`steps.bpf.c`)."""

    at_ns: U64
    input_ns: Annotated[U64, At("spent_ns[0]")]
    forward_ns: Annotated[U64, At("spent_ns[1]")]
    backward_ns: Annotated[U64, At("spent_ns[2]")]
    optimizer_ns: Annotated[U64, At("spent_ns[3]")]
    other_ns: Annotated[U64, At("spent_ns[4]")]
    between_batches_ns: Annotated[U64, At("spent_ns[5]")]
    checkpoint_ns: Annotated[U64, At("spent_ns[6]")]
    spare_input_ns: U64
    saved_bytes: U64
    object: U64
    kind: U32
    passes: U32
    batches: U32
    spare_batches: U32
    zero_grads: U32
    saves_in_forward: U32
    untimed: U32
    torch_saves: U32


class Stepper(CStruct):
    """Holds a thread's counts as they are now (`steps.bpf.c`)."""

    spare_batches: Annotated[U32, At("sums.spare_batches", offset=100)]
    size = 208


class Hits(CStruct):
    """Counts how often the uprobes fired in one process: on ranges, and on passes or executions (`steps.bpf.c`)."""

    ranges: U64
    passes: U64


class QueueEventKey(CStruct):
    """Numbers the events of one process in a burst (`queue.bpf.c`)."""

    tgid: U32
    number: U32


class QueueEvent(CStruct):
    """Holds a process's sums at a moment when it fed its GPU's queue, or let it run empty (`queue.bpf.c`)."""

    at_ns: U64
    blocked_ns: U64
    copied_bytes: U64
    pause_ns: U64
    launches: U32
    kind: U32


class Feeder(CStruct):
    """Starts the record of one process's calls to its GPU (`queue.bpf.c`)."""

    sample_every_ns: U64
    size = 64


class GpuCall(CStruct):
    """Starts the record of the call that a sampled thread is in (`queue.bpf.c`)."""

    began_ns: U64 = 0
    size = 56


class GroupKey(CStruct):
    """Identifies one process group in one process (`collectives.bpf.c`)."""

    tgid: U32
    library: U32
    id: U64


class Calls(CStruct):
    """Describes the collectives that a process has called in one group (`collectives.bpf.c`)."""

    at_ns: U64
    count: U64
    number: U64
    kinds_before: U64
    kind: U64


class Fate(CStruct):
    """Tells how a process was asked to end, and how it did (`exits.bpf.c`)."""

    left_ns: U64 = 0
    crashed_ns: U64 = 0
    ended_ns: U64 = 0
    asked_ns: U64 = 0
    worker_died_ns: U64 = 0
    sender_name: Comm = b""
    sender: U32 = 0
    asked_signal: U32 = 0
    code: U32 = 0
    out_of_memory: U32 = 0
    worker: U32 = 0
    worker_signal: U16 = 0
    worker_out_of_memory: U16 = 0


class Endpoint(CStruct, frozen=True):  # type: ignore[misc]  # msgspec lets a subclass be frozen
    """Tells where a socket listens (`sockets.h`)."""

    network: U32
    address: U32
    port: U32


class Listener(CStruct):
    """Pairs an endpoint with a process that has its socket open (`listeners.bpf.c`)."""

    network: Annotated[U32, At("endpoint.network")]
    address: Annotated[U32, At("endpoint.address")]
    port: Annotated[U32, At("endpoint.port")]
    tgid: U32


class PortSums(CStruct):
    """Sums the requests to one endpoint (`flights.h`)."""

    started: U64 = 0
    abandoned: U64 = 0
    total_ns: U64 = 0
    request_bytes: U64 = 0
    reply_bytes: U64 = 0
    client_ns: U64 = 0
    streamed: U64 = 0
    busy_ns: U64 = 0
    flight_ns: U64 = 0
    changed_ns: U64 = 0
    in_flight: U64 = 0
    owed: U64 = 0
    silent_since_ns: U64 = 0
    caller: U64 = 0
    tls: Annotated[U64, At("untimed[0]")] = 0
    http2: Annotated[U64, At("untimed[1]")] = 0
    upgraded: Annotated[U64, At("untimed[2]")] = 0
    pipelined: Annotated[U64, At("untimed[3]")] = 0
    unseen: Annotated[U64, At("untimed[4]")] = 0


class WorkerSums(CStruct):
    """Sums the requests of one process among several that listen on an endpoint (`flights.h`)."""

    started: U64 = 0
    finished: U64 = 0
    abandoned: U64 = 0
    streamed: U64 = 0
    owed: Annotated[int, "q"] = 0


class TimeKey(CStruct):
    """Identifies a row of an endpoint's histogram of whole times, or of times to the first byte (`flights.h`)."""

    port: U32
    is_first_byte: Annotated[U32, At("histogram")]
    from_us: U64


class TimeRow(CStruct):
    """Counts the requests in consecutive buckets of one width (`flights.h`)."""

    counts: Annotated[bytes, f"{4 * 32}s"]


class Connection(CStruct):
    """Holds the state of one TCP connection to a watched endpoint (`requests.bpf.c`)."""

    port: Annotated[U32, At("port", offset=128)]
    size = 152


class PortFilter(CStruct):
    """Marks the port numbers that are watched, modulo its size (`requests.bpf.c`)."""

    is_set: Annotated[bytes, "1024s"]


class PageSymbols(CStruct):
    """Holds the addresses of the two variables from which a page's address follows (`packets.h`)."""

    pages: U64
    memory: U64


# The fields of these two structs of `python_frames.h` are already named by modules that cannot import this one.
ImageKey: Any = defstruct("ImageKey", [(name, U64) for name in Image._fields], bases=(CStruct,))
PythonLayout: Any = defstruct(
    "PythonLayout",
    [(name, U64 if name == "runtime" else U32) for name in ("runtime", *Layout._fields)],
    bases=(CStruct,),
    namespace={"size": 104},
)

DROPPED = MapSpec("dropped", int, int)
THREADS = MapSpec("threads", int, Thread)
SLOTS = MapSpec("slots", int, int)
HELD = MapSpec("held", BlameKey, int)
MISSED_AT = MapSpec("missed_at", int, int)
HAS_QUEUE_TIMES = MapSpec("has_queue_times", int, int)
SETTINGS = MapSpec("settings", int, WaitSettings)
WAITS = MapSpec("waits", WaitKey, WaitSum)
LINKS = MapSpec("links", LinkKey, Traffic)
STACKS = MapSpec("stacks", int, KernelStack)
IMAGES = MapSpec("images", ImageKey, PythonLayout)
PYTHON_STACKS = MapSpec("python_stacks", int, PythonStack)
FUNCTIONS = MapSpec("functions", int, PythonFunction)
PATH_RULES = MapSpec("path_rules", PathRule, int)
LINE_TABLES = MapSpec("line_tables", ChunkKey, Chunk)
COUNTS = MapSpec("counts", SampleKey, SampleCount)
BUCKETS = MapSpec("buckets", BucketKey, BucketCount)
ISSUERS = MapSpec("issuers", IssuerKey, IssuerTotal)
TOTALS = MapSpec("totals", int, CallTotal)
CALLERS = MapSpec("callers", int, Caller)
MARKS = MapSpec("marks", MarkKey, Mark)
HITS = MapSpec("hits", int, Hits)
TIMED = MapSpec("timed", int, int)
FEEDERS = MapSpec("feeders", int, Feeder)
GPU_CALLS = MapSpec("gpu_calls", int, GpuCall)
QUEUE_EVENTS = MapSpec("queue_events", QueueEventKey, QueueEvent)
STEPPERS = MapSpec("steppers", int, Stepper)
GROUPS = MapSpec("groups", GroupKey, Calls)
FATES = MapSpec("fates", int, Fate)
TENSOR_MADE_AT = MapSpec("tensor_made_at", int, int)
LISTENERS = MapSpec("listeners", Listener, int)
LISTEN_CHANGES = MapSpec("listen_changes", int, int)
ENDPOINTS = MapSpec("endpoints", Endpoint, int)
CONNECTIONS = MapSpec("connections", int, Connection)
PORTS = MapSpec("ports", int, PortSums)
WORKERS = MapSpec("workers", int, WorkerSums)
TIMES = MapSpec("times", TimeKey, TimeRow)
PORT_FILTER = MapSpec("port_filter", int, PortFilter)
PAGE_SYMBOLS = MapSpec("page_symbols", int, PageSymbols)
