"""The rates that the probes read follow bursts, clients and the CPU budget."""

import time

import pytest

from stallwatch.analyzers.engine.engine import Engine
from stallwatch.config import BudgetConfig, Config
from stallwatch.daemon.sampling.rate import FIRST_TICKS, RateController
from stallwatch.probes.host import Tree
from stallwatch.probes.probe import Context


def test_a_burst_starts_at_once_and_ends_with_the_first_tick_after_its_time(tmp_path):
    context = Context(Tree(str(tmp_path)), Config())
    rate, engine = RateController(context, embedded=True), Engine(context.config, "gpu-17")
    rate.burst(100)
    assert context.rates.burst
    for later_s, bursting in (50, True), (101, False):
        rate.after_tick(time.monotonic() + later_s, engine, (), 0)
        assert context.rates.burst is bursting


@pytest.mark.parametrize(
    ("embedded", "cpu_share", "is_awaited", "tick_s", "divisor"),
    [(False, 1, False, 3, 1), (False, 1, True, 1, 1), (False, 0.01, True, 4, 4), (True, 0.01, False, 1, 1)],
    ids=["watched", "followed", "over budget", "embedded"],
)
def test_the_budget_outranks_a_client(monkeypatch, tmp_path, embedded, cpu_share, is_awaited, tick_s, divisor):
    monkeypatch.setattr("stallwatch.daemon.sampling.rate.own_cpu_s", lambda _: 0.0 if cpu_share == 1 else time.time())
    context = Context(Tree(str(tmp_path)), Config(budget=BudgetConfig(cpu_share=cpu_share, period_s=10)))
    rate, engine = RateController(context, embedded=embedded), Engine(context.config, "gpu-17")
    for _ in range(FIRST_TICKS):
        rate.after_tick(time.monotonic() + 11, engine, (), 0)
    assert rate.choose_tick_s(has_clients=True, is_awaited=is_awaited) == tick_s
    assert context.rates == (tick_s, False, divisor) and bool(rate.shedding) == (divisor > 1)
