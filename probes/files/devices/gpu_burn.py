"""Reads the verdict with which gpu-burn ends, and gives `Matches` for the GPUs that computed wrong values."""

import re

from stallwatch.probes.files.devices.output import MatchList
from stallwatch.probes.files.devices.smi_query import SmiText
from stallwatch.probes.files.reader import CommandOutputReader, Reading
from stallwatch.signatures import tools


class GpuBurn(CommandOutputReader):
    """Finds the GPUs that are called faulty. Its speeds are not judged."""

    kind = "gpu-burn"
    follow_up = SmiText
    marks = (": FAULTY", " Gflop/s) ", "GPU 0: OK")
    start = re.compile(r"Tested \d{1,3} GPUs:|GPU \d{1,3}: (?:FAULTY|OK)\b|\d{1,3}\.\d% +proc'd: ")

    def parse(self) -> Reading | None:
        matches = MatchList()
        for number, line in self.lines():
            matches.search([tools.GPU_BURN], self.cite(number), line)
        return Reading(samples=matches.samples())
