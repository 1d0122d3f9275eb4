"""Sums sampled stacks, and folds them into the lines of a flame graph."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from stallwatch.samples import Jobs, Profile, Spied, Stack
from stallwatch.samples.records import Sample

Folded = Mapping[str, int]
"""`process;Python frames;[library] symbol;kernel frames` to microseconds, so that different rates add up.

That of a text file may be larger than memory: iterate over its items, and do not copy it.
"""

MAX_COUNTED, MAX_COUNTED_CHARS = 10_000, 1000
MICROSECONDS = "microseconds"
COLLECTING = "[garbage collection]"
NO_WAITS = "waits are traced only with eBPF, as root, on a kernel with BTF"


def line_of(stack: Stack) -> str:
    """Returns a stack as one folded line, outermost frame first."""
    native = [f"[{stack.library or 'user'}]"] if stack.library or not (stack.frames or stack.python) else []
    native = [f"{native[0]} {stack.symbol}"] if stack.symbol else native
    frames = (stack.name, *stack.python, *native, *stack.frames)
    line = ";".join(frames)
    return line if line.count(";") < len(frames) else ";".join(frame.replace(";", ":") for frame in frames)


def weighted_stacks(samples: Iterable[Sample], off_cpu: bool) -> Iterator[tuple[Sequence[Stack], int]]:
    """Yields each sample's stacks, with the microseconds that one count stands for."""
    samples = list(samples)
    # py-spy sees the same time as a profile does, so it counts only where there is none.
    kind = Profile if any(isinstance(sample, Profile) for sample in samples) else Spied
    for sample in samples:
        if off_cpu and isinstance(sample, Jobs):
            yield sample.waiting or (), 1
        elif not off_cpu and isinstance(sample, Profile | Spied) and isinstance(sample, kind):
            yield sample.stacks, round(1e6 / sample.hz)


def sum_stacks(samples: Iterable[Sample], *, off_cpu: bool = False) -> list[Stack]:
    """Merges equal stacks of each process, and counts them in microseconds."""
    sums = defaultdict[tuple[int, str, tuple[str, ...], str | None, str | None, tuple[str, ...]], int](int)
    for stacks, weight_us in weighted_stacks(samples, off_cpu):
        for one in stacks:
            python = (*one.python, COLLECTING) if one.collection else one.python
            sums[one.pid, one.name, one.frames, one.library, one.symbol, python] += one.count * weight_us
    return [
        Stack(pid=pid, tid=0, name=name, frames=frames, library=library, symbol=symbol, python=python, count=us)
        for (pid, name, frames, library, symbol, python), us in sums.items()
    ]


def count_heaviest(weighted: Iterable[tuple[str, int]]) -> tuple[Counter[str], int]:
    """Sums weights by name in bounded memory, and returns the sums and the total of all weights.

    Up to twice `MAX_COUNTED` names, the sums are exact. Past that, each is short by at most the total over
    `MAX_COUNTED` (the Misra-Gries summary).
    """
    sums, total = Counter[str](), 0
    for name, weight in weighted:
        key = name[:MAX_COUNTED_CHARS]
        sums[key], total = sums.get(key, 0) + weight, total + weight
        if len(sums) > 2 * MAX_COUNTED:
            cut = sorted(sums.values())[-MAX_COUNTED]
            sums = Counter({name: summed - cut for name, summed in sums.items() if summed > cut})
    return sums, total


def pids_of(wanted: Iterable[str]) -> set[int]:
    """Returns the PIDs in the job ids of the form `pid:N`."""
    return {int(job[4:]) for job in wanted if job.startswith("pid:") and job[4:].isdecimal() and len(job) < 16}


def fold_jobs(samples: Collection[Sample], wanted: Collection[str], *, off_cpu: bool = False) -> dict[str, int]:
    """Folds the stacks of the processes in the `wanted` jobs, or of all processes if none is wanted.

    An id `pid:N` also picks that process if it was no job.
    """
    jobs = (job for sample in samples if isinstance(sample, Jobs) for job in sample.jobs if job.id in wanted)
    pids = {pid for job in jobs for pid in job.pids} | pids_of(wanted)
    folded: Counter[str] = Counter()
    for stack in sum_stacks(samples, off_cpu=off_cpu):
        if not wanted or stack.pid in pids:
            folded[line_of(stack)] += stack.count
    return dict(folded)
