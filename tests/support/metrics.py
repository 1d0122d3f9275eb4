"""The metrics of simulated samples."""

from stallwatch.daemon.metrics.exposition import exposition, node_values
from stallwatch.daemon.metrics.totals import Totals
from support.samples import Player, frame


class Metered(Player):
    def __init__(self, **options):
        super().__init__(**options)
        self.totals = Totals(self.engine)

    def play(self, seconds, *samples):
        for _ in range(seconds):
            super().play(1, *samples)
            self.totals.note(self.engine, frame(self.second, *samples))
        return self

    def page(self, *more):
        of_jobs = self.totals.job_values(self.engine)
        return exposition(self.totals, [*node_values(self.engine), *of_jobs, *more]).decode()

    def series(self, *more):
        rows = (
            line.removeprefix("stallwatch_").rpartition(" ") for line in self.page(*more).splitlines() if line[0] != "#"
        )
        return {name: float(value) for name, _, value in rows}
