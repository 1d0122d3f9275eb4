"""Reads the settings on which the `host-tuning` case advises, and gives `Settings` samples.

They come from `/sys/block/*/queue`, `/sys/class/net`, `/sys/kernel/mm/transparent_hugepage` and `/proc/sys`.
"""

import re
from collections.abc import Iterator

from stallwatch.probes.host import natural_order, selected_choice
from stallwatch.probes.network.rdma import rdma_netdevs
from stallwatch.probes.probe import Probe, Unavailable
from stallwatch.samples import Link, NvmeQueue, Settings

SOCKET_BUFFERS = ("net.core.rmem_max", "net.core.wmem_max")


class SettingsProbe(Probe):
    """Reports NVMe queue settings, the MTU and speed of links, socket buffer limits and huge page settings."""

    name = "settings"
    yields = Settings
    ticks = 60

    def read(self, span_s: float | None) -> Settings:
        host = self.host
        buffers = {name: host.number(f"/proc/sys/{name.replace('.', '/')}") for name in SOCKET_BUFFERS}
        settings = Settings(
            queues=tuple(queue for queue in self._queues() if queue.scheduler or queue.requests),
            links=tuple(self._links()),
            socket_buffers={name: size for name, size in buffers.items() if size},
            huge_pages=selected_choice(host.text("/sys/kernel/mm/transparent_hugepage/enabled")),
            reserved_huge_pages=host.number("/proc/sys/vm/nr_hugepages"),
        )
        if not (settings.queues or settings.links or settings.huge_pages):
            raise Unavailable("no settings in sight", "mount or copy /sys/block, /sys/class/net and /sys/kernel/mm")
        return settings

    def _queues(self) -> Iterator[NvmeQueue]:
        for disk in sorted(self.host.names("/sys/block"), key=natural_order):
            folder = f"/sys/block/{disk}/queue"
            # With multipath the namespace has no queue of its own, only its paths do.
            has_queue = self.host.exists(f"/sys/block/{disk}/mq") or not self.host.live
            if has_queue and re.fullmatch(r"nvme\d+(c\d+)?n\d+", disk):
                yield NvmeQueue(
                    disk=disk,
                    scheduler=selected_choice(self.host.text(f"{folder}/scheduler")),
                    requests=self.host.number(f"{folder}/nr_requests"),
                    tags=self.host.number(f"/sys/block/{disk}/mq/0/nr_tags"),
                )

    def _links(self) -> Iterator[Link]:
        host = self.host
        rdma = rdma_netdevs(host)
        for name in sorted(host.names("/sys/class/net"), key=natural_order):
            folder = f"/sys/class/net/{name}"
            if name not in rdma and not host.exists(f"{folder}/device"):
                continue
            if host.text(f"{folder}/operstate") in ("up", None) and (mtu := host.number(f"{folder}/mtu")):
                speed = host.number(f"{folder}/speed") or 0
                yield Link(name=name, mtu=mtu, speed_mbps=speed if speed > 0 else None, rdma=name in rdma)
