"""A seeded SIMULATION of a cluster's queue under several placement rules. Nothing here is measured on hardware.

Every rule gets the same jobs in the same order, and may start any of the first few in the queue.
GPU time is stranded while it idles although waiting jobs ask for it, and while it stalls on what was handed out twice.
"""

import argparse
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from multiprocessing import Pool
from statistics import fmean

from stallwatch.analyzers.cluster import packing
from stallwatch.analyzers.cluster.placement import futures_of
from stallwatch.schema.resources import Amounts

NODES, JOBS, LOOK_AHEAD, LOAD, REBUILDING = 24, 2000, 8, 0.9, 0.125
FIVE = ("gpus", "cpu", "ram", "hbm", "net")
"""Jobs take whole GPUs, so those stand for SM."""
NODE = {"gpus": 8.0, "cpu": 128.0, "ram": 1024.0, "hbm": 640.0, "net": 100.0}
IO_CORES = 5.0
"""For each GB/s of storage."""
STORAGE = {"storage is the limit": 6.0, "storage is plentiful": 60.0}
# Their share of the jobs, their sizes, their mean hours, and their needs for each GPU.
KINDS = (
    (0.25, (2, 4, 8), 4.0, {"cpu": 10, "ram": 80, "hbm": 70, "net": 9, "storage": 0.1, "io_cpu": 0.5}),  # language
    (0.25, (1, 2), 3.0, {"cpu": 16, "ram": 100, "hbm": 40, "net": 3, "storage": 1.4, "io_cpu": 3}),  # vision
    (0.25, (1,), 2.0, {"cpu": 8, "ram": 150, "hbm": 60, "net": 1, "storage": 1.8, "io_cpu": 4}),  # retrieval
    (0.25, (1, 2), 2.0, {"cpu": 5, "ram": 40, "hbm": 60, "net": 1, "storage": 0.05, "io_cpu": 0.3}),  # serving
)


@dataclass
class Job:
    arrives_h: float
    left_h: float
    need: Amounts


@dataclass
class Node:
    capacity: Amounts
    free: Amounts
    jobs: list[Job] = field(default_factory=list)

    @property
    def pace(self) -> float:
        """Its jobs share what is overbooked in proportion."""
        return min(
            1.0,
            *(whole / (whole - self.free[name]) for name, whole in self.capacity.items() if self.free[name] < 0),
            1.0,
        )


Rule = Callable[[Sequence[Node], Amounts], Node | None]


def fitting(nodes: Sequence[Node], need: Amounts) -> list[Node]:
    return [node for node in nodes if not packing.shortfalls(node.free, need)]


def first_fit(nodes: Sequence[Node], need: Amounts) -> Node | None:
    return next(iter(fitting(nodes, need)), None)


def best_fit(nodes: Sequence[Node], need: Amounts) -> Node | None:
    def left(node: Node) -> float:
        return sum((node.free[name] - need[name]) / whole for name, whole in node.capacity.items())

    return min(fitting(nodes, need), key=left, default=None)


def residual(fits_in: Sequence[str] | None, scores_in: Sequence[str] | None) -> Rule:
    """The rule of `place`, with its sight cut down to some dimensions; None is all."""

    def cut(amounts: Amounts, names: Sequence[str] | None) -> Amounts:
        return {name: amounts[name] for name in names} if names else amounts

    def rule(nodes: Sequence[Node], need: Amounts) -> Node | None:
        if len(found := fitting(nodes, cut(need, fits_in))) < 2:
            return next(iter(found), None)
        running = [job.need for node in nodes for job in node.jobs]
        futures = futures_of([cut(one, scores_in) for one in (need, *running)], {}, "gpus")
        return min(found, key=lambda node: packing.cost(cut(node.free, scores_in), need, futures, "gpus"))

    return rule


RULES: dict[str, Rule] = {
    "place": residual(None, None),
    "first-fit": first_fit,
    "best-fit": best_fit,
    "five dimensions": residual(FIVE, FIVE),
    "five, refusing by seven": residual(None, FIVE),
}


def workload(seed: int) -> list[Job]:
    chance, now, jobs = random.Random(seed), 0.0, []
    gpu_hours = sum(share * fmean(sizes) * hours for share, sizes, hours, _ in KINDS)
    for _, sizes, hours, each in chance.choices(KINDS, [kind[0] for kind in KINDS], k=JOBS):
        now, gpus = now + chance.expovariate(LOAD * NODES * NODE["gpus"] / gpu_hours), chance.choice(sizes)
        need = {
            name: min(NODE.get(name, 60), gpus * amount * chance.uniform(0.8, 1.15)) for name, amount in each.items()
        }
        jobs.append(Job(now, hours * chance.lognormvariate(-0.125, 0.5), need | {"gpus": gpus}))
    return jobs


def simulate(rule: str, storage: float, seed: int) -> tuple[float, float]:
    """Returns the stranded GPU-hours, and a job's mean hours from arrival to end."""
    nodes, chance = [], random.Random(-seed)
    rebuilding = chance.sample(range(NODES), round(REBUILDING * NODES))
    for number in range(NODES):
        part = 0.5 if number in rebuilding else 1.0
        capacity = NODE | {"storage": part * storage, "io_cpu": part * storage * IO_CORES}
        nodes.append(Node(capacity, dict(capacity)))
    coming, queue, now, stranded, spent = workload(seed)[::-1], list[Job](), 0.0, 0.0, 0.0
    while coming or queue or any(node.jobs for node in nodes):
        busy = [(node, node.pace) for node in nodes if node.jobs]
        ends = [job.left_h / pace for node, pace in busy for job in node.jobs]
        step = min(ends + [job.arrives_h - now for job in coming[-1:]])
        idle = sum(node.free["gpus"] for node in nodes)
        stranded += step * min(idle, sum(job.need["gpus"] for job in queue))
        now += step
        for node, pace in busy:
            stranded += step * (1 - pace) * (NODE["gpus"] - node.free["gpus"])
            for job in list(node.jobs):
                job.left_h -= step * pace
                if job.left_h < 1e-9:
                    node.jobs.remove(job)
                    node.free = {name: amount + job.need[name] for name, amount in node.free.items()}
                    spent += now - job.arrives_h
        if coming and coming[-1].arrives_h <= now + 1e-9:
            queue.append(coming.pop())
        place = 0
        while place < min(LOOK_AHEAD, len(queue)):
            if chosen := RULES[rule](nodes, queue[place].need):
                chosen.jobs.append(job := queue.pop(place))
                chosen.free = {name: amount - job.need[name] for name, amount in chosen.free.items()}
            else:
                place += 1
    return stranded, spent / JOBS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=12)
    parser.add_argument("--first-seed", type=int, default=101)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    print(f"SIMULATED: {NODES} nodes, {JOBS} jobs, seeds {seeds[0]} to {seeds[-1]}")
    for label, storage in STORAGE.items():
        with Pool() as pool:
            results = {name: pool.starmap(simulate, [(name, storage, seed) for seed in seeds]) for name in RULES}
        own = [stranded for stranded, _ in results["place"]]
        print(label)
        for name, runs in results.items():
            theirs = [stranded for stranded, _ in runs]
            wins = sum(mine <= other for mine, other in zip(own, theirs, strict=True))
            print(
                f"  {name:<24}{fmean(theirs):7.0f} GPU-hours stranded, {fmean(hours for _, hours in runs):5.2f} h a"
                f" job; place strands {sum(own) / (sum(theirs) or 1):.2f} of that, and no more in {wins} of"
                f" {len(seeds)} seeds"
            )


if __name__ == "__main__":
    main()
