"""A bug in one case, or in one consumer of a tick, costs only that part."""

import dataclasses
import math

import msgspec
import pytest

from stallwatch import Client
from stallwatch.analyzers.case import Finding, fact
from stallwatch.analyzers.engine import engine
from stallwatch.analyzers.engine.tracker import Entry, Tracker
from stallwatch.analyzers.history.playback import TickBuilder
from stallwatch.analyzers.loss import Interval, Loss
from stallwatch.analyzers.registry import CASES
from stallwatch.config import Config
from stallwatch.daemon.accounts import Accounts
from stallwatch.daemon.history.store import Store
from stallwatch.daemon.history.storefile import pack, unpack
from stallwatch.daemon.sampling.rate import AdaptiveInterval
from stallwatch.daemon.service import embedded
from stallwatch.probes.host import Tree
from stallwatch.probes.probe import Context
from stallwatch.schema.verdicts import Evidence
from support.command import wait_for
from support.history import THROTTLED
from support.samples import Player


def finding(**fields):
    usual = {"subject": "x", "owner": "job", "what": "x", "evidence": (), "remedy": "x", "verify": "x"}
    return Finding(**usual | {"job": THROTTLED.jobs[0]} | fields)


def fail(*_, **__):
    raise RuntimeError("a bug")


@pytest.mark.parametrize("case", ["cpu-affinity", "raid-rebuild"])
@pytest.mark.parametrize(
    "outcome",
    [
        [finding(loss=Loss((), ()))],
        [finding(loss=Loss((Interval(1.0, 0.0, 0.0),), (None,)))],
        [finding(loss=Loss((Interval(1.0, 1.0, math.nan),), (None,)))],
        [finding(loss=Loss((Interval(1.0, 1.0, 0.5),), (None,)))],
        [finding(evidence=(Evidence("x", math.nan, "", ""),))],
        [finding(owner="nobody")],
        [finding(what=None)],
        ["a finding"],
        None,
    ],
)
def test_a_case_that_returns_nonsense_is_unchecked_and_the_rest_go_on(monkeypatch, case, outcome):
    monkeypatch.setitem(CASES, case, dataclasses.replace(CASES[case], judge=lambda *_: outcome))
    player = Player().play(5, THROTTLED)
    assert player.outcome(case).startswith("stallwatch failed on it")
    assert player.outcome("cpu-quota").lost.share == 0.3


def test_a_count_that_is_a_bool_can_be_read_back_also_from_an_older_store():
    assert msgspec.json.encode(fact("link down", True, "times", "").value) == b"1"
    (entry,) = Player().play(5, THROTTLED).engine.tracker.entries()
    entry.verdict = msgspec.structs.replace(entry.verdict, evidence=(Evidence("link down", True, "times", ""),))
    assert unpack(pack(entry), Entry).verdict.evidence[0].value == 1


@pytest.mark.parametrize("step", ["apportion_loss", "suppress_symptoms"])
def test_verdicts_go_on_if_the_causes_cannot_be_weighed(monkeypatch, caplog, step):
    monkeypatch.setattr(engine, step, fail)
    assert Player().play(5, THROTTLED).outcome("cpu-quota").lost.share == 0.3
    assert len(caplog.records) == 1


def test_nothing_is_ruled_out_while_the_tracker_fails(monkeypatch):
    player = Player().play(5, THROTTLED)
    with monkeypatch.context() as patch:
        patch.setattr(Tracker, "update", fail)
        assert player.play(1, THROTTLED).answer().ruled_out == ()
    assert player.play(1, THROTTLED).outcome("cpu-quota").lost.seconds == 2.1


@pytest.mark.parametrize(
    ("owner", "method"),
    [
        (engine.Engine, "step"),
        (Accounts, "add"),
        (TickBuilder, "build"),
        (Store, "add"),
        (AdaptiveInterval, "update"),
        (AdaptiveInterval, "speed_up"),
    ],
)
def test_the_loop_outlives_a_consumer_that_fails_and_status_names_it(monkeypatch, tmp_path, owner, method):
    monkeypatch.setattr(owner, method, fail)
    context = Context(Tree(str(tmp_path)), Config(interval_s=0.05))
    with embedded(context, tmp_path / "job.rec") as service, Client(service.connect(), timeout_s=10) as client:
        wait_for(lambda: service.node.frames > 3)
        assert "RuntimeError: a bug" in client.status().failures.values()
