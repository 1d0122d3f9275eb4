"""Runs the daemon over healthy programs, and fails on any stall or risk. A whole run is written to docs/accuracy.md."""

import argparse
import random
import re
import shutil
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from lab.healthy.catalogue import IDLE, KINDS, Turn, start_idle_programs
from lab.packages import CACHE
from lab.scoreboard import HEALTHY_HEADING, PAGE, table, with_healthy_section
from stallwatch import Client
from support.stage import Stage, clean_up_on_sigterm, has_ebpf

STARTS = {name: start for programs in KINDS.values() for name, start in programs.items()}
# Each program runs once with no client and once with one, since a client changes the length of a tick.
TURN_S = 120 * 60 // (2 * len(STARTS))
FOLDER = CACHE / "healthy-run"


@dataclass
class Result:
    program: str
    seconds: float = 0.0
    alarms: list[str] = field(default_factory=list)
    error: str | None = None
    daemon_mib: float = 0.0


def alarms_in(log, earlier):
    """Returns each stall or risk that is not in the `earlier` log once, in its last words."""
    lines = re.findall(r"\bopen ((?:stall|risk) \S+) (\[\w+\])(.*)", log.removeprefix(earlier))
    return list({name: case + summary for case, name, summary in lines if name not in earlier}.values())


def play(stage, daemon, name, watched, seconds, seed):
    result, began, earlier = Result(name), time.monotonic(), daemon.log.read_text()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder, Stage(Path(folder)) as own:
        if watched:
            own.watch("--socket", stage.socket)
        turn = Turn(own, seconds, seed)
        if status := STARTS[name](turn).wait():
            kept = shutil.copy(turn.log, FOLDER / f"{name}-{seed}.log")
            result.error = f"exit status {status}; its output is in {kept}"
    # A verdict on how the program ended belongs to its turn.
    with Client(stage.socket) as client:
        client.check(3)
    result.alarms = alarms_in(daemon.log.read_text(), earlier)
    result.seconds, result.daemon_mib = time.monotonic() - began, psutil.Process(daemon.pid).memory_info().rss / 2**20
    return result


def section(results, seed):
    """Returns the part of docs/accuracy.md on this run."""
    rows = []
    for kind, programs in KINDS.items():
        own = [one for one in results if one.program in programs]
        minutes = round(sum(one.seconds for one in own) / 60)
        rows.append((kind, ", ".join(programs), minutes, sum(len(one.alarms) for one in own)))
    alarms = [f"- {one.program}: {alarm}\n" for one in results for alarm in one.alarms]
    return (
        f"{HEALTHY_HEADING}\n\n"
        f"`make healthy` runs one daemon with its default config over real programs, on two CPUs with no GPU.\n"
        f"The daemon is told nothing. Each program runs twice, once with a client connected, and seed {seed} draws\n"
        f"their order and sizes. {IDLE} stay idle throughout.\n"
        f"In {sum(row[2] for row in rows)} minutes, **{len(alarms)}** stalls or risks opened.\n\n"
        + table(("kind", "programs", "minutes", "stalls and risks"), rows)
        + "\n" * bool(alarms)
        + "".join(alarms)
    )


def main():
    parser = argparse.ArgumentParser(prog="make healthy ARGS=", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"run only these, once, of: {', '.join(STARTS)}")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="by default a new one")
    parser.add_argument("--seconds", type=int, default=TURN_S, help="of each turn")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in STARTS]:
        parser.error(f"no such program: {', '.join(unknown)}")
    if not has_ebpf():
        parser.error("it needs root and eBPF")
    dice, results = random.Random(options.seed), []
    turns = [(name, watched) for name in STARTS for watched in (False, True)]
    dice.shuffle(turns)
    turns = [(name, dice.random() < 0.5) for name in options.names] or turns
    shutil.rmtree(FOLDER, ignore_errors=True)
    (FOLDER / "idle").mkdir(parents=True)
    print(f"seed {options.seed}; the daemon's log and history stay in {FOLDER}", flush=True)
    with Stage(FOLDER) as stage, Stage(FOLDER / "idle") as idle:
        daemon = stage.daemon()
        start_idle_programs(Turn(idle, 0, options.seed))
        for name, watched in turns:
            results.append(result := play(stage, daemon, name, watched, options.seconds, dice.randrange(10**6)))
            said = (result.error or "") + "".join(f"\n  {alarm}" for alarm in result.alarms) or "quiet"
            print(f"{name}{', watched' * watched} ({result.daemon_mib:.1f} MiB): {said}", flush=True)
    if any(one.error for one in results):
        return "A program failed, so the run does not count."
    if not options.names and options.seconds >= TURN_S:
        PAGE.write_text(with_healthy_section(PAGE.read_text(), section(results, options.seed)))
    return "A healthy program got a stall or risk." if any(one.alarms for one in results) else None


clean_up_on_sigterm()
sys.exit(main())
