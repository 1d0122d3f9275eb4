"""Reads NCCL's topology XML. For a job's file it runs as a child with no privileges, and so imports little."""

import json
import os
import re
import sys
from typing import Any
from xml.parsers import expat

MAX_GPUS = 1024


class _Doctype(Exception):
    """Stops the parser at a DOCTYPE. NCCL reads none, and its entities could expand without bound."""


def parse_topology(data: bytes) -> dict[str, Any]:
    """Returns a topology's GPUs, its numbers of NICs and NUMA nodes, and any problem.

    The problem's text quotes nothing of the file.
    """
    found: dict[str, Any] = {"gpus": [], "nics": 0, "numa_nodes": 0, "problem": None}
    is_system = set()

    def start(tag: str, attributes: dict[str, str]) -> None:
        is_system.add(tag == "system")
        kind, address = attributes.get("class", ""), attributes.get("busid", "").lower()
        found["numa_nodes"] += tag == "cpu"
        found["nics"] += tag == "pci" and kind.startswith("0x02")
        is_gpu = tag == "pci" and kind.startswith(("0x03", "0x12"))
        if is_gpu and re.fullmatch(r"[0-9a-f]{4,8}(:[0-9a-f]{2}){2}\.[0-7]", address) and len(found["gpus"]) < MAX_GPUS:
            found["gpus"].append(f"{int(address[:-8], 16):04x}{address[-8:]}")

    def refuse(*_: object) -> None:
        raise _Doctype

    parser = expat.ParserCreate()
    parser.StartElementHandler, parser.StartDoctypeDeclHandler = start, refuse
    try:
        # NCCL's own parser takes any text in a comment, and comments anywhere.
        parser.Parse(re.sub(rb"<!--.*?(?:-->|\Z)", lambda m: b"\n" * m[0].count(b"\n"), data, flags=re.DOTALL), True)
    except (expat.ExpatError, _Doctype, ValueError, LookupError):
        found["problem"] = f"is not well-formed XML (line {parser.CurrentLineNumber})"
    if True not in is_system and not found["problem"]:
        found["problem"] = "has no <system> element"
    return found


if __name__ == "__main__":
    sys.path.append(os.path.dirname(__file__))
    __import__("unprivileged").give_up_privileges()
    print(json.dumps(parse_topology(sys.stdin.buffer.read())))
