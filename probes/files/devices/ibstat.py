"""Reads the output of `ibstat`, and gives an `Rdma` sample.

It does not show which ports are used, so none of them can be called faulty.
"""

import re
from typing import Any

from stallwatch.probes.files.collectives.nccl_log import NcclLog
from stallwatch.probes.files.reader import CommandOutputReader, Hint, Reading
from stallwatch.samples import Rdma, RdmaPort

_ADAPTERS = {"MT4131": 0x1023, "MT4133": 0x1025}


class Ibstat(CommandOutputReader):
    """Lists the RDMA ports with their state, rate and link layer."""

    kind = "ibstat"
    hint = Hint("list of RDMA ports", r"`ibstat`", "it has to show an active port of one of the job's hosts")
    follow_up = NcclLog
    shared_with = NcclLog  # any of a job's hosts shows whether they have RDMA
    marks = ("CA type: ",)
    start = re.compile(r"CA '\w+'")

    def parse(self) -> Reading | None:
        ports: dict[str, dict[str, Any]] = {}
        adapter, model, port = "", "", dict[str, Any]()
        for number, line in self.lines():
            key, _, value = (part.strip() for part in line.partition(":"))
            if match := re.fullmatch(r"CA '(\w+)'", key):
                adapter = match[1]
            elif key == "CA type":
                model = value
            elif match := re.fullmatch(r"Port (\d+)", key):
                name = f"{adapter}:{match[1]}"
                port = ports[name] = {"name": name, "source": self.cite(number), "device_id": _ADAPTERS.get(model)}
            elif key == "State":
                port["active"] = value == "Active"
            elif key == "Rate" and re.fullmatch(r"\d{1,5}(\.\d)?", value):
                port["rate_gbps"] = float(value)
            elif key == "Link layer":
                port["kind"] = f"{value} {model}"
        whole = tuple(RdmaPort(**fields) for fields in ports.values() if "active" in fields)
        facts: dict[str, float | str] = {"ports": len(whole), "active": sum(one.active for one in whole)}
        return Reading(facts, [Rdma(source=self.name, ports=whole)]) if whole else None
