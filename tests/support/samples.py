"""Simulated samples, played through the engine one second at a time."""

from msgspec.structs import replace

from stallwatch.analyzers.answer.builder import AnswerBuilder
from stallwatch.analyzers.engine.engine import Engine
from stallwatch.config import Config
from stallwatch.samples import OWN_THREADS, CpuLoad, Frame, Job, Jobs, Ledger, Loader, Profile, Rank, Stack, Wait

START = 1_790_000_000


def rank(pid=70, running=1.0, cpu_wait=0.0, quota=0.0, disk=0.0, **fields):
    ledger = Ledger(wall_s=1.0, running_s=running, cpu_wait_s=cpu_wait, quota_s=quota, disk_s=disk)
    return Rank(**{"pid": pid, "tid": pid, "name": "python", "ledger": ledger, "cpu": 0, "allowed_cpus": "0"} | fields)


def loader(waited, pid=71, busy=1.0, handovers=10, guessed=False, **fields):
    return Loader(thread=rank(pid, **fields), waited_s=waited, busy_s=busy, handovers=handovers, guessed=guessed)


def fed(*loaders, pid=70, **fields):
    """A rank that runs whenever it does not wait for these."""
    waited = sum(one.waited_s for one in loaders)
    wait = Wait(kind="thread", wait_s=waited, whom=OWN_THREADS)
    return rank(pid, **{"running": 1 - waited, "loaders": loaders, "waits": (wait,)} | fields)


def job(*ranks, waiting=None, **fields):
    one = Job(id="slurm:8812", name="python", origin="named", pids=tuple(r.pid for r in ranks), ranks=ranks, **fields)
    return Jobs(source="sched_switch", jobs=(one,), waiting=waiting)


def profile(*stacks, **fields):
    """Each stack is (count, "outer;inner"), and may have a dict of other fields after that."""
    made = tuple(
        Stack(
            **{
                "pid": 70,
                "tid": 70,
                "name": "python",
                "count": count,
                "frames": tuple(frames.split(";")) if frames else (),
            }
            | dict(*more)
        )
        for count, frames, *more in stacks
    )
    return Profile(hz=99, stacks=made, **fields)


def cpu_load(*busy):
    return CpuLoad(cpus=tuple(range(len(busy))), busy=busy, steal=(0.0,) * len(busy))


def frame(second, *samples, tick_s=None):
    stamped = tuple(replace(sample, clock=float(second), span_s=float(tick_s or 1)) for sample in samples)
    return Frame(time=START + second, clock=float(second), samples=stamped, tick_s=tick_s)


class Player:
    def __init__(self, config=None, earlier=(), second=0):
        self.engine = Engine(config or Config(), "gpu-17", earlier)
        self.second = second
        self.events = []
        self.silences = ()

    def play(self, ticks, *samples, tick_s=None):
        for _ in range(ticks):
            self.second += tick_s or 1
            changes = self.engine.step(frame(self.second, *samples, tick_s=tick_s), self.silences)
            self.events += [(self.second, verdict) for verdict in changes]
        return self

    def answer(self):
        return AnswerBuilder().add(self.engine).answer(self.engine, {}, 5)

    def outcome(self, case):
        """Its one verdict, `ruled out`, `not applicable`, or why it is unchecked."""
        answer = self.answer()
        ends = [verdict for verdict in answer.verdicts if verdict.case == case]
        ends += ["ruled out"] * (case in answer.ruled_out) + ["not applicable"] * (case in answer.not_applicable)
        (end,) = ends + [entry.reason for entry in answer.unchecked if entry.case == case]
        return end


def outcome(case, *samples, seconds=5):
    return Player().play(seconds, *samples).outcome(case)
