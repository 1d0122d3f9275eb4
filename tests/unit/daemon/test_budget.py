"""The daemon sheds detail in steps while it is over its budget, and takes it back slowly."""

import os
import subprocess
import sys

from stallwatch.config import BudgetConfig
from stallwatch.daemon.sampling.budget import CpuBudget, own_cpu_s


def levels(shares, interval_s=1.0):
    budget, cpu_s, seen = CpuBudget(BudgetConfig(cpu_share=0.02, period_s=10), interval_s), 0.0, []
    budget.update(0.0, cpu_s)
    for period, share in enumerate(shares, 1):
        assert budget.is_due(10.0 * period) and not budget.is_due(10.0 * period - 1)
        budget.update(10.0 * period, cpu_s := cpu_s + 10 * share)
        seen.append((budget.stack_divisor, budget.tick_s))
    return seen, budget.shedding


def test_within_its_budget_nothing_is_shed():
    assert levels([0.019] * 3) == ([(1, 1)] * 3, None)


def test_each_period_over_it_sheds_more_up_to_a_floor():
    seen, said = levels([0.05] * 4)
    assert seen == [(4, 1), (4, 2), (4, 4), (4, 4)]
    assert "5.00% of a core" in said and "budget of 2.00%" in said and "every 4 s" in said


def test_a_long_tick_is_not_made_longer_than_the_history_allows():
    assert levels([0.05] * 3, 3.0)[0][-1] == (4, 4) and levels([0.05] * 3, 10.0)[0][-1] == (4, 10)


def test_detail_returns_only_when_there_is_lasting_room_for_it():
    assert levels([0.05, *[0.015] * 9])[0][-1] == (4, 1)
    assert levels([0.05, 0.005, 0.005, 0.005, 0.015, 0.005])[0][-1] == (4, 1)
    assert levels([0.05, *[0.005] * 4]) == ([(4, 1)] * 4 + [(1, 1)], None)


def test_children_count_while_they_live_and_after():
    burn = "import time\nwhile time.process_time() < 0.3: pass\nprint(flush=True)\ninput()"
    with subprocess.Popen([sys.executable, "-c", burn], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        before = own_cpu_s(())
        assert own_cpu_s([child.pid]) - before >= 0.3
        os.write(child.stdin.fileno(), b"\n")
    assert own_cpu_s([child.pid]) - before >= 0.28
