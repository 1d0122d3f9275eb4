"""`/proc/stat`."""

from typing import NamedTuple


class CpuTicks(NamedTuple):
    busy: int
    """Includes `steal`."""
    steal: int
    irq: int
    system: int
    total: int


def parse_cpu_ticks(text: str) -> dict[int, CpuTicks]:
    cpus = {}
    for line in text.partition("\nintr")[0].splitlines():
        fields = line.split()
        if len(fields) < 5 or not fields[0].startswith("cpu"):
            continue
        try:
            # user nice system idle iowait irq softirq steal; the guest columns are already inside user and nice
            cpu, ticks = int(fields[0][3:]), list(map(int, fields[1:9]))
        except ValueError:
            continue
        total = sum(ticks)
        cpus[cpu] = CpuTicks(total - sum(ticks[3:5]), sum(ticks[7:8]), sum(ticks[5:7]), ticks[2], total)
    return cpus
