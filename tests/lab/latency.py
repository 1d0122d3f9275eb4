"""Changes what real servers are asked, or hangs them, and checks what a daemon with no client says of each.

The plays of a batch run at once, under one daemon that has to find their servers. Most engines sleep in each step,
as for a GPU, so that they do not slow each other down.
"""

import os
import re
import signal
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil

from stallwatch import Client
from support.load import percentile, start_load
from support.model_servers import llama_server, python_server
from support.stage import Stage

LEARN_S, GIVE_UP_S, HANG_S = 35.0, 60.0, 30.0
STEP = {"work": 1, "sleep_ms": 20}


class Play:
    """Gives one play its server, and the verdicts on it."""

    def __init__(self, stage, daemon, turn, started):
        self.stage, self._daemon, self._lines, self._verdicts = stage, daemon, 0, []
        self._turn, self._started = turn, started

    def serve(self, start=python_server, **options):
        """Servers that start at once contend for the CPUs, so they take turns, and the play waits for the last."""
        with self._turn:
            self.server = start(self.stage, **(STEP if start is python_server else {}) | options)
        self._started.wait(2 * GIVE_UP_S)
        self.seconds_until(lambda verdicts: not verdicts, GIVE_UP_S)
        return self.server

    def load(self, *requests, **options):
        return start_load(self.stage, self.server, *requests, **options)

    def verdicts(self):
        """Returns the open stalls and risks of the server. It asks only when the log has news."""
        before, self._lines = (
            self._lines,
            len(re.findall(r"\b(open|closed) (stall|risk) ", self._daemon.log.read_text())),
        )
        if self._lines > before:
            with Client(self.stage.socket) as client:
                alarms = (one for one in client.check().verdicts if one.alarming and one.state == "open")
                self._verdicts = [one for one in alarms if (one.job or "").endswith(f":{self.server.pid}")]
        return self._verdicts

    def stays_quiet(self, seconds):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            assert not self.verdicts(), [f"{one.case}: {one.summary}" for one in self.verdicts()]
            time.sleep(0.25)

    def signal(self):
        with Client(self.stage.socket) as client:
            (job,) = [one for one in client.check().signals.jobs if one.id.endswith(f":{self.server.pid}")]
        return job.requests

    def learn(self):
        self.stays_quiet(LEARN_S)
        assert self.signal().baseline_p50_s

    def seconds_until(self, holds, limit_s):
        began = time.monotonic()
        while not holds(self.verdicts()):
            assert time.monotonic() < began + limit_s, f"after {limit_s} s: {self.verdicts()}"
            time.sleep(0.25)
        return time.monotonic() - began

    def expect(self, case, limit_s, words=""):
        seconds = self.seconds_until(bool, limit_s)
        (verdict,) = self.verdicts()
        assert (verdict.case, verdict.kind) == (case, "stall") and words in verdict.summary, verdict.summary
        return verdict, f"after {seconds:.0f} s: {verdict.summary}"

    def expect_rise(self, cause, replicas_help):
        verdict, said = self.expect("request-latency", GIVE_UP_S)
        assert (verdict.requests.cause, verdict.requests.replicas_help) == (cause, replicas_help), said
        return said

    def expect_end(self):
        return f"; closed after {self.seconds_until(lambda verdicts: not verdicts, GIVE_UP_S):.0f} s"


def twice_the_load(play, **options):
    play.serve()
    play.load(**options)
    play.learn()
    more = play.load(**options, seed=1)
    said = play.expect_rise("load", True)
    more.stop()
    return said + play.expect_end()


def longer_replies(play):
    play.serve(tokens=4, pad=20, stream=1)
    load = play.load(rate=3, poisson=True)
    play.learn()
    play.server.set(tokens=8)
    changed = time.monotonic()
    said = play.expect_rise("longer replies", False)
    return f"{said}; the client's p50 is {percentile([one.whole_s for one in load.replies(changed)], 0.5):.3f} s"


def slower_engine(play):
    play.serve()
    play.load(clients=2)
    play.learn()
    play.server.set(sleep_ms=45)
    return play.expect_rise("unknown", None)


def llama_rise(play, cause):
    server = play.serve(llama_server)
    load = play.load(server.request(tokens=32), clients=1)
    play.learn()
    if cause != "load":
        load.stop()
    play.load(server.request(tokens=32 if cause == "load" else 96), clients=1)
    return play.expect_rise(cause, cause == "load")


def idle(play):
    play.serve()
    load = play.load(rate=10)
    play.learn()
    load.stop()
    for _ in range(120):
        assert play.server.get("/health")[0] == 200
        play.stays_quiet(5)
    play.load(rate=10)
    play.stays_quiet(25)


def bursts(play, rate):
    play.serve()
    if rate:
        play.load(rate=rate, poisson=True)
        play.learn()
    for size in (40, 40, 150, 40, 80, 40, 40):
        play.load(clients=size, count=size)
        play.stays_quiet(7)


def warm_up(play):
    play.serve(sleep_ms=200)
    play.load(clients=2)
    for sleep_ms in (100, 50, 20):
        play.stays_quiet(6)
        play.server.set(sleep_ms=sleep_ms)
    play.stays_quiet(45)
    usual_s = play.signal().baseline_p50_s
    assert usual_s < 0.06, usual_s
    return f"a baseline of {usual_s} s"


def heavy_tail(play):
    server = play.serve()
    play.load(
        *[server.request()] * 30, *[server.request(tokens=5)] * 3, server.request(tokens=40), rate=8, poisson=True
    )
    play.stays_quiet(85)


def _warm(play, **options):
    play.serve(**options)
    play.load(rate=5, count=50).wait()
    assert play.signal()


def long_request(play, **knobs):
    """The request sends nothing for 40 s."""
    _warm(play)
    load = play.load(play.server.request(**knobs), count=1)
    play.stays_quiet(40)
    assert not load.replies()


def long_streams(play):
    """New streams begin all the time, and none ends for 40 s."""
    _warm(play)
    play.load(play.server.request(tokens=2000, stream=1, work=0), rate=2)
    play.stays_quiet(40)


def event_streams(play):
    """They stay open beside requests, and then on an idle server."""
    _warm(play)
    play.load(("/events", ""), clients=3)
    load = play.load(rate=5)
    play.stays_quiet(35)
    load.stop()
    play.stays_quiet(40)


def hang(play, words, load, knob=1, **options):
    play.serve(**options)
    play.load(**load)
    play.stays_quiet(15)
    play.server.set(hang=knob)
    verdict, said = play.expect("job-hang", HANG_S, words)
    assert any("engine_step" in frame for frame in verdict.stacks[0].threads[0].frames), verdict.stacks
    assert play.server.get("/health")[0] == 200
    return said


def stopped(play, start):
    """Stops the engine's process, which is all of llama.cpp, and lets it go on."""
    server = play.serve(start, **{"engine": "process"} if start is python_server else {})
    play.load(server.request(tokens=2), rate=2)
    play.stays_quiet(15)
    pid = [server.pid, *(one.pid for one in psutil.Process(server.pid).children())][-1]
    os.kill(pid, signal.SIGSTOP)
    _, said = play.expect("job-hang", HANG_S, f"process {pid}")
    os.kill(pid, signal.SIGCONT)
    said += play.expect_end()
    play.stays_quiet(20)
    return said


def _with_workers(play, **options):
    """Each request comes on a new connection, so a worker whose loop hangs takes no more."""
    play.serve(workers=3, **options)
    play.load(rate=30, keep_alive=False, timeout_s=5)
    play.stays_quiet(15)


def hung_worker(play, words, knob=1, limit_s=HANG_S, **options):
    _with_workers(play, **options)
    play.server.set(hang=knob)  # only the worker that takes this request
    verdict, said = play.expect("job-hang", limit_s, words)
    assert verdict.summary.startswith("One of the 3 workers") and verdict.lost.share == 0.333, verdict
    assert any("engine_step" in frame for frame in verdict.stacks[0].threads[0].frames), verdict.stacks
    return said


def quota_beside_a_hung_worker(play):
    group = play.stage.cgroup()
    play.serve(workers=3, engine="loop", work=4, cgroups=[group])
    play.load(clients=2, keep_alive=False, timeout_s=5)
    play.learn()
    play.server.set(hang=1)
    play.expect("job-hang", HANG_S, "One of the 3 workers")
    group.limit_cpu(0.1)
    seconds = play.seconds_until(lambda verdicts: len(verdicts) > 1, GIVE_UP_S)
    verdicts = {one.case: one.summary for one in play.verdicts()}
    assert set(verdicts) == {"job-hang", "cpu-quota"}, verdicts
    return f"after {seconds:.0f} s: {verdicts['cpu-quota']}"


def busy_worker(play, path=None, **knobs):
    """A request sends nothing for 40 s, while the other workers answer."""
    _with_workers(play, engine="loop")
    play.load((path, "") if path else play.server.request(**knobs), count=3 if path else 1, clients=3 if path else 1)
    play.stays_quiet(40)


LOCK = "waits for a lock in wait_for_cache_lock"
BATCHES = {
    "rises": {
        "twice the arrivals": partial(twice_the_load, rate=18, poisson=True),
        "twice the clients": partial(twice_the_load, clients=2),
        "longer replies": longer_replies,
        "a slower engine": slower_engine,
    },
    "llama-load": {"twice the clients": partial(llama_rise, cause="load")},
    "llama-replies": {"longer replies": partial(llama_rise, cause="longer replies")},
    "quiet": {
        "bursts on a steady load": partial(bursts, rate=8),
        "only bursts": partial(bursts, rate=0),
        "warm-up": warm_up,
        "a heavy tail": heavy_tail,
    },
    "idle": {"ten minutes": idle},
    "hangs": {
        "one client": partial(hang, words=LOCK, load={"clients": 1}),
        "an engine's process": partial(hang, words=LOCK, load={"rate": 20}, engine="process"),
        "a client that retries": partial(hang, words=LOCK, load={"clients": 1, "timeout_s": 3}),
        "in mid-stream": partial(hang, words=LOCK, load={"clients": 1}, tokens=2000, stream=1),
        "new streams": partial(hang, words=LOCK, load={"rate": 5, "timeout_s": 5}, tokens=4, stream=1),
    },
    "other-hangs": {
        "a poll": partial(hang, words="sleeps in engine_step", load={"clients": 3}, knob=2),
        "a spin": partial(hang, words="runs in a loop in engine_step", load={"rate": 3}, knob=3),
        "a stopped engine": partial(stopped, start=python_server),
    },
    "workers": {
        "its engine's thread": partial(hung_worker, words=LOCK),
        "its event loop": partial(hung_worker, words=LOCK, engine="loop"),
        "a poll": partial(hung_worker, words="sleeps in engine_step", knob=2, limit_s=150, engine="loop"),
        "and then a quota": quota_beside_a_hung_worker,
        "one long wait": partial(busy_worker, sleep_ms=50_000),
        "event streams": partial(busy_worker, path="/events"),
    },
    # It computes on every CPU, so it would really contend with the others.
    "llama-hang": {"stopped": partial(stopped, start=llama_server)},
    "long-requests": {
        "computing": partial(long_request, work=10**7),
        "one wait": partial(long_request, sleep_ms=50_000),
        "many waits": partial(long_request, tokens=2500),
        "long streams": long_streams,
        "event streams": event_streams,
    },
}


def check(batch):
    """Returns what the daemon said in each play."""
    with tempfile.TemporaryDirectory(prefix="stallwatch-lab-") as folder, Stage(Path(folder)) as stage:
        shared = stage.daemon(), threading.Lock(), threading.Barrier(len(BATCHES[batch]))
        with ThreadPoolExecutor(len(BATCHES[batch])) as pool:
            plays = {name: pool.submit(play, Play(stage, *shared)) for name, play in BATCHES[batch].items()}
    results = {name: f"WRONG {one.exception()!r}" if one.exception() else one.result() for name, one in plays.items()}
    said = "".join(f"\n  {name}: {result or 'quiet'}" for name, result in results.items())
    assert not any(one.exception() for one in plays.values()), said
    return said
