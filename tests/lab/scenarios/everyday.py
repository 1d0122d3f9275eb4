"""Healthy work that is hard on a node."""

import shutil
from unittest import SkipTest

from lab.rig import CORE, OTHER
from lab.scenario import HERE, Scenario
from lab.scenarios.common import NODE


def _in_a_loop(rig, command):
    rig.process = rig.start(
        "taskset", "-c", f"{CORE},{OTHER}", "sh", "-ec", f"while :; do {command}; done", cwd=rig.folder
    )
    return rig.process


def compiles(rig):

    if not shutil.which("gcc"):
        raise SkipTest("needs gcc")
    body = "double sum = 0; for (int i = 0; i < n; i++) sum += sqrt(x[i] * {0}) / (i % {0} + 1); return sum;"
    for unit in range(8):
        numbers = range(100 * unit + 1, 100 * unit + rig.dice.randint(10, 100))
        functions = "".join(f"double f{n}(double *x, int n) {{ {body.format(n)} }}\n" for n in numbers)
        (rig.folder / f"unit{unit}.c").write_text(f"#include <math.h>\n#include <stdio.h>\n{functions}")
    (rig.folder / "Makefile").write_text("lib.so: $(patsubst %.c,%.o,$(wildcard *.c))\n\tgcc -shared -o $@ $^ -lm\n")
    return _in_a_loop(rig, "MAKEFLAGS= make -sB -j3 CC=gcc CFLAGS='-O2 -fPIC'")


def copies(rig):
    source, target = (rig.file_system(rig.loop_device(mib=768)) for _ in range(2))
    rig.run(f"dd if=/dev/zero of={source}/large bs=1M count={rig.draw('mib', 300, 500)} oflag=direct")
    forget = f"dd if={source}/large iflag=nocache count=0 status=none"
    return _in_a_loop(rig, f"cp --sparse=never {source}/large {target}; sync {target}/large; {forget}")


def checkpoints(disk, low_mib, high_mib):
    def job(rig):
        folder = rig.file_system(disk(rig))
        return rig.job(
            "checkpoints", folder / "model", rig.draw("mib", low_mib, high_mib), rig.draw("every_s", 2.0, 4.0)
        )

    return job


def modest_nvme(rig):
    rig.cap_drive("a", bps=20_000_000)
    return rig.nvme()


SCENARIOS = [
    Scenario("compile", HERE, compiles, like="cpu-contention", watch_s=10),
    Scenario("large-copy", HERE, copies, like="storage-contention", watch_s=10),
    Scenario(
        "checkpoint-burst",
        HERE,
        checkpoints(lambda rig: rig.loop_device(mib=768), 200, 500),
        like="storage-latency",
        watch_s=10,
    ),
    Scenario("checkpoint-fills-nvme", NODE, checkpoints(modest_nvme, 60, 100), like="storage-latency", watch_s=15),
]
