"""Reads the output of `ibstat`, `ibstatus` and `ibv_devinfo`, and gives an `Rdma` sample.

None of them shows traffic. But an InfiniBand port keeps the LID that the subnet manager gave it, and one that was never
cabled has none.
"""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from stallwatch.probes.files.collectives.nccl_log import NcclLog
from stallwatch.probes.files.reader import CommandOutputReader, Hint, Reading
from stallwatch.samples import DownReason, Rdma, RdmaPort

NO_LIDS = (0, 0xFFFF)
# A node has one RoCE port for each GPU or pair of GPUs. One more of the same model serves another network.
RAIL_COUNTS = (4, 8, 16)
MAX_PORTS = 4096
_ADAPTERS = {"MT4131": 0x1023, "MT4133": 0x1025}
_ADAPTER = r"(?:CA:?|Infiniband device) '([\w.-]{1,64})'(?: port (\d{1,3}))?|hca_id:\s+([\w.-]{1,64})"
_PORT = re.compile(r"Port (\d{1,3}):|port:\s+(\d{1,3})$")
_STATE = re.compile(r"(?:\d: |port_)?(down|init|armed|active)")
_KEYS = {
    **{key: key for key in ("state", "rate", "link_layer", "sm_lid", "active_width", "active_speed")},
    **dict.fromkeys(("physical_state", "phys_state"), "physical"),
    **dict.fromkeys(("base_lid", "port_lid"), "lid"),
    **dict.fromkeys(("port_guid", "default_gid"), "guid"),
}


@dataclass
class _Listing:
    """Holds what one run of a command says of one port, in lower case."""

    name: str
    model: str
    line: int
    values: dict[str, str] = field(default_factory=dict)

    @property
    def state(self) -> str:
        return found[1] if (found := _STATE.match(self.values.get("state", ""))) else ""

    @property
    def is_ethernet(self) -> bool:
        return self.values.get("link_layer") == "ethernet"

    @property
    def has_lid(self) -> bool:
        return self._lid("lid") not in NO_LIDS and not self.is_ethernet

    @property
    def kind(self) -> str:
        """The link layer and model. InfiniBand ports under different subnet managers are no siblings."""
        layer = "Ethernet" if self.is_ethernet else "InfiniBand" if "link_layer" in self.values else ""
        return " ".join(filter(None, (layer, self.model, f"under SM {sm}" if (sm := self._lid("sm_lid")) else "")))

    @property
    def rate_gbps(self) -> float | None:
        names = ("rate",) if "rate" in self.values else ("active_width", "active_speed")
        rate = 1.0
        for name in names:
            if not (figure := re.match(r"\d{1,5}(?:\.\d)?", self.values.get(name, ""))):
                return None
            rate *= float(figure[0])
        return rate

    @property
    def down_because(self) -> DownReason | None:
        physical = self.values.get("physical", "").replace("_", "")
        if self.state in ("init", "armed"):
            return "no subnet manager"
        # Only a virtual function is down while its link is up.
        return "released" if "linkup" in physical else "disabled" if "disabled" in physical else None

    def _lid(self, name: str) -> int:
        found = re.fullmatch(r"0x([0-9a-f]{1,4})|(\d{1,5})", self.values.get(name, ""))
        return 0 if not found else int(found[1], 16) if found[1] else int(found[2])


class Ibstat(CommandOutputReader):
    """Lists the RDMA ports with their state, rate and link layer. Of several runs, the last counts."""

    kind = "ibstat"
    hint = Hint("list of RDMA ports", r"`ibstat`", "it has to show an active port of one of the job's hosts")
    follow_up = NcclLog
    shared_with = NcclLog  # any of a job's hosts shows whether they have RDMA
    marks = ("CA type: ", "CA '", "Physical state: ", "Infiniband device '", "hca_id:")
    start = re.compile(rf"{_ADAPTER}|Port \d{{1,3}}: *\n")

    def parse(self) -> Reading | None:
        latest: dict[str, _Listing] = {}
        was_active: set[tuple[str, str | None]] = set()
        for listing in [one for one in list(self._listings()) if one.state]:
            if earlier := latest.get(listing.name):  # another command may know what this one does not
                listing.model = listing.model or earlier.model
                if earlier.state == listing.state:
                    listing.values = earlier.values | listing.values
                elif earlier.state == "active" and earlier.is_ethernet:  # which has no LID to show it
                    was_active.add((earlier.name, earlier.values.get("guid")))
            latest[listing.name] = listing
        siblings = Counter(one.kind for one in latest.values() if one.state == "active" and one.model)
        ports = tuple(
            RdmaPort(
                name=one.name,
                active=one.state == "active",
                rate_gbps=one.rate_gbps,
                used=one.has_lid
                or (one.state in ("init", "armed") and not one.is_ethernet)
                or (one.state == "active" and siblings[one.kind] in RAIL_COUNTS)
                or (one.name, one.values.get("guid")) in was_active,
                kind=one.kind,
                device_id=_ADAPTERS.get(one.model),
                source=self.cite(one.line),
                down_because=None if one.state == "active" else one.down_because,
            )
            for one in latest.values()
        )
        facts: dict[str, float | str] = {"ports": len(ports), "active": sum(one.active for one in ports)}
        return Reading(facts, [Rdma(source=self.name, ports=ports)]) if ports else None

    def _listings(self) -> Iterator[_Listing]:
        """Yields each port as it begins; its values are added afterwards."""
        adapter, model, listing, count, cut_line = "", "", None, 0, self.cut_line
        for number, line in self.lines():
            words, _, value = (part.strip() for part in line.partition(":"))
            key, port = "_".join(words.lower().split()), None
            if head := re.match(_ADAPTER, line.strip()):
                adapter, model, port = head[1] or head[3], "", head[2] or "1"  # grep may have left its port's line out
            elif head := _PORT.fullmatch(line.strip()):
                port = head[1] or head[2]
            elif key in ("ca_type", "vendor_part_id") and listing:
                model = listing.model = f"MT{value.removeprefix('MT')[:16]}"
            elif number == cut_line and value[-1:].isdecimal():
                return
            elif listing and key in _KEYS:
                listing.values.setdefault(_KEYS[key], value.lower()[:64])
            if port:
                if (count := count + 1) > MAX_PORTS:
                    return
                yield (listing := _Listing(f"{adapter}:{port}" if adapter else port, model, number))
