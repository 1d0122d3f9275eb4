"""Reads the table of plain `nvidia-smi`, and gives a `Gpus` sample with each card's utilisation, power and memory."""

import re
from collections.abc import Sequence
from itertools import pairwise

from stallwatch.probes.devices.pci_identity import full_address
from stallwatch.probes.files.reader import CommandOutputReader, Reading
from stallwatch.samples import AnySample
from stallwatch.samples.devices import Gpu, Gpus
from stallwatch.text import MIB

_CARD = re.compile(r"\s*\| *(\d{1,3}) [^|]+\| +([0-9A-Fa-f]{4,8}:[0-9A-Fa-f:.]{7}) ")
_LOAD = re.compile(r"\s*\|[^|]*?(\d{1,4})W */ *(\d{1,4})W *\| *(\d{1,7})MiB */ *(\d{1,7})MiB *\| *(\d{1,3})%")


class _TableReading(Reading):
    """Gives way to `nvidia-smi -q`, which says all that the table does."""

    def samples_among(self, readings: Sequence[Reading]) -> list[AnySample]:
        others = (sample for one in readings if not isinstance(one, _TableReading) for sample in one.samples)
        return [] if any(isinstance(sample, Gpus) for sample in others) else self.samples


class SmiTable(CommandOutputReader):
    """Reads the two rows of each card. Of several tables, as from `nvidia-smi -l`, the last counts."""

    kind = "nvidia-smi's table"
    lists_gpus = True
    marks = ("| NVIDIA-SMI ",)
    start = re.compile(r"\| NVIDIA-SMI ")

    def parse(self) -> Reading | None:
        cards: dict[str, Gpu | None] = {}
        for (_, first), (number, second) in pairwise([*self.lines(), (0, "")]):
            if (card := _CARD.match(first)) and (address := full_address(card[2])):
                load = _LOAD.match(second)
                cards[address] = self._gpu(address, int(card[1]), load, number) if load else None
        gpus = tuple(filter(None, cards.values()))
        sample = Gpus(source=self.name, gpus=gpus, unlisted=len(cards) - len(gpus))
        return _TableReading({"gpus": len(cards)}, [sample] if gpus else [])

    def _gpu(self, address: str, index: int, load: re.Match[str], line: int) -> Gpu:
        power_w, limit_w, used_mib, memory_mib, percent = map(int, load.groups())
        return Gpu(
            address=address,
            index=index,
            source=f"{self.name}:{line}",
            utilisation=percent / 100,
            power_w=float(power_w),
            limit_w=float(limit_w),
            used_bytes=used_mib * MIB,
            memory_bytes=memory_mib * MIB,
        )
