"""A job waits on NFS, Lustre, FUSE or an object store's TCP connection."""

from shlex import quote

from stallwatch.analyzers.case import CannotTell, Case, Finding, Limits, Outcome, Page, fact, lacks
from stallwatch.analyzers.loss import Loss, ThreadInterval, measure
from stallwatch.analyzers.queries import phases
from stallwatch.analyzers.queries.jobs import grown_bytes_per_s, ledger_source, measured_jobs, unexplained_s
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
# Of the time between two copied trees, a mount must have had a request outstanding for this share.
MIN_USE_SHARE = 0.2
MIN_REQUESTS = 10
_WRITING = "what may be a checkpoint"


class RemoteLimits(Limits, frozen=True):
    # Waits to write must go on for this many intervals: a checkpoint ends sooner.
    write_intervals: Count = 15
    # For a risk from a mount's counters alone, in copied trees: the mean time of a request.
    min_latency_ms: Positive = 20.0


def judge(window: Window, limits: RemoteLimits) -> Outcome:
    if window.snapshots:
        return _by_counters(window, limits)
    jobs = measured_jobs(window)
    if not isinstance(jobs, list):
        return jobs
    findings, unsure = [], None
    for job in jobs:
        for place in sorted({place for one in job.threads for wait in one.waits if (place := _place(wait))}):

            def lost_s(turn: ThreadInterval, place: tuple[str, str] = place) -> float:
                return sum(wait.wait_s for wait in turn.rank.waits if _place(wait) == place)

            loss = measure(window, job, lost_s)
            phase = _phase(window, loss, place) if loss else None
            if phase == _WRITING and (lasting := measure(window, job, lost_s, intervals=limits.write_intervals)):
                loss, phase = lasting, None
            if phase:
                unsure = CannotTell(f"the job waits for {_named(place)}, but in {phase}", "look again while it trains")
            elif loss and place[0] == OBJECT_STORE and not _keeps_answering(loss, place):
                unsure = CannotTell(
                    f"{place[1]} sends little or nothing: it is idle or stuck",
                    f"see ss -ti dst {quote(place[1])}",
                    idle=True,
                )
            elif loss:
                findings.append(_finding(window, job, place, loss))
        if not (findings or unsure) and measure(window, job, lambda turn: _unseen_s(window, turn)):
            unsure = CannotTell("the job waits, and whether for a server is unknown", "look with eBPF, as root")
    return findings or unsure or []


def _place(wait: Wait) -> tuple[str, str] | None:
    """The kind of storage, and its mount point or address."""
    if wait.kind == "file system":
        return wait.system, wait.whom
    link = wait.connection
    if link is None or link.accepted or link.to_rank:
        return None
    if link.received_bytes < max(MIN_ANSWER_BYTES, MIN_ANSWER_RATIO * link.sent_bytes):
        return None
    return None if wait.whom.endswith(BROKER_PORTS) else (OBJECT_STORE, wait.whom)


def _named(place: tuple[str, str]) -> str:
    system, where = place
    if system == OBJECT_STORE:
        return f"data from {where}"
    return f"the {system} mount {where}" if where else f"a {system} mount"


def _waits(loss: Loss, place: tuple[str, str]) -> list[Wait]:
    return [wait for turn in loss.turns for wait in turn.rank.waits if _place(wait) == place]


def _keeps_answering(loss: Loss, place: tuple[str, str]) -> bool:
    """A connection's byte counts are its whole life's, so they do not tell a slow server from an empty queue."""
    answered = [any(wait.count for wait in turn.rank.waits if _place(wait) == place) for turn in loss.turns]
    return 2 * sum(answered) > len(answered)


def _phase(window: Window, loss: Loss, place: tuple[str, str]) -> str | None:
    if sum(wait.wait_s * (1 if wait.writing else -1) for wait in _waits(loss, place)) > 0:
        return _WRITING
    if all(grown_bytes_per_s(window, turn) >= GROWING_BYTES_PER_S for turn in loss.turns):
        return "start-up"
    return phases.named_phase_during(window, loss)


def _unseen_s(window: Window, turn: ThreadInterval) -> float:
    """Without BPF, a connection has no name, and a wait for a page may be for any file system."""
    sample = window.latest(Jobs)
    if sample and sample.waiting is not None:
        return 0.0
    return unexplained_s(turn.rank) + sum(one.wait_s for one in turn.rank.waits if one.kind in ("network", "disk"))


def _counted(mounts: list[Mount], span_s: float) -> list[Evidence]:
    requests, source = sum(one.requests for one in mounts), mounts[-1].source
    evidence = [fact("requests on the node", requests / span_s, "/s", source)]
    if mounts[-1].latency_s is not None:
        evidence.append(fact("mean latency", 1000 * sum(one.latency_s or 0 for one in mounts) / requests, "ms", source))
    if mounts[-1].retransmits is not None:
        evidence.append(fact("retransmits", sum(one.retransmits or 0 for one in mounts), "", source))
    return [*evidence, fact("read", sum(one.read_bytes for one in mounts) / MIB / span_s, "MiB/s", source)]


def _evidence(window: Window, place: tuple[str, str], loss: Loss) -> list[Evidence]:
    waits, source = _waits(loss, place), ledger_source(window)
    waited_s, ended = sum(wait.wait_s for wait in waits), sum(wait.count for wait in waits)
    wall_s = sum(turn.ledger.wall_s for turn in loss.turns)
    evidence = [fact(f"{loss.thread} waiting for it", 100 * waited_s / wall_s, "%", source)]
    samples = [sample for turn in loss.turns if (sample := window.at(Mounts, turn.clock)) and sample.mounts]
    mounts = [one for sample in samples for one in sample.mounts if one.system == place[0]]
    mounts = [one for one in mounts if place[1] in (one.path, "") or waits[-1].server.endswith(f":/{one.path}")]
    if mounts:
        evidence += _counted(mounts, sum(sample.span_s or 1 for sample in samples))
    elif ended and loss.turns[-1].ledger.disk_s is not None:
        evidence.append(fact("mean wait, at most", 1000 * waited_s / ended, "ms", source))
    if link := waits[-1].connection:
        evidence.append(fact("round trip", 1000 * link.round_trip_s, "ms", "tcp_sock"))
        evidence.append(fact("retransmits on the connection", link.retransmits, "", "tcp_sock"))
        evidence.append(fact("packets that came out of order", link.out_of_order, "", "tcp_sock"))
    return evidence


def _advice(system: str, where: str) -> tuple[str, str]:
    mount = quote(where) if where else "MOUNT"
    look = {
        "NFS": f"`nfsiostat 1 {mount}` shows the server's time for each request.",
        "Lustre": "`lctl get_param osc.*.rpc_stats` and `lfs check servers` show which server is slow.",
        "FUSE": "See the log, the cache and the read-ahead settings of the mount's daemon.",
        OBJECT_STORE: f"`ss -ti dst {quote(where)}` shows the connection.",
    }[system]
    remedy = (
        "Keep more reads in flight (more workers, prefetching, larger shards), or copy the data to a local disk first,"
        f" which takes its space. {look} If other nodes wait too, send this to whoever runs the storage."
    )
    return remedy, "The job's wait for the network falls in `stallwatch top`."


def _by_counters(window: Window, limits: RemoteLimits) -> Outcome:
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
            remedy, verify = _advice(mount.system, mount.path)
            findings.append(
                Finding(
                    subject=mount.path,
                    owner="shared",
                    culprit=mount.server,
                    what=f"Requests to {_named((mount.system, mount.path))} take {figure(mean_ms)} ms",
                    evidence=tuple(_counted([mount], sample.span_s)),
                    remedy=remedy,
                    verify=verify,
                )
            )
    return findings or unsure or []


def _finding(window: Window, job: Job, place: tuple[str, str], loss: Loss) -> Finding:
    server = next((wait.server for wait in _waits(loss, place) if wait.server), "")
    remedy, verify = _advice(*place)
    return Finding(
        subject=place[1] or place[0],
        owner="shared",
        job=job,
        loss=loss,
        culprit=server or place[1] or None,
        what=f"waiting for {_named(place)}" + (f", served by {server}" if server else ""),
        evidence=tuple(_evidence(window, place, loss)),
        remedy=remedy,
        verify=verify,
    )


CASE = Case(
    "remote-storage",
    RemoteLimits,
    judge,
    Page(
        title="The job waits for remote storage",
        raised="A critical thread, or a loader that it waits for, is blocked in NFS, Lustre or FUSE, or on a TCP"
        " connection that the job opened and that brings far more than it takes. The verdict names the mount or the"
        " peer. In copied trees, an NFS or Lustre mount that is busy and slow is a risk.",
        quiet="Idle mounts and sockets; loaders that keep ahead; a server waiting for its clients, and a worker for"
        " its message broker; ranks that talk to each other; loading a model, evaluation, and writes that end as soon"
        " as a checkpoint's. A connection that answers less than about once a second is left unchecked.",
        cost="The whole wait, as if the data were at hand.",
        fix="More reads in flight, or a local copy.",
        proof="lab",
        proof_detail="A slow FUSE daemon, a slow server on loopback, and NFS over a delayed link in a guest. Lustre's"
        " waits and timed counters are simulated.",
    ),
)
