"""Reads the concise table of `rocm-smi`, and its RAS, page and XGMI reports. Gives `Gpus` and `Matches`."""

import re

from stallwatch.probes.files.devices.gpu_runs import NO_ROWS, GpuRuns, figure_in, share_in, whole_in
from stallwatch.probes.files.devices.output import MatchList
from stallwatch.probes.files.reader import CommandOutputReader, Reading
from stallwatch.probes.files.system.kernel_messages import KernelMessages
from stallwatch.samples.devices import Gpu
from stallwatch.signatures import amd

_HEADER = r"(?:GPU|Device) {1,9}(?:Temp|Node +IDs|\[Model : Revision\]) [^\n]{0,150}SCLK"
# The columns have changed often, but each figure has its unit.
_ROW = re.compile(r"\s*(\d{1,3}) .{0,60}?(?<![\d.])(\d{1,3}(?:\.\d+)?)(?:c|°C|..C) +(\S+) (.*)")
_CLOCK = re.compile(r"(?<!\d)(\d{1,5})Mhz")
_END = re.compile(r" (\S+) +(\d{1,3}%|N/A) +(\d{1,3}%|N/A)$")
_DEVICE = re.compile(r"GPU\[(\d{1,3})\]")


class RocmSmi(CommandOutputReader):
    """Reads each GPU's load from the concise table, and looks for errors in the lines about one GPU."""

    kind = "rocm-smi"
    follow_up = KernelMessages
    marks = ("ROCm System Management Interface", " Concise Info ", " PwrCap ", "RAS INFO", "PAGES INFO", "XGMI Error c")
    start = re.compile(
        rf"(?<!=)={{3,80}} ?(?:ROCm System Management|Concise Info|RAS Info|Pages Info)|{_HEADER}|GPU\[\d{{1,3}}\]\s*:"
    )

    def parse(self) -> Reading | None:
        runs, matches, device = GpuRuns(self.name), MatchList(), ""
        for number, line in self.lines():
            if (row := _ROW.match(line)) and (end := _END.search(line)):
                runs.add(self._gpu(row, end, number))
            elif named := _DEVICE.search(line):
                device = f"GPU {named[1]}"
            elif "End of ROCm SMI Log" in line:
                device = ""
            if device:
                matches.search(amd.ROCM_SMI_LINES, self.cite(number), line, device=device)
        has_table = any("PwrCap" in line for _, line in self.lines())
        return runs.reading(matches.samples()) or Reading(NO_ROWS if has_table else {})

    def _gpu(self, row: re.Match[str], end: re.Match[str], line: int) -> Gpu:
        clock = _CLOCK.search(row[4])
        return Gpu(
            address=f"GPU {row[1]}",
            index=int(row[1]),
            make="amd",
            source=self.cite(line),
            temperature_c=figure_in(row[2]),
            power_w=figure_in(row[3]) or None,
            sm_mhz=whole_in(clock[1]) if clock else None,
            limit_w=figure_in(end[1]) or None,
            used_bytes=0 if end[2] == "0%" else None,  # the table gives only a share
            utilisation=share_in(end[3]),
        )
