"""Runs the probes and the cases on copied `/proc` and `/sys` trees."""

import os
from collections.abc import Sequence
from statistics import median

from stallwatch.analyzers.engine import Engine
from stallwatch.analyzers.review import Review
from stallwatch.config import Config
from stallwatch.daemon.slot import Slot
from stallwatch.errors import StallwatchError
from stallwatch.probes import identity
from stallwatch.probes.files.procstat import parse_cpu_ticks
from stallwatch.probes.host import Tree
from stallwatch.probes.jobs.proc_threads import TICKS_PER_S
from stallwatch.probes.jobs.targets import resolve_targets
from stallwatch.probes.probe import Context
from stallwatch.probes.registry import PROBES
from stallwatch.samples import Frame
from stallwatch.verdicts import Answer


def _open_tree(root: str) -> Tree:
    tree = Tree(root)
    if not os.path.isdir(root):
        raise StallwatchError(
            f"{root}: {'not a folder; unpack it first' if os.path.exists(root) else 'no such folder'}"
        )
    if not (tree.names("/proc") or tree.names("/sys")):
        raise StallwatchError(f"{root}: holds no proc or sys folder that can be read")
    return tree


def _uptime_s(tree: Tree) -> float | None:
    whole, _, fraction = (tree.text("/proc/uptime") or "").partition(" ")[0].partition(".")
    return float(f"{whole}.{fraction}") if f"{whole}{fraction}".isdecimal() and len(whole) < 12 else None


def _seconds_between(earlier: Tree, later: Tree) -> float | None:
    if len({identity.boot_id(earlier), identity.boot_id(later)} - {None}) > 1:
        raise StallwatchError(f"{earlier.root} and {later.root} are not of the same boot, so they cannot be compared")
    first, second = _uptime_s(earlier), _uptime_s(later)
    seconds = second - first if first is not None and second is not None else 0.0
    if not seconds:
        before, after = (parse_cpu_ticks(tree.text("/proc/stat") or "") for tree in (earlier, later))
        seconds = (
            median([after[cpu].total - before[cpu].total for cpu in before.keys() & after.keys()] or [0]) / TICKS_PER_S
        )
    if seconds < 0:
        raise StallwatchError(f"{later.root} was taken before {earlier.root}; give the snapshots in their order")
    return seconds or None


def _taken_at(tree: Tree) -> float:
    booted, uptime_s = tree.table("/proc/stat").get("btime"), _uptime_s(tree)
    return booted + uptime_s if booted and uptime_s and booted + uptime_s < 1e11 else os.stat(tree.root).st_mtime


def check_trees(
    roots: Sequence[str],
    config: Config,
    pids: Sequence[int] = (),
    cgroups: Sequence[str] = (),
    apart_s: float | None = None,
) -> Answer:
    """`apart_s` is the time between snapshots that do not show it themselves."""
    trees = [_open_tree(root) for root in roots]
    targets = resolve_targets(trees[-1], pids, cgroups)
    context = Context(trees[0], config, targets, find_jobs=not targets)
    slots = [Slot(kind, context) for kind in PROBES]
    name = identity.host_name(trees[-1]) or os.path.basename(trees[-1].root)
    engine = Engine(config, name, snapshots=True)
    review, clock = Review(), 0.0
    for index, tree in enumerate(trees):
        seconds = (_seconds_between(trees[index - 1], tree) or apart_s) if index else None
        context.host, clock = tree, clock + (seconds or 1.0)
        samples = tuple(filter(None, (slot.run(clock, timed=bool(seconds)) for slot in slots)))
        frame = Frame(time=_taken_at(tree), clock=clock, samples=samples, boot_id=identity.boot_id(tree))
        if index or len(trees) == 1:
            engine.step(frame)
            review.note(engine)
        else:  # the first of several is only what the second is compared with
            engine.window.add(frame)
    return review.answer(engine, identity.configuration(trees[-1]), 0)
