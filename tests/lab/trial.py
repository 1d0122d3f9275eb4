"""Plays one scenario against the installed product, and notes what it said. The daemon is told at most the job."""

import re
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from statistics import fmean

import msgspec
import psutil

from lab.rig import Rig
from lab.scenarios import SCENARIOS
from stallwatch import Client
from stallwatch.daemon.sampling.rate import FIRST_TICKS

GIVE_UP_S = 40.0
# A lesser loader may rightly never name a fault.
LESSER_GIVE_UP_S = 8.0
# After the right verdict shows, a wrong one has this long to push past it.
HOLD_S = 2.0
RETRIES = 3
# A server's verdict is compared with the client's clock this long after it shows, and may be off by this share.
SETTLE_S, ADDED_TOLERANCE = 10.0, 0.25


class Result(msgspec.Struct, kw_only=True):
    scenario: str
    loader: str
    drawn: dict[str, float] = {}
    named: bool = False
    """The right causes came first, of the right kind and with the right culprit."""
    seconds: float | None = None
    """From the fault to its verdict."""
    false_alarms: list[str] = []
    """The cases of stalls and risks that were not staged, or not yet."""
    said: list[str] = []
    ends: dict[str, str] = {}
    """What became of the cases that the scenario is about."""
    added_s: tuple[float, float] | None = None
    """The latency that a fault added to a server's mean request: by its verdict, and by the client's clock."""
    disturbed: bool = False
    repeats: int = 0


def play(name, seed, loader="auto", unwatched=False, *, quick=False):
    """Returns a `Result` as JSON types. With `quick`, it watches less before the change and after a verdict."""
    for repeats in range(RETRIES + 1):
        with (
            tempfile.TemporaryDirectory(prefix="stallwatch-lab-") as folder,
            Rig(Path(folder), f"{seed} {name}") as rig,
        ):
            result = Result(scenario=name, loader=loader, repeats=repeats)
            kind = _ServerTrial if SCENARIOS[name].serves else _UnwatchedTrial if unwatched else _Trial
            kind(SCENARIOS[name], rig, result, quick).play()
        if not result.disturbed:
            break
    return msgspec.to_builtins(result)


class _Trial:
    def __init__(self, scenario, rig, result, quick):
        self.scenario, self.rig, self.result, self.quick = scenario, rig, result, quick
        self.answer = None
        self.staged, self.words, self.seen = scenario.early or not scenario.change, (), {}

    def play(self):
        scenario, rig = self.scenario, self.rig
        config = rig.config(f'loader = "{self.result.loader}"')
        if scenario.found:
            self.daemon = rig.daemon("--config", config)
        else:
            rig.keep_off_the_job()
        job = scenario.job(rig)
        if scenario.early:
            self._change()
        if not scenario.found:
            with rig.paused() if scenario.machine else nullcontext():
                self.daemon = rig.daemon("--pid", job.pid, "--config", config, prefix=rig.prefix)
        with self._connect() as client:
            self._await_loader(client)
            if scenario.found:
                self._note_start_up()
            self._follow(client)
            if not self.staged:
                self._watch(rig.draw("onset_s", 1.0, 5.0 if scenario.cases and not self.quick else 2.0))
                self._change()
            if scenario.cases:
                self._await_verdict()
            else:
                self._watch(scenario.watch_s)
        assert job.poll() is None, "the job has ended"
        self._sum_up()

    def _note_start_up(self):
        """A job's start is healthy too, unless the scenario's fault is there from the start."""
        for case, summary in re.findall(r"\bopen (?:stall|risk) (\S+) .*?: (.*)", self.daemon.log.read_text()):
            is_staged = self.staged and case in self.scenario.cases
            if self.scenario.script in summary and not is_staged and case not in self.result.false_alarms:
                self.result.disturbed |= bool(re.search(r"hypervisor|held by (?!python|pt_)", summary))
                self.result.false_alarms.append(case)

    def _connect(self):
        return Client(self.rig.socket, timeout_s=120)

    def _follow(self, client):
        self.answers = client.follow()

    def _await_loader(self, client):
        """In an emulator, bcc compiles for long after the daemon is up."""
        while self.result.loader != "auto":
            profile, block = (
                next(p for p in client.status().probes if p.name == name) for name in ("profile", "block")
            )
            if {profile.state, block.state}.isdisjoint({"starting", "hung"}):
                assert self.result.loader in (profile.loader or block.loader), (profile, block)
                return
            time.sleep(1)

    def _change(self):
        self.staged, words = True, self.scenario.change(self.rig)
        self.words = [words] if isinstance(words, str) else words or ()

    def _await_verdict(self):
        began = time.monotonic()
        if self._watch(GIVE_UP_S if self.result.loader == "auto" else LESSER_GIVE_UP_S, until=self._is_named):
            self.result.seconds = round(time.monotonic() - began, 1)
            self._watch(HOLD_S / 4 if self.quick else HOLD_S)
            bouts = self.scenario.bouts
            self._watch(GIVE_UP_S * (bouts - 1), until=lambda: any(v.count >= bouts for v in self.answer.verdicts))
            self.result.named = self._is_named()
            if bouts > 1:
                self.result.named &= [v.count for v in self.seen.values() if v.case in self.scenario.cases] == [bouts]

    def _watch(self, seconds, until=lambda: False):
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            self.answer = next(self.answers)
            for verdict in self.answer.verdicts:
                self._note(verdict)
            if until():
                return True
        return False

    def _note(self, verdict):
        scenario, result = self.scenario, self.result
        self.seen[verdict.id] = verdict
        # A healthy scenario may not even get a note of the case that it resembles.
        wrong = verdict.alarming or (verdict.case == scenario.like and not scenario.cases)
        if wrong and not (self.staged and verdict.case in scenario.cases):
            if self._is_foreign(verdict):
                result.disturbed = True
            if verdict.case not in result.false_alarms:
                result.false_alarms.append(verdict.case)

    def _is_foreign(self, verdict):
        """Whether it blames a CPU's wait on the hypervisor, or on a user process that is not ours."""
        if verdict.case != "cpu-contention" or self.scenario.machine:
            return False
        ours = ("trainer", "neighbour", "greedy", "stallwatch", "kworker", "ksoftirqd", "kswapd", "jbd2", "cc1", "cp")
        ours += ("slowfs", "store", "OMP_NUM_THREADS", "pt_")
        blames_the_job = any(f" {rank.pid}" in verdict.summary.partition("held by")[2] for rank in self._ranks())
        return not (blames_the_job or (verdict.culprit or "").startswith(ours))

    def _ranks(self):
        return [rank for job in self.answer.signals.jobs or () for rank in job.ranks] if self.answer else []

    def _is_named(self):
        scenario = self.scenario
        verdicts = [v for v in self.answer.verdicts if v.alarming or v.case in scenario.cases][: len(scenario.cases)]
        if scenario.kind == "note":  # notes have no order
            verdicts = [
                verdict for verdict in self.answer.verdicts if verdict.alarming or verdict.case in scenario.cases
            ]
        # Without the ledger a loss cannot be priced, so another loader may only call it a risk.
        kinds = {scenario.kind or "stall", scenario.kind or "risk", *["risk"] * (self.result.loader != "auto")}
        text = " ".join(f"{verdict.summary} {verdict.culprit}" for verdict in verdicts)
        right = {verdict.case for verdict in verdicts} == set(scenario.cases)
        return (
            right
            and all(verdict.kind in kinds for verdict in verdicts)
            and (scenario.function in text or self.result.loader != "auto")
            and scenario.ranks in (None, verdicts[0].ranks)
            and all(words in verdicts[0].remedy for words in scenario.advice)
            and all(str(w) in text for w in (*self.words, *scenario.words))
        )

    def _sum_up(self):
        result, answer = self.result, self.answer
        ends = dict.fromkeys(answer.ruled_out, "ruled out") | dict.fromkeys(answer.not_applicable, "not applicable")
        ends |= {entry.case: f"unchecked: {entry.reason}" for entry in answer.unchecked}
        about = self.scenario.cases or [self.scenario.like] * bool(self.scenario.like)
        result.ends = {case: ends.get(case, "raised") for case in about}
        result.said = [f"{verdict.case} {verdict.kind}: {verdict.summary}" for verdict in self.seen.values()]
        result.drawn = self.rig.drawn
        real = [job for job in answer.signals.jobs or () if job.origin != "busiest"]
        jobs = [(job.name, tuple(rank.rank for rank in job.ranks)) for job in real]
        if self.scenario.found and [(name, set(ranks)) for name, ranks in jobs] != [
            (self.scenario.script, {*self.scenario.found})
        ]:
            result.false_alarms.append(f"the jobs {jobs}")


class _UnwatchedTrial(_Trial):
    """A client would keep the daemon's ticks short. This one asks only when the log has news, and at the end."""

    def _follow(self, client):
        client.close()
        self.opened = 0
        time.sleep(0 if self.staged else FIRST_TICKS + 4)

    def _watch(self, seconds, until=lambda: False):
        end = time.monotonic() + seconds * (1 if self.scenario.cases else 3)
        while time.monotonic() < end:
            time.sleep(0.1)
            before, self.opened = (
                self.opened,
                len(re.findall(r"\bopen (?:stall|risk|note) ", self.daemon.log.read_text())),
            )
            if self.opened > before and self._ask(until):
                return True
        return self.staged and self._ask(until)

    def _ask(self, until):
        with self._connect() as client:
            self.answer = client.check()
        for verdict in self.answer.verdicts:
            self._note(verdict)
        return until()


class _ServerTrial(_Trial):
    """Outside a guest, the daemon has to find the server. Other servers on the machine are passed over."""

    def play(self):
        scenario, rig = self.scenario, self.rig
        rig.keep_off_the_job()
        self.server = scenario.job(rig)
        if scenario.early:
            self._change()
        with rig.paused() if scenario.machine else nullcontext():
            self.daemon = rig.daemon(*("--pid", self.server.pid) if scenario.machine else ())
        with self._connect() as client:
            self.answers = map(self._of_the_server, client.follow())
            began = time.monotonic()
            if not self.staged:
                self._watch(2 * GIVE_UP_S, until=lambda: self._has_baseline() or self.result.disturbed)
                if self.result.disturbed:
                    return
                assert self._has_baseline(), self.answer.verdicts
                self._watch(rig.draw("onset_s", 1.0, 4.0))
                changed = time.monotonic()
                self._change()
            if scenario.cases:
                self._await_verdict()
            else:
                self._watch(scenario.watch_s)
            if self.result.named and not scenario.early and self.answer.verdicts[0].requests.cause == "host":
                self._compare_latency(began, changed)
        self._sum_up()
        if len(self.answer.signals.jobs) != 1:
            self.result.false_alarms.append(f"the jobs {[job.id for job in self.answer.signals.jobs]}")

    def _of_the_server(self, answer):
        family = {self.server.pid, *(child.pid for child in psutil.Process(self.server.pid).children(True))}
        jobs = tuple(job for job in answer.signals.jobs or () if any(rank.pid in family for rank in job.ranks))
        verdicts = tuple(one for one in answer.verdicts if one.job in (None, *(job.id for job in jobs)))
        return msgspec.structs.replace(
            answer, verdicts=verdicts, signals=msgspec.structs.replace(answer.signals, jobs=jobs)
        )

    def _has_baseline(self):
        return any(job.requests and job.requests.baseline_p50_s for job in self.answer.signals.jobs)

    def _compare_latency(self, began, changed):
        self._watch(SETTLE_S)
        before, after = (
            fmean(one.whole_s for one in self.rig.load.replies(*period))
            for period in ((began + 2, changed), (changed + 1, time.monotonic()))
        )
        self.result.named = self._is_named()
        said = self.answer.verdicts[0].requests.added_s if self.result.named else 0.0
        self.result.added_s = said, round(after - before, 4)
        self.result.named &= abs(said / (after - before) - 1) <= ADDED_TOLERANCE
