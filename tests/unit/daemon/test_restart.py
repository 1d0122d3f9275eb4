"""What users rely on outlasts a restart of the daemon: a Slurm job's account, and a pause."""

import shutil
import sqlite3
import time

import pytest
from msgspec.structs import replace

from stallwatch import Client, StallwatchError
from stallwatch.config import Config, PriceConfig
from stallwatch.daemon.history import past_jobs
from stallwatch.daemon.history.controls import Pause
from stallwatch.daemon.history.storefile import pack, unpack
from stallwatch.daemon.node import Node
from stallwatch.daemon.service import embedded
from stallwatch.probes.host import Tree
from stallwatch.probes.probe import Context
from stallwatch.samples import Holder, Jobs
from stallwatch.schema.history import Digest
from support.history import Recorder, at
from support.samples import frame, job, rank

CONFIG = Config(price=PriceConfig(gpu_hour=3600))
GPUS = ("0000:18:00.0", "0000:19:00.0")
CALM = job(rank(accelerators=GPUS))
THROTTLED = job(rank(running=0.7, quota=0.3, accelerators=GPUS))
NEIGHBOUR = replace(job(rank(9, running=0.5, quota=0.5)).jobs[0], id="slurm:555", name="secret.py", user="secret")
CROWDED = job(
    rank(running=0.5, cpu_wait=0.5, holders=(Holder(pid=9, name="secret.py", wait_s=0.5),), accelerators=GPUS)
)


def as_the_first_release_wrote_it(path):
    """Its spells name no job, and its jobs' own lost time is not to be trusted."""
    with sqlite3.connect(path) as database:
        for segment, blob in database.execute("SELECT * FROM digests").fetchall():
            digest = unpack(blob, Digest)
            jobs = tuple(replace(one, lost_s=59.0) for one in digest.answer.signals.jobs)
            answer = replace(digest.answer, signals=replace(digest.answer.signals, jobs=jobs))
            spells = tuple(replace(one, job=None, backdated=()) for one in digest.spells)
            older = pack(replace(digest, answer=answer, spells=spells))
            database.execute("UPDATE digests SET digest = ? WHERE segment = ?", (older, segment))
    database.close()


@pytest.mark.parametrize("ending", ["tidy", "crash", "first release"])
def test_a_slurm_account_covers_the_time_before_a_restart(tmp_path, monkeypatch, ending):
    monkeypatch.setattr(past_jobs, "BATCH", 2)
    (before := tmp_path / "before").mkdir()
    with Recorder(before / "stallwatch.db", CONFIG) as recorder:
        recorder.play(100, CALM).play(20, Jobs(jobs=(*CROWDED.jobs, NEIGHBOUR))).play(30, CALM).play(
            50, THROTTLED
        ).ask()
        shutil.copytree(before, crashed := tmp_path / "crashed")
    path = (crashed if ending == "crash" else before) / "stallwatch.db"
    if ending == "first release":
        as_the_first_release_wrote_it(path)

    node = Node(Context(Tree(str(tmp_path)), CONFIG), path, prune=True)
    for second in range(211, 311):
        node.step(frame(second, THROTTLED if second <= 260 else CALM))
    node.accounts.load_history(node.engine).result()
    told = node.accounts.answer(node.engine, "slurm:8812")
    node.close()

    (own,) = told.signals.jobs
    assert (own.watched_s, own.lost_s, own.ledger.quota) == (300, 40, 0.1)
    assert own.lost_money == pytest.approx(80, abs=0.01)
    assert sorted((one.case, one.lost.seconds) for one in told.verdicts) == [("cpu-contention", 10), ("cpu-quota", 30)]
    assert (told.period.since, told.period.until, len(told.period.breaks)) == (at(1), at(310), 1)
    assert "secret" not in str(told) and "slurm:555" not in str(told)


def test_a_job_that_ended_before_the_restart_still_has_its_summary(tmp_path):
    with Recorder(path := tmp_path / "stallwatch.db") as recorder:
        recorder.play(100, THROTTLED).play(100, Jobs())
    context = Context(Tree(str(tmp_path)), Config(interval_s=0.05))
    with embedded(context, path) as service, Client(service.connect()) as client:
        assert client.account("slurm:8812").signals.jobs[0].lost_s == 30
        with pytest.raises(StallwatchError, match="has not been watched"):
            client.account("slurm:1")


def test_a_pause_outlasts_a_restart_and_so_does_its_end(stage):
    def restart_and(act):
        daemon = stage.daemon("--config", stage.config("ebpf = false\ninterval_s = 0.2"))
        with Client(stage.socket) as client:
            (probe,) = (one for one in client.status().probes if one.name == "gpu")
            act(client)
            client.flush()
        stage.stop(daemon)
        return "paused" in (probe.reason or "")

    assert not restart_and(lambda client: client.pause("gpu", 600))
    assert restart_and(lambda client: None)
    assert restart_and(lambda client: client.pause("gpu", 0))
    assert not restart_and(lambda client: None)


@pytest.mark.parametrize(
    ("boot", "passed_s", "end"),
    [("same", 30 * 86400, 1600), ("next", 200, 450), ("next", 700, 0), ("next", -86400, 650)],
)
def test_a_pause_goes_by_the_monotonic_clock_and_after_a_reboot_by_the_date(boot, passed_s, end):
    now = round(time.time())
    pause = Pause(boot="same", until_clock=1600, until_time=now + 600, duration_s=600)
    assert pause.end_on_clock(boot, 50, now + passed_s) == end
