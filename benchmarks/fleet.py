"""Measures `fleet` on simulated answers, beside a loop that only parses them, and checks whom it names."""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

from commands import measured

from support.cluster import fleet_with_three_odd
from support.command import STALLWATCH

PEER = "import json, pathlib, sys\nfor path in pathlib.Path(sys.argv[1]).iterdir(): json.loads(path.read_bytes())"
# It stands in for ssh, and prints the saved answer of the node, whose name is the argument before the command.
SSH = '#!/bin/sh\nwhile [ $# -gt 2 ]; do shift; done\nexec cat "{folder}/$1.json"\n'


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=5000)
    count = parser.parse_args().nodes
    with tempfile.TemporaryDirectory(prefix="stallwatch-") as scratch:
        planted = set(fleet_with_three_odd(folder := Path(scratch, "answers"), count, seed=count))
        (ssh := Path(scratch, "ssh")).write_text(SSH.format(folder=folder))
        ssh.chmod(0o755)
        os.environ["PATH"] = f"{scratch}:{os.environ['PATH']}"
        peer = measured(sys.executable, "-c", PEER, folder)
        print(f"{count} nodes, {sum(path.stat().st_size for path in folder.iterdir()) / 1e6:.0f} MB")
        commands: dict[str, tuple[object, ...]] = {
            "fleet --json": ("fleet", folder, "--json"),
            "fleet": ("fleet", folder),
            "fleet --job": ("fleet", folder, "--job=8812"),
            "fleet -w, with its children": ("fleet", "-w", f"gpu[00001-{count:05}]"),
            "report, as HTML": ("report", folder, "--format=html"),
            "place": ("place", folder, "--need=cpu=4"),
        }
        runs = {name: measured(STALLWATCH, *arguments, statuses=(0, 3, 5)) for name, arguments in commands.items()}
    for name, run in runs.items():
        print(
            f"{name:<28}{run.peak_mib:4.0f} MiB, {run.cpu_s:5.1f} s of CPU, {run.cpu_s / peer.cpu_s:.2f} of json.loads"
        )
    named = {node for one in json.loads(runs["fleet --json"].output)["odd"] for node in one["nodes"]}
    print(f"{len(named & planted)} of 3 planted nodes named, and {len(named - planted)} others")
    return named != planted or not all(node in runs["fleet -w, with its children"].output for node in planted)


if __name__ == "__main__":
    sys.exit(main())
