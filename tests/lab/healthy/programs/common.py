"""What the programs share. Each is given the seconds that it should run, and a seed."""

import random
import sys
import time

SECONDS, SEED = float(sys.argv[1]), int(sys.argv[2])
_END = time.monotonic() + SECONDS
dice = random.Random(SEED)
WORDS = ["".join(dice.choices("etaoinshrdlu", k=dice.randint(2, 9))) for _ in range(5000)]


def running():
    return time.monotonic() < _END


def sentence(longest=60):
    return " ".join(dice.choices(WORDS, k=dice.randint(5, longest)))
