"""The time and memory of `flame` and `diff` on distinct stacks, beside a Python loop that only sums them in a dict."""

import argparse
import random
import resource
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from reading import MB, timed

from harness import STALLWATCH

PEER = """import sys
sums = {}
for line in open(sys.argv[1]):
    stack, _, weight = line.rpartition(" ")
    sums[stack] = sums.get(stack, 0) + (int(weight) if weight[:-1].isdecimal() else 1)
"""
OUTPUTS = {"svg": "out.svg", "folded": "out.folded", "speedscope": "out.json", "pprof": "out.pb.gz"}
Stack = Callable[[random.Random], tuple[str, int]]


def _calls(dice: random.Random, depth: int) -> list[str]:
    """A walk through a program of 20,000 functions, each of which has a few callees, and favours one."""
    names, function = [], 0
    for callee in dice.choices(range(4), (12, 4, 2, 1), k=depth):
        function = (function * 31 + callee + 1) % 20_000
        names.append(f"module_{function % 97}::function_{function}")
    return names


def deep(dice: random.Random) -> tuple[str, int]:
    """Folded stacks of 20 to 60 frames."""
    weight = dice.randrange(1, 100)
    return f"python;{';'.join(_calls(dice, dice.randrange(20, 60)))} {weight}\n", weight


def short(dice: random.Random) -> tuple[str, int]:
    """As many stacks as fit: five short names in each."""
    return f"python;{';'.join(f'fn_{number}' for number in dice.choices(range(300), k=5))} 1\n", 1


def unique(dice: random.Random) -> tuple[str, int]:
    """Frames that are bare addresses, so that no name comes twice."""
    return f"python;main;{';'.join(f'0x{dice.getrandbits(64):016x}' for _ in range(10))} 3\n", 3


def perf_script(dice: random.Random) -> tuple[str, int]:
    frames = (f"\t    55d0{dice.getrandbits(4):08x} {name}+0x1c (/bin/app)\n" for name in _calls(dice, 30)[::-1])
    return f"python {dice.randrange(97)} [001] 5.000001:   1000 cycles:P: \n{''.join(frames)}\n", 1000


def write_stacks(path: Path, stack: Stack, size_bytes: int, seed: int) -> int:
    """Returns the sum of the weights."""
    dice, written, total = random.Random(seed), 0, 0
    with path.open("w") as file:
        while written < size_bytes:
            text, weight = stack(dice)
            written, total = written + file.write(text), total + weight
    return total


def measured(*command: str | Path) -> tuple[float, float]:
    """Seconds of CPU time, and the peak of its resident memory in MiB."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    _, mib = timed(*map(str, command))
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before, mib


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = {stack.__name__: stack for stack in (deep, short, unique, perf_script)}
    parser.add_argument("--megabytes", type=int, default=200)
    parser.add_argument("--kinds", nargs="+", choices=kinds, default=list(kinds))
    parser.add_argument("--outputs", nargs="+", choices=[*OUTPUTS, "diff"], default=[*OUTPUTS, "diff"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        folder = Path(name)
        for kind in options.kinds:
            total = write_stacks(folder / "a", kinds[kind], options.megabytes * MB, seed=1)
            peer_s, peer_mib = measured(sys.executable, "-c", PEER, folder / "a")
            print(f"{kind}, {options.megabytes} MB: the loop takes {peer_s:.1f} s and {peer_mib:.0f} MiB", flush=True)
            for form in options.outputs:
                if form == "diff":
                    write_stacks(folder / "b", kinds[kind], options.megabytes * MB, seed=2)
                    ours_s, mib = measured(STALLWATCH, "diff", folder / "a", folder / "b", "-o", folder / "out.svg")
                else:
                    ours_s, mib = measured(STALLWATCH, "flame", folder / "a", "-o", folder / OUTPUTS[form])
                print(
                    f"  {form:<11}{mib:5.0f} MiB, {ours_s:5.1f} s, {ours_s / peer_s:5.1f} times the loop's", flush=True
                )
                if form == "folded":
                    with (folder / OUTPUTS[form]).open() as lines:
                        if sum(int(line.rpartition(" ")[2]) for line in lines) != total:
                            sys.exit("the weights do not add up to those of the input")


if __name__ == "__main__":
    main()
