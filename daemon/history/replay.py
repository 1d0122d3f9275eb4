"""Plays the samples of a recording through this version's cases."""

from collections.abc import Collection
from pathlib import Path

import msgspec

from stallwatch.analyzers.answer.builder import AnswerBuilder
from stallwatch.analyzers.engine.engine import Engine
from stallwatch.analyzers.history.playback import lacking
from stallwatch.analyzers.window import KEEP_S
from stallwatch.config import Config, ConfigError
from stallwatch.daemon.history.reader import ALL, open_history
from stallwatch.daemon.history.storefile import read_silences
from stallwatch.errors import StallwatchError
from stallwatch.schema.verdicts import Answer
from stallwatch.util.times import Range


def rejudge(path: Path, within: Range = ALL, jobs: Collection[str] = (), config: Config | None = None) -> Answer:
    """Runs the cases on a range again, with the recorded thresholds or those of `config`, and returns the answer.

    The engine restarts wherever the samples break off.
    """
    builder, engine, last = AnswerBuilder(jobs, whole=True), None, None
    with open_history(path) as history:
        silences = read_silences(history.database, "ORDER BY added")
        for part in (part for part in history.parts(within, fine=True, stacks=False) if part.ticks):
            run, segment = part.run, part.segment
            if not (engine and last and (segment.run, segment.id) == (last.run, last.id + 1)):
                settings = msgspec.structs.replace(config or run.config, interval_s=run.config.interval_s)
                try:
                    engine = Engine(settings, run.host, engine.tracker.entries() if engine else ())
                except ConfigError as error:
                    raise StallwatchError(f"{path}: recorded by stallwatch {run.version} with {error}") from None
            last = segment
            for tick in part.ticks or ():
                engine.window.add(lacking(engine.window, tick))
                engine.step(tick.frame, [one for one, added, ends in silences if added <= tick.frame.time < ends])
                builder.add(engine)
    if not engine:
        raise StallwatchError(f"{path}: only digests are left of that time, and they cannot be judged again")
    return builder.answer(engine, run.configuration, KEEP_S)
