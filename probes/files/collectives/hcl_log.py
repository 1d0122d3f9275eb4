"""Reads `hcl.log`, of Gaudi's library for collectives, and gives a `Views` sample with one `Collectives`.

The lines that it looks for need `LOG_LEVEL_ALL_HCL=2`.
"""

import re

from stallwatch.probes.files.reader import Block, Reader, Reading, known
from stallwatch.samples.environment import Collectives, Count, SourcedValue, Views

_LINE = re.compile(
    r"(?P<direct>Gaudi-direct is enabled)|(?P<disabled>Gaudi-direct is disabled)"
    r"|(?P<provider>Scale-Out provider - libfabric)|(?P<own>Scale-Out provider - gaudi|gaudi nics selected)"
    r"|(?P<by_user>ofi selected by user)|(?P<chosen>ofi selected)|(?P<attempt>Attempting to use gaudi direct)"
)


class HclLog(Reader):
    """Finds which NICs HCL uses between nodes, and whether Gaudi-direct is on."""

    kind = "HCL log"
    marks = ("Scale-Out provider - ", "Gaudi-direct is ")
    words = ("ofi selected", "nics selected", "Attempting to use gaudi")
    shape = re.compile(r"\[HCL(?:_\w+)? *\]|ofi selected|gaudi nics selected")
    start = re.compile(r"\[[\d:. -]{8,30}\]\[HCL")
    of_node = True

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._seen: dict[str, SourcedValue] = {}

    def feed(self, block: Block) -> None:
        text = block.text
        for words in filter(block.has, (*self.marks, *self.words)):
            at = text.find(words)
            while at >= 0:
                match = _LINE.search(text, max(0, at - 12), at + 40)
                if match and match.lastgroup and match.lastgroup not in self._seen:
                    self._seen[match.lastgroup] = SourcedValue(value=match[0], source=self.cite(block.line_at(at)))
                at = text.find(words, at + 1)

    def view(self) -> Collectives:
        """Returns what the lines so far show. The live probe calls this too."""
        seen = self._seen
        host_nics = seen.get("provider") or seen.get("by_user") or seen.get("chosen") or seen.get("disabled")
        direct = seen.get("direct") or (None if host_nics else seen.get("own"))
        # The provider is made after the attempt, so a log that ends between the two shows nothing.
        settled = seen.get("disabled") or seen.get("provider") or (None if "attempt" in seen else host_nics)
        return Collectives(
            library="hccl",
            source=self.name,
            network=host_nics and SourcedValue(value="host NICs", source=host_nics.source),
            direct=Count(lines=1, source=direct.source) if direct else None,
            bounced=Count(lines=1, source=settled.source) if settled and not direct else None,
            no_direct=None if direct else seen.get("attempt"),
        )

    def finish(self) -> Reading | None:
        if not (self.claimed or self._seen):
            return None
        view = self.view()
        network = "host NICs" if view.network else "Gaudi's own" if view.direct else None
        return Reading(known(network=network), [Views(source=self.name, collectives=(view,))])
