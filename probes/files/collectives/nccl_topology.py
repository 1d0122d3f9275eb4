"""Reads NCCL's topology XML, as a file by itself, and gives a `Views` sample with one `TopologyFile`."""

import re

from stallwatch.probes.files.collectives.nccl_log import NcclLog
from stallwatch.probes.files.reader import CommandOutputReader, Reading
from stallwatch.probes.sandbox.topology_xml import parse_topology
from stallwatch.samples.environment import TopologyFile, Views


class NcclTopology(CommandOutputReader):
    """Lists the GPUs in a topology file, and counts its NICs and NUMA nodes."""

    kind = "NCCL topology"
    follow_up = NcclLog
    marks = ("<system version=",)
    start = re.compile(r'<system version="')

    def parse(self) -> Reading | None:
        lines = list(self.lines(whole=True))
        text = "\n".join(line for _, line in lines)
        # A copy that was cut off is no sign that the original does not load, and it may lack GPUs.
        found = parse_topology("".join(text.partition("</system>")[:2]).encode(errors="replace"))
        gpus = () if found["problem"] else tuple(found["gpus"])
        topology = TopologyFile(path=self.name, source=self.cite(lines[0][0]), gpus=gpus)
        facts = {"gpus": len(found["gpus"]), "nics": found["nics"], "numa_nodes": found["numa_nodes"]}
        facts |= {"problem": found["problem"]} if found["problem"] else {}
        return Reading(facts, [Views(source=self.name, topologies=(topology,))])
