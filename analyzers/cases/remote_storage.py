"""Detects a job that waits on NFS, Lustre, FUSE or an object store's TCP connection."""

from shlex import quote

from stallwatch.analyzers.case import CannotTell, Case, Finding, Limits, Outcome, Page, fact, lacks
from stallwatch.analyzers.loss import Loss, ThreadInterval, measure
from stallwatch.analyzers.queries import phases
from stallwatch.analyzers.queries.jobs import grown_bytes_per_s, ledger_source, require_jobs, unexplained_s
from stallwatch.analyzers.window import Window
from stallwatch.config import Count, Positive
from stallwatch.samples import Job, Jobs, Mount, Mounts, Wait
from stallwatch.schema.verdicts import Evidence
from stallwatch.text import MIB, figure

OBJECT_STORE = "TCP"
# A store answers small requests with much data. Ranks send each other as much as they get, and a poll gets little.
MIN_ANSWER_RATIO = 4
MIN_ANSWER_BYTES = 2048
# Workers wait there for tasks: NATS, AMQP, Redis and Kafka.
BROKER_PORTS = (":4222", ":5671", ":5672", ":6379", ":9092")
# A rank whose memory grows faster is loading its model or its data.
GROWING_BYTES_PER_S = 2 * MIB
# A mount is in use if it had a request outstanding for this share of the time between two copied trees.
MIN_USE_SHARE = 0.2
MIN_REQUESTS = 10
_VERIFY = "The job's wait for the network falls in `stallwatch top`."
_WRITING = "what may be a checkpoint"
_WAIT_FRAMES = ("nfs_", "rpc_wait", "fuse_", "request_wait_answer", "ptlrpc_", "cl_sync_io_wait", "sk_wait_data")


class RemoteLimits(Limits, frozen=True):
    """Sets how long writes must last, and how slow a mount must be."""

    # Waits to write must go on for this many intervals: a checkpoint ends sooner.
    write_intervals: Count = 15
    # In copied trees, which have only a mount's counters, this mean time of a request is a risk.
    min_latency_ms: Positive = 20.0


def judge(window: Window, limits: RemoteLimits) -> Outcome:
    if window.snapshots:
        return _by_counters(window, limits)
    findings, unsure = [], None
    for job in require_jobs(window):
        for storage in sorted({storage for one in job.threads for wait in one.waits if (storage := _storage_of(wait))}):

            def lost_s(thread: ThreadInterval, storage: tuple[str, str] = storage) -> float:
                return sum(wait.wait_s for wait in thread.rank.waits if _storage_of(wait) == storage)

            loss = measure(window, job, lost_s)
            phase = _phase(window, loss, storage) if loss else None
            if phase == _WRITING and (lasting := measure(window, job, lost_s, intervals=limits.write_intervals)):
                loss, phase = lasting, None
            if phase:
                reason = f"the job waits for {_describe(storage)}, but in {phase}"
                unsure = CannotTell(reason, "look again while it trains")
            elif loss and storage[0] == OBJECT_STORE and not _keeps_answering(loss, storage):
                reason = f"{storage[1]} sends little or nothing: it is idle or stuck"
                unsure = CannotTell(reason, f"see ss -ti dst {quote(storage[1])}", idle=True)
            elif loss:
                findings.append(_finding(window, job, storage, loss))
        if not (findings or unsure) and measure(window, job, lambda thread: _unseen_s(window, thread)):
            unsure = CannotTell("the job waits, and whether for a server is unknown", "look with eBPF, as root")
    return findings or unsure or []


def _storage_of(wait: Wait) -> tuple[str, str] | None:
    """Returns the kind of storage that a wait is for, with its mount point or address; None for any other wait."""
    if wait.kind == "file system":
        return wait.system, wait.whom
    link = wait.connection
    if link is None or link.accepted or link.to_rank:
        return None
    if link.received_bytes < max(MIN_ANSWER_BYTES, MIN_ANSWER_RATIO * link.sent_bytes):
        return None
    return None if wait.whom.endswith(BROKER_PORTS) else (OBJECT_STORE, wait.whom)


def _describe(storage: tuple[str, str]) -> str:
    system, where = storage
    if system == OBJECT_STORE:
        return f"data from {where}"
    return f"the {system} mount {where}" if where else f"a {system} mount"


def _waits(loss: Loss, storage: tuple[str, str]) -> list[Wait]:
    return [wait for thread in loss.threads for wait in thread.rank.waits if _storage_of(wait) == storage]


def _keeps_answering(loss: Loss, storage: tuple[str, str]) -> bool:
    """Tells whether the server answered in most intervals.

    A connection's byte counts cover its whole life, so they do not tell a slow server from an empty queue.
    """
    answered = [
        any(wait.count for wait in thread.rank.waits if _storage_of(wait) == storage) for thread in loss.threads
    ]
    return 2 * sum(answered) > len(answered)


def _phase(window: Window, loss: Loss, storage: tuple[str, str]) -> str | None:
    if sum(wait.wait_s * (1 if wait.writing else -1) for wait in _waits(loss, storage)) > 0:
        return _WRITING
    if all(grown_bytes_per_s(window, thread) >= GROWING_BYTES_PER_S for thread in loss.threads):
        return "start-up"
    return phases.named_phase_during(window, loss)


def _unseen_s(window: Window, thread: ThreadInterval) -> float:
    """Returns the waits that may be for a server. Without BPF, a connection or a page's file system is unknown."""
    sample = window.latest(Jobs)
    if sample and sample.waiting is not None:
        return 0.0
    return unexplained_s(thread.rank) + sum(one.wait_s for one in thread.rank.waits if one.kind in ("network", "disk"))


def _mount_evidence(mounts: list[Mount], span_s: float) -> list[Evidence]:
    requests, source = sum(one.requests for one in mounts), mounts[-1].source
    evidence = [fact("requests on the node", requests / span_s, "/s", source)]
    if mounts[-1].latency_s is not None:
        evidence.append(fact("mean latency", 1000 * sum(one.latency_s or 0 for one in mounts) / requests, "ms", source))
    if mounts[-1].retransmits is not None:
        evidence.append(fact("retransmits", sum(one.retransmits or 0 for one in mounts), "", source))
    return [*evidence, fact("read", sum(one.read_bytes for one in mounts) / MIB / span_s, "MiB/s", source)]


def _evidence(window: Window, storage: tuple[str, str], loss: Loss) -> list[Evidence]:
    waits, source = _waits(loss, storage), ledger_source(window)
    waited_s, ended = sum(wait.wait_s for wait in waits), sum(wait.count for wait in waits)
    wall_s = sum(thread.ledger.wall_s for thread in loss.threads)
    evidence = [fact(f"{loss.thread} waiting for it", 100 * waited_s / wall_s, "%", source)]
    samples = [sample for thread in loss.threads if (sample := window.at(Mounts, thread.clock)) and sample.mounts]
    mounts = [one for sample in samples for one in sample.mounts if one.system == storage[0]]
    mounts = [one for one in mounts if storage[1] in (one.path, "") or waits[-1].server.endswith(f":/{one.path}")]
    if mounts:
        evidence += _mount_evidence(mounts, sum(sample.span_s or 1 for sample in samples))
    elif ended and loss.threads[-1].ledger.disk_s is not None:
        evidence.append(fact("mean wait, at most", 1000 * waited_s / ended, "ms", source))
    if link := waits[-1].connection:
        evidence.append(fact("round trip", 1000 * link.round_trip_s, "ms", "tcp_sock"))
        evidence.append(fact("retransmits on the connection", link.retransmits, "", "tcp_sock"))
        evidence.append(fact("packets that came out of order", link.out_of_order, "", "tcp_sock"))
    return evidence


def _remedy(system: str, where: str) -> str:
    mount = quote(where) if where else "MOUNT"
    look = {
        "NFS": f"`nfsiostat 1 {mount}` shows the server's time for each request.",
        "Lustre": "`lctl get_param osc.*.rpc_stats` and `lfs check servers` show which server is slow.",
        "FUSE": "See the log, the cache and the read-ahead settings of the mount's daemon.",
        OBJECT_STORE: f"`ss -ti dst {quote(where)}` shows the connection.",
    }[system]
    return (
        "Keep more reads in flight (more workers, prefetching, larger shards), or copy the data to a local disk first,"
        f" which takes its space. {look} If other nodes wait too, send this to whoever runs the storage."
    )


def _by_counters(window: Window, limits: RemoteLimits) -> Outcome:
    """Judges copied trees, which have no ledger, by each mount's counters."""
    sample = window.latest(Mounts)
    if sample is None or not sample.span_s:
        return lacks(window, Mounts)
    findings, unsure = [], None
    for mount in sample.mounts:
        if mount.latency_s is None:
            unsure = CannotTell(f"the Lustre client of {mount.path} does not time its calls", "look on the node itself")
        elif mount.latency_s >= MIN_USE_SHARE * sample.span_s and mount.requests >= MIN_REQUESTS:
            mean_ms = 1000 * mount.latency_s / mount.requests
            if mean_ms < limits.min_latency_ms or mount.write_latency_s > mount.latency_s / 2:
                unsure = CannotTell(f"{mount.path} is busy, and who waits for it is unknown", "look on the node itself")
                continue
            finding = Finding(
                subject=mount.path,
                owner="shared",
                culprit=mount.server,
                what=f"Requests to {_describe((mount.system, mount.path))} take {figure(mean_ms)} ms",
                evidence=tuple(_mount_evidence([mount], sample.span_s)),
                remedy=_remedy(mount.system, mount.path),
                verify=_VERIFY,
            )
            findings.append(finding)
    return findings or unsure or []


def _finding(window: Window, job: Job, storage: tuple[str, str], loss: Loss) -> Finding:
    server = next((wait.server for wait in _waits(loss, storage) if wait.server), "")
    return Finding(
        subject=storage[1] or storage[0],
        owner="shared",
        job=job,
        loss=loss,
        culprit=server or storage[1] or None,
        what=f"waiting for {_describe(storage)}" + (f", served by {server}" if server else ""),
        evidence=tuple(_evidence(window, storage, loss)),
        remedy=_remedy(*storage),
        verify=_VERIFY,
    )


CASE = Case(
    "remote-storage",
    RemoteLimits,
    judge,
    Page(
        title="The job waits for remote storage",
        raised="A rank's training thread, or a data loader that it waits for, is blocked in NFS, Lustre or FUSE. An"
        " object store counts too. It is recognised as a TCP connection that the job opened, and on which it receives"
        " at least four times as much as it sends. The verdict names the mount or the server."
        "\nIn copies of /proc and /sys, a busy NFS or Lustre mount is a risk if its requests take 20 ms or more. In a"
        " kernel log, a server that does not answer or has evicted the node is a risk, and so is a task that hangs on"
        " a mount. If the server has answered since, it is a note.",
        quiet="The mount or the socket is idle, or the data loaders keep ahead of the loop. A server that waits for"
        " its clients, a worker that waits for a message broker, and ranks that talk to each other are not waiting for"
        " storage."
        "\nLoading a model and evaluation are left out, and so are writes that end as quickly as a checkpoint's. If a"
        " connection answers less than about once a second, the case is unchecked.",
        cost="The whole wait for the storage, as if local data would take no time.",
        fix="Keep more reads in flight, or copy the data to a local disk.",
        proof="lab",
        proof_detail="A slow FUSE daemon, a slow server on loopback, and NFS over a delayed link in a virtual machine."
        " Lustre's waits and latency counters are simulated.",
    ),
    lowers=("storage", "net"),
    explains_wait="network",
    off_cpu_frames=_WAIT_FRAMES,
    replicas_help=False,
    breaks=("storage",),
    cause=lambda one: f"slow remote storage ({one.subject})",
)
