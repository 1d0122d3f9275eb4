"""A server's baseline over a restart of the daemon."""

import pytest
from msgspec.structs import replace

from stallwatch.daemon.server_baselines import ServerBaselines
from stallwatch.samples.requests import Requests
from support.command import wait_for
from support.history import Recorder
from support.samples import frame, job, rank
from support.simulated_servers import JOB, Queue

SERVER = job(rank(running=0.0), serves=True)


@pytest.mark.parametrize(
    ("boot", "port", "pause_s", "is_kept"),
    [("first", 8000, 5, True), ("second", 8000, 5, False), ("first", 8001, 5, False), ("first", 8000, 4000, False)],
)
def test_a_slow_server_is_still_compared_with_its_baseline(tmp_path, boot, port, pause_s, is_kept):
    queue, ports = Queue(0.02, clients=2), (8000,)

    def requests():
        return Requests(jobs=(replace(queue.tick(), ports=ports),))

    with Recorder(tmp_path / "store") as before:
        before.play(25, SERVER, requests)
        queue.service_s = 0.05
        before.play(22, SERVER, requests)
        assert [verdict.case for verdict in before.engine.open_verdicts()] == ["request-latency"]
    ports = (port,)
    with Recorder(tmp_path / "store", second=before.second + pause_s, boot=boot) as after:
        baselines = ServerBaselines(after.store)
        after.play(1, SERVER, requests)
        now = replace(frame(after.second), boot_id=boot)
        baselines.update(after.engine, now)
        wait_for(lambda: not baselines._reading or baselines._reading.done())
        baselines.update(after.engine, now)
        after.play(22, SERVER, requests)
        assert after.engine.baselines()[JOB].p50_s == pytest.approx(0.04 if is_kept else 0.1, rel=0.05)
        assert bool(after.engine.open_verdicts()) == is_kept


@pytest.mark.parametrize("watched_s", [0, 25])
def test_the_next_server_of_a_job_does_not_get_the_baseline_of_the_last(tmp_path, watched_s):
    queue, successor = Queue(0.02, clients=2), job(rank(71, running=0.0), serves=True)

    def requests():
        return Requests(jobs=(replace(queue.tick(), ports=(8000,)),))

    with Recorder(tmp_path / "store") as before:
        before.play(25, SERVER, requests)
        before.play(3, job(rank(running=0.0)), Requests())
        queue.service_s = 0.05
        before.play(watched_s, successor, requests)
    with Recorder(tmp_path / "store", second=before.second + 5) as after:
        baselines = ServerBaselines(after.store)
        after.play(1, successor, requests)
        now = replace(frame(after.second), boot_id="first")
        baselines.update(after.engine, now)
        wait_for(lambda: not baselines._reading or baselines._reading.done())
        baselines.update(after.engine, now)
        assert (JOB in after.engine.baselines()) == bool(watched_s)
        after.play(22, successor, requests)
        assert after.engine.baselines()[JOB].p50_s == pytest.approx(0.1, rel=0.05)
        assert not after.engine.open_verdicts()
