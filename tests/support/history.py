"""Writes simulated samples to a store, as the daemon would."""

import sqlite3

from msgspec.structs import replace

from stallwatch.analyzers.engine.engine import Engine
from stallwatch.analyzers.history.playback import TickBuilder
from stallwatch.config import Config
from stallwatch.daemon.history.reader import open_history
from stallwatch.daemon.history.store import Store
from stallwatch.daemon.history.storefile import Run
from stallwatch.samples import Holder
from stallwatch.schema.verdicts import iso_time
from support.samples import START, frame, job, rank

CALM = job(rank())
THROTTLED = job(rank(running=0.7, quota=0.3))
CROWDED = job(rank(running=0.5, cpu_wait=0.5, holders=(Holder(pid=9, name="backup", wait_s=0.5),)))


def at(second):
    return iso_time(START + second)


class Recorder:
    """`offset_s` is what its wall clock is off by."""

    def __init__(self, path, config=None, budget=None, *, second=0, boot="first", host="gpu-17", configuration=None):
        config = config or Config()
        self.store = Store(path, Run(host=host, version="0", config=config, configuration=configuration or {}), budget)
        self.engine = Engine(config, host, self.store.earlier)
        self.tick_builder = TickBuilder([entry.verdict for entry in self.store.earlier])
        self.second, self.offset_s, self.boot = second, 0, boot
        self.given = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.store.close(self.engine.tracker.entries())

    def play(self, seconds, *samples):
        """A sample may be a function that makes one."""
        for _ in range(seconds):
            self.second += 1
            made = frame(self.second, *(one() if callable(one) else one for one in samples))
            made = replace(made, time=made.time + self.offset_s, boot_id=self.boot)
            changes = self.engine.step(made)
            self.given |= {verdict.id: verdict for verdict in self.engine.verdicts()}
            self.store.add(
                self.tick_builder.build(self.engine, made, changes), self.engine.tracker.entries(), urgent=bool(changes)
            )
            if self.second % 60 == 0:
                self.store.ask(sqlite3.Connection.commit).exception()
        return self

    def ask(self, request=sqlite3.Connection.commit):
        self.store.flush(self.engine.tracker.entries())
        return self.store.ask(request).result()


def detailed(path):
    """The seconds whose samples are kept."""
    with open_history(path) as history:
        return [int(t.frame.clock) for one in history.segments if one.detail_bytes for t in history.ticks(one)]
