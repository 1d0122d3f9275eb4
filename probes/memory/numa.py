"""Reads `/sys/devices/system/node` and each accelerator's `numa_node`, and gives `Numa` samples."""

import re

from stallwatch.probes.counters import Counters
from stallwatch.probes.devices.accelerators import PCI, device_addresses
from stallwatch.probes.probe import Context, Probe, Unavailable
from stallwatch.samples import Numa, NumaNode

NODES = "/sys/devices/system/node"
# With one NUMA node no page can be misplaced. Its figures are only displayed, so they are read less often.
SINGLE_NODE_EVERY_READS = 5
LAYOUT_EVERY_READS = 30


class NumaProbe(Probe):
    """Reports each NUMA node's CPUs, free memory, allocation misses and distances, and each accelerator's node."""

    name = "numa"
    yields = Numa

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._pages: Counters[tuple[int, str]] = Counters()
        self._reads = 0

    def read(self, span_s: float | None) -> Numa | None:
        if self._reads % LAYOUT_EVERY_READS == 0 or not self.host.live:
            self._read_layout()
        self._reads += 1
        if len(self._cpus) == 1 and self.host.live and self._reads % SINGLE_NODE_EVERY_READS != 1:
            return None
        stats = {node: self.host.table(f"{NODES}/node{node}/numastat", hot=True) for node in self._cpus}
        rises = self._pages.advance({(node, name): pages for node in stats for name, pages in stats[node].items()})
        nodes = []
        for node, cpus in self._cpus.items():
            meminfo = self.host.text(f"{NODES}/node{node}/meminfo", hot=True) or ""
            size = {name: int(kib) << 10 for name, kib in re.findall(r"Mem(Total|Free):\s*(\d{1,18})", meminfo)}
            nodes.append(
                NumaNode(
                    node=node,
                    cpus=cpus,
                    total_bytes=size.get("Total"),
                    free_bytes=size.get("Free"),
                    hit_pages=rises.get((node, "numa_hit")),
                    miss_pages=rises.get((node, "numa_miss")),
                    foreign_pages=rises.get((node, "numa_foreign")),
                    distances=self._distances[node],
                )
            )
        return Numa(
            source=NODES,
            nodes=tuple(nodes),
            accelerator_nodes=self._accelerator_nodes,
            page_bytes=self.host.page_bytes(),
        )

    def _read_layout(self) -> None:
        host = self.host
        nodes = host.numbered(NODES, "node")
        if not nodes:
            raise self.lacking("NUMA nodes", NODES)
        cpus = {node: host.text(f"{NODES}/node{node}/cpulist") for node in nodes}
        if all(text is None for text in cpus.values()):
            raise Unavailable("the NUMA nodes' CPUs are unknown", f"copy {NODES}/node*/cpulist")
        self._cpus = {node: text or "" for node, text in cpus.items()}
        self._distances = {}
        for node in nodes:
            row = re.findall(r"\d{1,9}", host.text(f"{NODES}/node{node}/distance") or "")
            self._distances[node] = dict(zip(nodes, map(int, row), strict=True)) if len(row) == len(nodes) else {}
        homes = {address: host.number(f"{PCI}/{address}/numa_node") for address in device_addresses(host).values()}
        self._accelerator_nodes = {address: home for address, home in homes.items() if home is not None and home >= 0}
