"""Finds settings that are known to cost throughput. Nothing is measured, so its findings are notes."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from stallwatch.analyzers.case import Case, Finding, Limits, Outcome, Page, fact, lacks
from stallwatch.analyzers.window import Window
from stallwatch.config import Count
from stallwatch.samples import Link, Settings, Volumes
from stallwatch.schema.verdicts import Evidence
from stallwatch.text import MIB, size

HUGE_PAGES = "/sys/kernel/mm/transparent_hugepage/enabled"
MEASURE = "Measure the job before and after."


class TuningLimits(Limits, frozen=True):
    """Sets the least queue depth and socket buffer size that raise no note."""

    min_nvme_requests: Count = 128
    # Socket buffers and MTUs are judged only on links of this speed or more.
    fast_link_mbps: Count = 25_000
    min_socket_buffer_mib: Count = 4


def judge(window: Window, limits: TuningLimits) -> Outcome:
    settings, volumes = window.latest(Settings), window.latest(Volumes)
    atime = list(_atime_notes(volumes)) if volumes else []
    if settings is None:
        return atime or lacks(window, Settings)
    return [*_queue_notes(settings, limits), *_network_notes(settings, limits), *_huge_page_notes(settings), *atime]


def _note(subject: str, what: str, remedy: str, evidence: list[Evidence]) -> Finding:
    return Finding(
        subject=subject, owner="node", advice=True, what=what, evidence=tuple(evidence), remedy=remedy, verify=MEASURE
    )


def _queue_notes(settings: Settings, limits: TuningLimits) -> Iterator[Finding]:
    if slow := [queue for queue in settings.queues if queue.scheduler not in (None, "none")]:
        yield _note(
            "NVMe scheduler",
            f"Requests to {', '.join(queue.disk for queue in slow)} pass through the {slow[0].scheduler} scheduler",
            f"`echo none > /sys/block/{slow[0].disk}/queue/scheduler` saves CPU time on each. I/O priorities and"
            " weights that depend on the scheduler then stop working.",
            [fact(one.disk, one.scheduler or "", "", f"/sys/block/{one.disk}/queue/scheduler") for one in slow],
        )
    wanted = {queue: min(limits.min_nvme_requests, queue.tags or limits.min_nvme_requests) for queue in settings.queues}
    if short := [queue for queue, least in wanted.items() if queue.requests and queue.requests < least]:
        yield _note(
            "NVMe queue depth",
            f"The queue of {', '.join(queue.disk for queue in short)} holds only {short[0].requests} requests",
            f"`echo {short[0].tags or wanted[short[0]]} > /sys/block/{short[0].disk}/queue/nr_requests` lets loaders"
            " keep more in flight. Each may then wait longer.",
            [fact(q.disk, q.requests or 0, "requests", f"/sys/block/{q.disk}/queue/nr_requests") for q in short],
        )


def _network_notes(settings: Settings, limits: TuningLimits) -> Iterator[Finding]:
    fast = [link for link in settings.links if (link.speed_mbps or 0) >= limits.fast_link_mbps]
    least = limits.min_socket_buffer_mib * MIB
    small = {name: most for name, most in settings.socket_buffers.items() if most < least}
    if small and (tcp := [link for link in fast if not link.rdma]):
        yield _note(
            "socket buffers",
            f"A program may ask for socket buffers of only {size(min(small.values()))}, beside {tcp[0].name} at"
            f" {(tcp[0].speed_mbps or 0) // 1000} Gb/s",
            f"`sysctl {' '.join(f'{name}={4 * least}' for name in small)}` helps programs that size their own buffers."
            " Each of their sockets may then take that much memory.",
            [fact(name, most, "bytes", f"/proc/sys/{name.replace('.', '/')}") for name, most in small.items()],
        )
    groups: defaultdict[tuple[bool, int | None], list[Link]] = defaultdict(list)
    for link in settings.links:
        if link.rdma or link in fast:
            groups[link.rdma, link.speed_mbps].append(link)
    for links in groups.values():
        counts = Counter(link.mtu for link in links)
        usual = max(counts, key=lambda mtu: (counts[mtu], mtu))
        if odd := [link for link in links if link.mtu != usual]:
            yield _note(
                f"MTU of {odd[0].name}",
                f"{', '.join(f'{link.name} has MTU {link.mtu}' for link in odd)}, while like links have {usual}",
                f"If they share a network: `ip link set {odd[0].name} mtu {usual}`. Every hop must allow it, and the"
                " link may drop for a moment.",
                [fact(link.name, link.mtu, "bytes", f"/sys/class/net/{link.name}/mtu") for link in links],
            )


def _huge_page_notes(settings: Settings) -> Iterator[Finding]:
    if settings.huge_pages == "never" and not settings.reserved_huge_pages:
        yield _note(
            "huge pages",
            "Transparent huge pages are off, and none are reserved",
            f"`echo madvise > {HUGE_PAGES}` gives them to programs that ask, which may then use more memory.",
            [fact("transparent huge pages", "never", "", HUGE_PAGES)],
        )


def _atime_notes(volumes: Volumes) -> Iterator[Finding]:
    if strict := [volume for volume in volumes.volumes if volume.strict_atime]:
        yield _note(
            "atime",
            f"Every read of a file on {', '.join(volume.mount for volume in strict)} writes its access time",
            "Mount it with relatime or noatime, in /etc/fstab too. Tools that purge by access time need relatime.",
            [fact(volume.mount, "strictatime", "", volumes.source) for volume in strict],
        )


CASE = Case(
    "host-tuning",
    TuningLimits,
    judge,
    Page(
        title="A setting is known to cost throughput",
        raised="This case gives only notes. It notes an NVMe drive with an I/O scheduler or a shortened queue, and a"
        " data volume that is mounted with strictatime. It notes socket buffers under 4 MiB beside a NIC of 25 Gb/s or"
        " more, and similar links with different MTUs. It also notes a node that has neither transparent nor reserved"
        " huge pages.",
        quiet="A volume is mounted with relatime, or a queue is as deep as its drive allows. A management link may"
        " have a different speed and MTU from the others.",
        cost="The cost is not measured, and notes do not change the exit status.",
        fix="Change the setting that the note names.",
        proof="lab",
        proof_detail="The scheduler, queue depth, atime, huge pages and MTUs were set in a virtual machine. Socket"
        " buffers are simulated, because that machine has no fast NIC.",
    ),
    of_node=True,
    cause=lambda one: f"a slow setting of the host ({one.subject})",
)
