"""Times `fleet --job` on simulated answers of a hung job of 16,384 ranks, beside a loop that only parses them."""

import json
import sys
import tempfile
from pathlib import Path

import msgspec
from commands import measured
from fleet import PEER

from support.command import STALLWATCH
from support.pauses import LOCKED, paused, snapshot, waiting

NODES, RANKS, CULPRIT = 2048, 8, 9001


def write_answers(folder: Path) -> None:
    """Plays two nodes through the engine, and renumbers the ranks of the one that only waits."""

    def node(first: int) -> bytes:
        ranks = (snapshot(n, "lock", LOCKED) if n == CULPRIT else waiting(n) for n in range(first, first + RANKS))
        return msgspec.json.encode(paused(*ranks, world_size=NODES * RANKS, spans_nodes=True).answer())

    usual = node(0)
    for index in range(NODES):
        answer = json.loads(node(index * RANKS) if index == CULPRIT // RANKS else usual)
        for rank in answer["signals"]["jobs"][0]["pause"]["ranks"] if index != CULPRIT // RANKS else ():
            rank["rank"] += index * RANKS
        (folder / f"gpu{index}.json").write_text(json.dumps(answer | {"host": f"gpu{index}"}))


def main() -> int:
    with tempfile.TemporaryDirectory(prefix="stallwatch-") as folder:
        write_answers(Path(folder))
        ours = measured(STALLWATCH, "fleet", folder, "--job=8812", "--json")
        peer = measured(sys.executable, "-c", PEER, folder)
    failure = json.loads(ours.output)["job"]["failure"]
    print(
        f"{NODES * RANKS} ranks: {ours.cpu_s:.2f} s of CPU, {ours.cpu_s / peer.cpu_s:.2f} of json.loads alone,"
        f" {ours.peak_mib:.0f} MiB. {failure['summary']}"
    )
    return (failure["ranks"], failure["hosts"]) != ([CULPRIT], [f"gpu{CULPRIT // RANKS}"])


if __name__ == "__main__":
    sys.exit(main())
