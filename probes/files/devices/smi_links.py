"""Reads the output of `nvidia-smi nvlink --status`, and gives a `Gpus` sample."""

import re
from collections import Counter

from stallwatch.probes.files.reader import CommandOutputReader, Reading
from stallwatch.samples.devices import Gpu, Gpus

_CARD = r"GPU (\d{1,3}): ([^\n]{1,100}?) \(UUID: (GPU-[\w-]+)\)"
_LINK = re.compile(r"Link (\d{1,3}): (?:\d[\d.]* GB/s|(<inactive>))")


class NvlinkStatus(CommandOutputReader):
    """Counts the NVLinks that are up on each GPU."""

    kind = "nvidia-smi nvlink --status"
    lists_gpus = True
    marks = ("(UUID: GPU-",)
    start = re.compile(_CARD)

    def parse(self) -> Reading | None:
        heads: dict[int, tuple[int, str, str]] = {}
        links: dict[int, dict[str, bool]] = {}
        index = -1
        for number, line in self.lines():
            if head := self.start.search(line):
                index = int(head[1])
                heads.setdefault(index, (number, head[2], head[3]))
            elif link := _LINK.search(line):
                links.setdefault(index, {})[link[1]] = not link[2]
            elif "all links are inActive" in line:
                links.setdefault(index, {})
        # Only a link that is listed as down is down: a row may have been torn, or cut off.
        most, up = max(map(len, links.values()), default=0), Counter[int]()
        for index in links.keys() & heads.keys():
            down = sum(not state for state in links[index].values())
            up[index] = most - down if links[index] else 0
        gpus = tuple(
            Gpu(
                address=f"GPU {index}",
                source=self.name,
                lines={"nvlinks": heads[index][0]},
                index=index,
                name=heads[index][1],
                uuid=heads[index][2],
                nvlinks=count,
            )
            for index, count in sorted(up.items())
        )
        return Reading({"gpus": len(gpus), "links_up": up.total()}, [Gpus(source=self.name, gpus=gpus)]) if up else None
