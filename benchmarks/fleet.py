"""Times `fleet` on simulated answers, beside a loop that only parses them, and checks whom it names."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from support.cluster import fleet_with_three_odd
from support.command import STALLWATCH

PEER = "import json, pathlib, sys\nfor path in pathlib.Path(sys.argv[1]).iterdir(): json.loads(path.read_bytes())"


def timed(*command: object) -> tuple[float, str]:
    began = time.perf_counter()
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=False)
    assert done.returncode in (0, 3), done.stderr
    return time.perf_counter() - began, done.stdout


def main() -> int:
    wrong = 0
    for count in (1000, 10000):
        with tempfile.TemporaryDirectory(prefix="stallwatch-") as folder:
            planted = set(fleet_with_three_odd(Path(folder), count, seed=count))
            size_mb = sum(path.stat().st_size for path in Path(folder).iterdir()) / 1e6
            runs = [
                (timed(STALLWATCH, "fleet", folder, "--json"), timed(sys.executable, "-c", PEER, folder))
                for _ in range(3)
            ]
        own_s, peer_s = (sorted(run[side][0] for run in runs)[1] for side in (0, 1))
        named = {node for one in json.loads(runs[0][0][1])["odd"] for node in one["nodes"]}
        wrong += named != planted
        print(
            f"{count} nodes, {size_mb:.0f} MB: {own_s:.2f} s, {own_s / peer_s:.2f} of json.loads alone;"
            f" {len(named & planted)} of 3 planted nodes named, and {len(named - planted)} others"
        )
    return wrong


if __name__ == "__main__":
    sys.exit(main())
