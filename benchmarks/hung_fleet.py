"""Times `fleet --job` on simulated answers of a hung job of 16,384 ranks, beside a loop that only parses them."""

import json
import sys
import tempfile
from pathlib import Path

import msgspec
from fleet import PEER, timed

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
        runs = [
            (timed(STALLWATCH, "fleet", folder, "--job=8812", "--json"), timed(sys.executable, "-c", PEER, folder))
            for _ in range(3)
        ]
    own_s, peer_s = (sorted(run[side][0] for run in runs)[1] for side in (0, 1))
    failure = json.loads(runs[0][0][1])["job"]["failure"]
    print(f"{NODES * RANKS} ranks: {own_s:.2f} s, {own_s / peer_s:.2f} of json.loads alone. {failure['summary']}")
    return (failure["ranks"], failure["hosts"]) != ([CULPRIT], [f"gpu{CULPRIT // RANKS}"])


if __name__ == "__main__":
    sys.exit(main())
