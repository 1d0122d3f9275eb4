"""Which of a rank's simulated marks end its steps."""

import random

import pytest

from stallwatch.probes.bpf.maps import Mark, MarkKey
from stallwatch.probes.steps.boundaries import BACKWARD_PASS, EXECUTION, OPTIMIZER_STEP, Boundaries

BLANK = dict.fromkeys(Mark.__struct_fields__, 0)


def marks(rows, tid=70):
    """Numbers the marks, and puts them 10 ms apart."""
    return [(MarkKey(tid, 70, n), Mark(**BLANK | {"at_ns": n * 10**7} | row)) for n, row in enumerate(rows)]


def optimizer_steps(steps, passes=1):
    return [{"kind": OPTIMIZER_STEP, "passes": n * passes} for n in range(steps)]


def executions(executables):
    return marks({"kind": EXECUTION, "object": one} for one in executables)


def spans(boundaries, rows, per_tick=7):
    """Returns how many marks each step spans."""
    ticks = (rows[at : at + per_tick] for at in range(0, len(rows), per_tick))
    return [end[0] - start[0] for tick in ticks for start, end in boundaries.steps(tick, 70)]


def test_no_step_spans_a_lost_mark_or_an_interruption():
    rows, boundaries = marks(optimizer_steps(20)), Boundaries()
    assert spans(boundaries, rows[:5] + rows[7:15]) == [1] * 11
    boundaries.interrupt()
    assert spans(boundaries, rows[15:]) == [1] * 4


def test_micro_batches_before_the_first_optimizer_step_are_no_steps():
    boundaries, passes = Boundaries(), [{"kind": BACKWARD_PASS, "passes": n} for n in range(32)]
    assert spans(boundaries, marks(passes + optimizer_steps(5, 32))) == [1] * 4
    assert (boundaries.counted_by, boundaries.unit) == ("optimizer", 0)


def test_steps_go_on_by_their_passes_when_the_optimizer_is_no_longer_seen():
    boundaries, passes = Boundaries(), [{"kind": BACKWARD_PASS, "passes": n} for n in range(9, 26)]
    assert spans(boundaries, marks(optimizer_steps(3, 4) + passes)) == [1, 1, 4, 4, 4, 4]
    assert (boundaries.counted_by, boundaries.unit) == ("optimizer", 0)


@pytest.mark.parametrize(
    ("passes", "zero_grad_every", "expected"), [(21, 4, [4] * 4), (63, 1000, []), (70, 1000, [1] * 69)]
)
def test_with_no_optimizer_backward_passes_count(passes, zero_grad_every, expected):
    rows = marks({"kind": BACKWARD_PASS, "passes": n, "zero_grads": n // zero_grad_every} for n in range(passes))
    assert spans(boundaries := Boundaries(), rows) == expected
    assert boundaries.counted_by == ("backward" if expected else None)


def test_another_threads_marks_are_left_out():
    mixed = [row for both in zip(marks(optimizer_steps(9)), marks(optimizer_steps(9), 71), strict=True) for row in both]
    assert spans(Boundaries(), mixed) == [1] * 8


@pytest.mark.parametrize("period", [[1], [1, 2, 3], [1, 2, 1, 3], list(range(1, 21))])
def test_a_step_of_jax_is_one_period_of_its_executions(period):
    found = spans(boundaries := Boundaries(), executions([91, 92, 93, *period * 40]))
    assert boundaries.counted_by == "executions" and len(found) >= 30
    assert set(found) == {len(period)}


def test_an_executable_that_runs_now_and_then_is_a_part_of_a_step():
    assert set(spans(Boundaries(), executions([*[1] * 9, 2] * 9))) == {1, 2}


def test_executions_with_no_period_are_no_steps():
    chance, boundaries = random.Random(1), Boundaries()
    assert not spans(boundaries, executions(chance.randrange(20) for _ in range(400)))
    assert boundaries.has_no_period


def test_the_making_of_equal_layers_gives_way_to_the_steps_at_once():
    assert spans(Boundaries(), executions([1, 2, 3] * 8 + [9] * 300))[-150:] == [1] * 150


def test_a_short_evaluation_does_not_take_the_place_of_jaxs_steps():
    boundaries = Boundaries()
    assert 401 in spans(boundaries, executions([9] * 500 + [4] * 400 + [9] * 20)) and boundaries.unit == 0
