"""Reads the table of plain `nvidia-smi`, and the errors that it prints in its place. Gives `Gpus` and `Matches`."""

import re
from itertools import pairwise

from msgspec.structs import replace

from stallwatch.probes.devices.pci_identity import full_address
from stallwatch.probes.files.devices.gpu_runs import NO_ROWS, GpuRuns, figure_in, share_in, whole_in
from stallwatch.probes.files.devices.output import MatchList
from stallwatch.probes.files.reader import Block, CommandOutputReader, Reader, Reading
from stallwatch.samples.devices import Gpu
from stallwatch.signatures import tools
from stallwatch.text import MIB

# With this many cells that read ERR!, the GPU itself does not answer, and not only a sensor.
MIN_ERRORS_OF_DEAD_GPU = 3
MAX_PIDS, MAX_MESSAGES = 256, 4096
_CARD = r"\| +(\d{1,3}) ([^|\n]{1,60})\| +([0-9A-Fa-f]{4,8}:[0-9A-Fa-f:.]{7}) [^|\n]{1,30}\|"
_FIRST_ROW = re.compile(rf"\s*{_CARD}([^|]*)")
_SECOND_ROW = re.compile(r"\s*\|([^|/]*(?:/[^|/]*){1,8})\|([^|]*)\|([^|]*)")
_MODE = re.compile(r" (?:On|Off|N/A|WDDM|TCC|MCDM|ERR!)$")
_TEMPERATURE = re.compile(r"\b(\d{1,3})C\b")
_POWER = re.compile(r"(\S{1,8}) {1,4}/ {1,4}(\S{1,8}) *$")
_MEMORY = re.compile(r"(\d{1,7})Mi?B */ *(\d{1,7})Mi?B")
_MIG_IS_ON = re.compile(r"\s*\| +\| +\| +Enabled")
_PROCESS = re.compile(r"\s*\| +(\d{1,3}) +(?:(?:N/A|\d{1,3}) +){0,2}(\d{1,10}) +(?:M\+)?C(?:\+G)? ")


class SmiTable(CommandOutputReader):
    """Reads the rows of each card, and its compute processes."""

    kind = "nvidia-smi's table"
    lists_gpus = True
    marks = ("| NVIDIA-SMI ", " Default |", " E. Process |", "|ERR! ")
    start = re.compile(rf"\| NVIDIA-SMI |{_CARD}")

    def parse(self) -> Reading | None:
        runs, addresses, address = GpuRuns(self.name), dict[str, str](), ""
        errors: dict[str, tuple[int, str, int]] = {}
        for (above, first), (number, second) in pairwise(self.lines()):
            card, load = _FIRST_ROW.match(first), _SECOND_ROW.match(second)
            if card and load and number != self._torn_line(second) and (address := full_address(card[3]) or ""):
                addresses[card[1]] = address
                cells = first.count("ERR!") + second.count("ERR!")
                runs.add(self._gpu(address, card, load, (above, number), cells))
                if cells:
                    errors[address] = (number, second, cells) if "ERR!" in second else (above, first, cells)
            elif _MIG_IS_ON.match(second) and address in runs.last:
                runs.last[address] = replace(runs.last[address], slices=())
            elif (process := _PROCESS.match(second)) and (gpu := runs.last.get(addresses.get(process[1], ""))):
                runs.last[gpu.address] = replace(gpu, pids=(*(gpu.pids or ())[:MAX_PIDS], int(process[2])))
        matches = MatchList()
        for gpu in (gpu for gpu in runs.gpus() if gpu.address in errors and not gpu.status):
            number, row, cells = errors[gpu.address]
            over = None if number in gpu.lines.values() else "a later table does not"
            signature = tools.SMI_SENSOR if cells == 1 else tools.SMI_SENSORS
            matches.add(signature, self.cite(number), row, over, address=gpu.address, index=str(gpu.index))
        has_header = any("| NVIDIA-SMI " in line for _, line in self.lines())
        return runs.reading(matches.samples()) or (Reading(NO_ROWS) if has_header else None)

    def _torn_line(self, row: str) -> int | None:
        return None if row.endswith("|") else self.cut_line

    def _gpu(self, address: str, card: re.Match[str], load: re.Match[str], lines: tuple[int, int], errors: int) -> Gpu:
        temperature, power, memory = _TEMPERATURE.search(load[1]), _POWER.search(load[1]), _MEMORY.search(load[2])
        of_second_row = ("utilisation", "power_w", "limit_w", "temperature_c", "used_bytes", "status")
        return Gpu(
            address=address,
            index=int(card[1]),
            name=_MODE.sub("", " ".join(card[2].split())),
            source=self.name,
            lines={"uncorrected_errors": lines[0], **dict.fromkeys(of_second_row, lines[1])},
            utilisation=share_in(load[3]),
            temperature_c=float(temperature[1]) if temperature else None,
            power_w=figure_in(power[1]) if power else None,
            limit_w=figure_in(power[2]) if power else None,
            used_bytes=whole_in(memory[1], MIB) if memory else None,
            memory_bytes=whole_in(memory[2], MIB) if memory else None,
            uncorrected_errors=whole_in(card[4]),
            status="nvidia-smi shows ERR! for its readings" if errors >= MIN_ERRORS_OF_DEAD_GPU else None,
        )


class SmiErrors(Reader):
    """Finds nvidia-smi's errors and warnings. That of a lost GPU is read with `nvidia-smi -q`."""

    kind = "nvidia-smi's error"
    marks = tuple(word for signature in tools.SMI_MESSAGES for word in signature.words)
    words = ("Unable to determine the device handle",)
    start = re.compile("|".join(map(re.escape, marks)))
    needs_line_starts = False
    of_node = True

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._matches, self._seen = MatchList(), 0

    def wants(self, block: Block) -> bool:
        return self._seen < MAX_MESSAGES and super().wants(block)

    def feed(self, block: Block) -> None:
        names_lost_gpu = block.has(*self.words)  # which says more than that none was found
        signatures = [one for one in tools.SMI_MESSAGES if not (names_lost_gpu and one is tools.SMI_NO_DEVICES)]
        for found in self.start.finditer(block.text):
            if (seen := self._seen + 1) > MAX_MESSAGES:
                break
            self._seen, line = seen, block.text[found.start() : found.start() + 200].partition("\n")[0].rstrip()
            if not block.before(found.start()).endswith(("'", '"', "`")):  # as in a script that looks for it
                address = full_address(line.rpartition(" ")[2]) or "unknown"
                self._matches.search(signatures, self.cite(block.line_at(found.start())), line, address=address)

    def finish(self) -> Reading | None:
        return Reading(samples=samples) if (samples := self._matches.samples()) else None
