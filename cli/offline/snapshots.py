"""Runs the probes and the cases on copied `/proc` and `/sys` trees."""

import os
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import median

from stallwatch.analyzers.answer.builder import AnswerBuilder
from stallwatch.analyzers.engine.engine import Engine
from stallwatch.config import Config
from stallwatch.daemon.sampling.probe_runner import ProbeRunner
from stallwatch.errors import StallwatchError, reason
from stallwatch.probes.files.procfs.procstat import parse_cpu_ticks
from stallwatch.probes.host import Tree
from stallwatch.probes.jobs.accounting.proc_threads import TICKS_PER_S
from stallwatch.probes.probe import Context
from stallwatch.probes.processes.targets import Target, resolve_targets
from stallwatch.probes.registry import PROBES
from stallwatch.probes.system import identity
from stallwatch.samples import Frame
from stallwatch.schema.verdicts import Answer


def _open_tree(root: str) -> Tree:
    tree = Tree(root)
    try:
        os.scandir(root).close()
    except OSError as error:
        causes = {
            FileNotFoundError: "no such folder",
            NotADirectoryError: "not a folder; unpack it, or give it to analyze",
        }
        raise StallwatchError(f"{root}: {causes.get(type(error), reason(error))}") from None
    if not (tree.names("/proc") or tree.names("/sys")):
        raise StallwatchError(f"{root}: holds no proc or sys folder that can be read")
    return tree


def _uptime_s(tree: Tree) -> float | None:
    whole, _, fraction = (tree.text("/proc/uptime") or "").partition(" ")[0].partition(".")
    return float(f"{whole}.{fraction}") if f"{whole}{fraction}".isdecimal() and len(whole) < 12 else None


def _seconds_between(earlier: Tree, later: Tree) -> float | None:
    if len({identity.boot_id(earlier), identity.boot_id(later)} - {None}) > 1:
        raise StallwatchError(f"{earlier.name} and {later.name} are not of the same boot, so they cannot be compared")
    first, second = _uptime_s(earlier), _uptime_s(later)
    seconds = second - first if first is not None and second is not None else 0.0
    if not seconds:
        before, after = (parse_cpu_ticks(tree.text("/proc/stat") or "") for tree in (earlier, later))
        seconds = (
            median([after[cpu].total - before[cpu].total for cpu in before.keys() & after.keys()] or [0]) / TICKS_PER_S
        )
    if seconds < 0:
        raise StallwatchError(f"{later.name} was taken before {earlier.name}; give the snapshots in their order")
    return seconds or None


def _taken_at(tree: Tree) -> float:
    booted, uptime_s = tree.table("/proc/stat").get("btime"), _uptime_s(tree)
    if booted and uptime_s and booted + uptime_s < 1e11:
        return booted + uptime_s
    return os.stat(tree.root).st_mtime if tree.root else time.time()


def by_boot(trees: Iterable[Tree]) -> list[list[Tree]]:
    """Groups trees by boot, each group oldest first. A tree that does not show its boot is a group of its own."""
    series: defaultdict[object, list[Tree]] = defaultdict(list)
    for tree in trees:
        boot = identity.boot_id(tree) or tree.table("/proc/stat").get("btime")
        series[(identity.host_name(tree), boot) if boot else id(tree)].append(tree)

    def age(tree: Tree) -> tuple[float, int]:
        return _uptime_s(tree) or 0.0, sum(one.total for one in parse_cpu_ticks(tree.text("/proc/stat") or "").values())

    return [sorted(same, key=age) for same in series.values()]


def read_trees(
    trees: Sequence[Tree], config: Config, targets: tuple[Target, ...] = (), apart_s: float | None = None
) -> list[Frame]:
    """Returns one frame for each tree. `apart_s` is the time between snapshots that do not show it themselves."""
    context = Context(trees[0], config, targets, find_jobs=not targets)
    runners, frames, clock = [ProbeRunner(kind, context) for kind in PROBES], [], 0.0
    for index, tree in enumerate(trees):
        seconds = (_seconds_between(trees[index - 1], tree) or apart_s) if index else None
        context.host, clock = tree, clock + (seconds or 1.0)
        samples = tuple(filter(None, (runner.run(clock, timed=bool(seconds)) for runner in runners)))
        frames.append(Frame(time=_taken_at(tree), clock=clock, samples=samples, boot_id=identity.boot_id(tree)))
    return frames


def judge_frames(frames: Sequence[Frame], config: Config, name: str, configuration: Mapping[str, str]) -> Answer:
    engine, builder = Engine(config, name, snapshots=True), AnswerBuilder()
    for index, frame in enumerate(frames):
        if index or len(frames) == 1:
            engine.step(frame)
            builder.add(engine)
        else:  # the first of several is only what the second is compared with
            engine.window.add(frame)
    return builder.answer(engine, configuration, 0)


def check_trees(
    roots: Sequence[str],
    config: Config,
    pids: Sequence[int] = (),
    cgroups: Sequence[str] = (),
    apart_s: float | None = None,
) -> Answer:
    trees = [_open_tree(root) for root in roots]
    frames = read_trees(trees, config, resolve_targets(trees[-1], pids, cgroups), apart_s)
    name = identity.host_name(trees[-1]) or os.path.basename(trees[-1].root)
    return judge_frames(frames, config, name, identity.configuration(trees[-1]))
