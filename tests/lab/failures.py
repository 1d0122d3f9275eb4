"""Plays hangs, crashes and their look-alikes on real jobs, several at once, which one daemon has to find by itself."""

import os
import random
import re
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from unittest import SkipTest

from msgspec import Struct

from stallwatch import Client
from support.command import answer, wait_for
from support.launchers import launch
from support.stage import Stage

SCRIPT = Path(__file__).parent.parent / "support/failing_job.py"
HANG, ALONE, CRASH = CASES = "collective-hang", "job-hang", "rank-crash"
LIMITS_S = {HANG: 30.0, ALONE: 30.0, CRASH: 5.0}
RANKS = 3


def ranks_of(job):
    """Returns the PID of each rank, by its number."""
    pids = sorted(map(int, (job.cgroup.folder / "cgroup.procs").read_text().split()), reverse=True)
    found = ((re.search(rb"\0RANK=(\d+)", Path(f"/proc/{pid}/environ").read_bytes()), pid) for pid in pids)
    return {int(number[1]): pid for number, pid in found if number}


def sends(number, to):
    """Signals the drawn `rank`, the `launcher`, or `all` of the job."""

    def act(_stage, job, rank):
        pids = {"rank": [ranks_of(job)[rank]], "launcher": [job.process.pid]}
        for pid in pids.get(to) or [job.process.pid, *ranks_of(job).values()]:
            os.kill(pid, number)

    return act


def freezes(stage, job, _rank):
    cgroup, pids = stage.cgroup("freezer"), ranks_of(job).values()  # a frozen launcher could not be ended
    for pid in pids:
        (cgroup.folder / "cgroup.procs").write_text(str(pid))
    file, on, off = ("cgroup.freeze", "1", "0") if cgroup.v2 else ("freezer.state", "FROZEN", "THAWED")
    (cgroup.folder / file).write_text(on)
    stage.callback(cgroup.kill)
    stage.callback((cgroup.folder / file).write_text, off)


def small_cgroup(stage):
    cgroup = stage.cgroup("memory")
    cgroup.limit_memory(128)
    return cgroup.folder


def dead_mount(stage):
    """Returns a file on a FUSE mount whose server has stopped."""
    (mount := stage.public / "data").mkdir()
    stage.panel.server_s = 0
    server = stage.workload("serve", "fuse", stage.panel_path, mount, name="slowfs")
    stage.callback(subprocess.run, ["umount", "--lazy", mount], check=True)
    server.send_signal(signal.SIGSTOP)
    return mount / "manifest"


def slow_disk(stage):
    """Returns a folder for core dumps. Its link `cgroup` leads to a cgroup that may write only slowly there."""
    if re.search("[|/@]", Path("/proc/sys/kernel/core_pattern").read_text()):
        raise SkipTest("kernel.core_pattern sends core dumps out of the job's folder")
    device, cgroup = stage.loop_device(mib=2048), stage.cgroup("io")
    (mount := stage.public / device.name).mkdir()
    subprocess.run(["mkfs.ext4", "-qF", device], check=True)
    subprocess.run(["mount", "-o", "sync", device, mount], check=True)
    stage.callback(subprocess.run, ["umount", "--lazy", mount], check=True)
    stage.callback(cgroup.kill)
    cgroup.limit_io(device, "wbps", 4 << 20)
    (mount / "cgroup").symlink_to(cgroup.folder)
    return mount


@dataclass(frozen=True)
class Play:
    case: str | None = None
    words: tuple[str, ...] = ()
    """What the verdict's summary has to hold."""
    function: str | None = None
    """The script's play, if it has another name."""
    act: Callable | None = None
    """What is done to the job from outside."""
    launcher: str = "torchrun-3"
    options: dict = field(default_factory=dict)
    path: Callable | None = None
    rank: int | None = None
    trains_first: bool = True
    watch_s: float = 35.0
    """For how long a look-alike is watched."""
    takes_s: float = 0.0
    """How long after it begins the fault itself comes."""


def outside(case, words, act, **more):
    return Play(case, words, "nothing", act, **more)


BATCHES = {
    "hangs": {
        "deadlock": Play(HANG, ("waits for a lock in deadlock", "its thread prefetch", "all-reduce")),
        "stopped": outside(HANG, ("stopped by a signal",), sends(signal.SIGSTOP, "rank")),
        "wrong-collective": Play(HANG, ("barrier", "wrong_collective")),
        "wrong-group": Play(HANG, ("wrong_group",)),
        "endless-poll": Play(HANG, ("sleeps in endless_poll",)),
        "held-gil": Play(HANG, ("waits for the GIL", "keep_the_gil")),
        "stuck-worker": Play(HANG, ("DataLoader", "waits for a lock in decode")),
        "endless-loop": Play(HANG, ("runs in a loop in endless_loop",)),
    },
    "waits": {
        "dead-producer": Play(HANG, ("waits on a queue in dead_producer", "has died")),
        "hung-file": Play(HANG, ("/manifest on the mount", "hung_file"), path=dead_mount),
        "silent-peer": Play(HANG, ("127.0.0.1:4455", "silent_peer")),
        "file-lock": Play(HANG, ("a lock on the file", "file_lock")),
        "stuck-child": Play(HANG, ("stuck_child", "sleep")),
        "alone": Play(ALONE, ("waits for a lock in deadlock",), "deadlock", launcher="python", rank=0),
        "cannot-exit": Play(ALONE, ("cannot exit", "upload_logs waits on a queue"), launcher="python", rank=0),
        "never-joins": Play(HANG, ("rendezvous", "never_joins"), trains_first=False),
    },
    "crashes": {
        # Its peers may exit before it has, and torchrun then ends it.
        "exception": Play(CRASH, ("status 1|left its process group, and was then ended by its launcher",)),
        "segfault": Play(CRASH, ("SIGSEGV",)),
        "abort": Play(CRASH, ("SIGABRT",)),
        "killed": outside(CRASH, ("SIGKILL from python",), sends(signal.SIGKILL, "rank")),
        "terminated": outside(CRASH, ("SIGTERM from python",), sends(signal.SIGTERM, "rank")),
        "out-of-memory": Play(CRASH, ("OOM killer",), path=small_cgroup),
        "worker-out-of-memory": Play(CRASH, ("DataLoader worker", "OOM killer"), path=small_cgroup),
        "early-exit": Play(CRASH, ("status 0",)),
        "times-out": Play(CRASH, ("gave up", "deadlock"), "deadlock", options={"timeout": 12}, takes_s=12),
        "restarts": Play(CRASH, ("SIGSEGV",), "segfault", launcher="elastic"),
    },
    "dumps": {
        "dumps-core": Play(CRASH, ("SIGSEGV", "still writing its core dump"), path=slow_disk),
        "dumps-core-alone": Play(CRASH, ("core dump",), "dumps_core", launcher="python", rank=0, path=slow_disk),
        "worker-dumps-core": Play(HANG, ("DataLoader", "has crashed, and is writing its core dump"), path=slow_disk),
    },
    "pauses": {
        "checkpoint": Play(function="write_shards", rank=0, options={"seconds": 90}, watch_s=95),
        "upload": Play(rank=0, watch_s=45),
        "evaluation": Play(function="score", rank=0, watch_s=45),
        "long-step": Play(watch_s=45),
        "one-sleep": Play(watch_s=45),
        "download": Play(watch_s=45),
        "compiles": Play(options={"seconds": 60}, trains_first=False, watch_s=70),
    },
    "rests": {
        "suspended": outside(None, (), sends(signal.SIGSTOP, "all")),
        "frozen": outside(None, (), freezes),
        "prompt": Play(launcher="python", rank=0),
        "notebook": Play(function="serve", launcher="python", rank=0),
        "debugger": Play(launcher="python", rank=0),
        "idle-server": Play(trains_first=False),
    },
    "ends": {
        "finishes": Play(trains_first=False, watch_s=8),
        "ctrl-c": outside(None, (), sends(signal.SIGINT, "launcher"), watch_s=8),
        "time-limit": outside(None, (), sends(signal.SIGTERM, "launcher"), watch_s=8),
        "cancelled": outside(None, (), sends(signal.SIGTERM, "all"), watch_s=8),
        "all-killed": outside(None, (), sends(signal.SIGKILL, "all"), watch_s=8),
    },
}
PLAYS = {name: play for batch in BATCHES.values() for name, play in batch.items()}


class Result(Struct):
    rank: int
    seconds: float | None = None
    """From the fault to its verdict."""
    verdicts: list[tuple[str, list[int], str]] = []
    """The case, the ranks and the summary of each hang and crash that the history has for the job."""
    others: list[str] = []
    """The cases of its other stalls and risks."""


def wrong(name, result, *, timed=True):
    play = PLAYS[name]
    if not play.case:
        return [f"raised {case}: {summary}" for case, _, summary in result.verdicts]
    if [(case, ranks) for case, ranks, _ in result.verdicts] != [(play.case, [result.rank])]:
        return [f"rank {result.rank} was at fault, and it said {result.verdicts}"]
    said = result.verdicts[0][2]
    lacking = [f"no '{words}' in: {said}" for words in play.words if not any(one in said for one in words.split("|"))]
    return lacking + [f"took {result.seconds} s"] * (timed and result.seconds > LIMITS_S[play.case])


class _Job:
    def __init__(self, stage, name, seed):
        self.stage, self.play = stage, (play := PLAYS[name])
        self.result = Result(random.Random(f"{seed} {name}").randrange(RANKS) if play.rank is None else play.rank)
        options = {"play": play.function or name.replace("-", "_"), "rank": self.result.rank, **play.options}
        options |= {"path": play.path(stage)} if play.path else {}
        self.launched = launch(stage, play.launcher, script=SCRIPT, **options)
        self.id, self._acted = f"pid:{self.launched.process.pid}", None

    def begin(self):
        if self.play.act:
            self._acted = time.time()
            self.play.act(self.stage, self.launched, self.result.rank)
        else:
            Path(f"{self.launched.panel_path}.go").touch()

    @property
    def age_s(self):
        """The time since its fault, which is 0 until then."""
        note = Path(f"{self.launched.panel_path}.began")
        began = self._acted or (note.exists() and float((note.read_text() or "0").split()[0]))
        return time.time() - began - self.play.takes_s if began else 0.0

    def is_done(self, log):
        if not self.play.case:
            return self.age_s > self.play.watch_s
        if self.result.seconds is None and re.search(rf"open \w+ {self.play.case} .*ob {self.id[4:]}\b", log):
            self.result.seconds = round(self.age_s, 1)
        return self.result.seconds is not None or self.age_s > LIMITS_S[self.play.case] + 15


def _wait(jobs, daemon):
    while not all([job.is_done(daemon.log.read_text()) for job in jobs]):  # noqa: C419 - each has to look
        time.sleep(0.1)


def measure(names, seed, *, watched=False):
    """Returns the result of each play. Jobs start one by one, and crash so too, since that takes the CPUs."""
    with tempfile.TemporaryDirectory(prefix="stallwatch-lab-") as folder, Stage(Path(folder)) as stage:
        daemon, jobs = stage.daemon(), {}
        for name in sorted(names, key=lambda name: not PLAYS[name].trains_first):
            job = jobs[name] = _Job(stage, name, seed)
            if job.play.trains_first:
                job.launched.wait_for_steps(3)
        trained = [job for job in jobs.values() if job.play.trains_first]
        with Client(stage.socket) as client:

            def have_steps():
                return {one.id for one in client.check().signals.jobs if one.steps} >= {job.id for job in trained}

            wait_for(have_steps, daemon.log.read_text, 0.5)
        with Client(stage.socket) if watched else nullcontext():
            for job in trained:
                job.begin()
                _wait([job] if job.play.case == CRASH else [], daemon)
            _wait(list(jobs.values()), daemon)
        verdicts = answer("check", "--since", "20m", "--socket", stage.socket)["verdicts"]
        for job in jobs.values():
            own = [one for one in verdicts if one["job"] == job.id and one["kind"] != "note"]
            job.result.verdicts = [(one["case"], one["ranks"], one["summary"]) for one in own if one["case"] in CASES]
            job.result.others = [one["case"] for one in own if one["case"] not in CASES]
        assert "Traceback" not in daemon.log.read_text(), daemon.log.read_text()
        return {name: job.result for name, job in jobs.items()}
