"""Builds the `Wait` records of a thread: names what each was for, and fits them into the thread's ledger."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from stallwatch.probes.files.procfs.mountinfo import RemoteMount, remote_mounts
from stallwatch.probes.host import Host
from stallwatch.probes.jobs.accounting.chains import WaitChains, WaitRoots
from stallwatch.probes.jobs.activity import PeerWait, WaitCause, WaitTotal
from stallwatch.probes.processes.table import ProcessTable
from stallwatch.samples import OWN_THREADS, Wait, WaitKind

MAX_PEERS = 4


def describe_waits(
    host: Host, table: ProcessTable, chains: WaitChains, pid: int, tid: int, roots: WaitRoots | None
) -> list[Wait]:
    """Returns a thread's waits, merged by kind and target.

    `roots` is given for a critical thread, and tells where its waits for the job's other threads lead.
    """
    waits, network, inside_s = list[Wait](), WaitTotal(0.0), 0.0
    mounts: list[RemoteMount] | None = None
    for cause, waited in chains.activity.waits.get(tid, {}).items():
        if chains.is_inside(cause):
            inside_s += waited.wait_s
        elif cause.reason == "network":
            network = network.plus(waited)
        elif cause.reason == "file system":
            mounts = remote_mounts(host.text(f"/proc/{pid}/mountinfo") or "") if mounts is None else mounts
            waits.append(_file_system(mounts, cause, waited, _waker(table, cause)))
        elif kind := _KINDS.get(cause.reason):
            waits.append(Wait(kind=kind, wait_s=waited.wait_s, whom=_waker(table, cause), count=waited.ended))
    if network.wait_s:
        waits += _peers(network, chains.activity.links.get(tid, []))
    if roots:
        waits += [Wait(kind="rank", wait_s=wait_s, whom=str(other)) for other, wait_s in roots.ranks.items()]
        if roots.accelerator_s:
            waits.append(Wait(kind="accelerator", wait_s=roots.accelerator_s))
        inside_s -= sum(roots.ranks.values()) + roots.accelerator_s
    waits.append(Wait(kind="thread", wait_s=inside_s, whom=OWN_THREADS))
    return _merged(waits) if len(waits) > 2 else waits


def _waker(table: ProcessTable, cause: WaitCause) -> str:
    waker = table.by_pid.get(cause.waker_pid)
    return f"{waker.name} (PID {waker.pid})" if waker else ""


_KINDS: dict[str, WaitKind] = {
    "accelerator": "accelerator",
    "child": "thread",
    "disk": "disk",
    "sleep": "sleep",
    "thread": "thread",
}


def _file_system(remote: Iterable[RemoteMount], cause: WaitCause, waited: WaitTotal, waker: str) -> Wait:
    """Returns a wait for a remote file system, with its mount if that can be told.

    A call that takes a path, or a page fault, names no mount. Then it is known only if it is the only one of its type.
    """
    mounts = [one for one in remote if one.system == cause.system]
    mounts = [one for one in mounts if one.device == cause.device] or mounts
    mount = mounts[0] if len({one.device for one in mounts}) == 1 else None
    return Wait(
        kind="file system",
        wait_s=waited.wait_s,
        whom=mount.path if mount else "",
        count=waited.ended,
        system=cause.system,
        server=waker if cause.system == "FUSE" else mount.server if mount else "",
        writing=cause.writing,
    )


def _peers(network: WaitTotal, links: list[PeerWait]) -> Iterator[Wait]:
    """Splits a wait for the network by peer. A wait that no read followed, as to connect or to send, has no peer."""
    whole_s = sum(link.waited.wait_s for link in links)
    scale = min(1.0, network.wait_s / (whole_s or 1.0))
    rest_s = network.wait_s
    for peer, waited, connection in sorted(links, key=lambda link: -link.waited.wait_s)[:MAX_PEERS]:
        rest_s -= scale * waited.wait_s
        yield Wait(kind="network", wait_s=scale * waited.wait_s, whom=peer, count=waited.ended, connection=connection)
    yield Wait(kind="network", wait_s=rest_s)


def _merged(waits: list[Wait]) -> list[Wait]:
    groups: defaultdict[tuple[object, ...], list[Wait]] = defaultdict(list)
    for wait in waits:
        groups[wait.kind, wait.whom, wait.system, wait.writing].append(wait)
    return [
        replace(
            max(group, key=lambda one: bool(one.server)),
            wait_s=sum(one.wait_s for one in group),
            count=sum(one.count for one in group),
        )
        if len(group) > 1
        else group[0]
        for group in groups.values()
    ]


def fit_waits(waits: list[Wait], asleep_s: float) -> tuple[Wait, ...]:
    """Scales waits down to fit into `asleep_s`, and drops the negligible ones.

    BPF counts short waits in lumps, so they can add up to a little more than the thread slept.
    """
    scale = min(1.0, asleep_s / (sum(max(0.0, wait.wait_s) for wait in waits) or 1.0))
    return tuple(replace(wait, wait_s=round(wait.wait_s * scale, 6)) for wait in waits if wait.wait_s * scale >= 1e-5)
