"""The steps that `run --steps` finds in simulated output, whose lines come at made-up times."""

import math
import re
import tracemalloc
from itertools import pairwise

import pytest

from stallwatch.cli.job_output.reader import StepReader


def read(pieces, own=None, reader=None):
    """Each piece is (time, text). Returns the runs of the last series."""
    reader = reader or StepReader(0.0, own)
    for at, text in sorted(pieces, key=lambda piece: piece[0]):
        reader.feed(at, 1, text.encode())
    return [run for series, run in reader.take(math.inf) if series == reader.series]


def printed(form, steps=100, step_s=0.25, every=1, start=5.0):
    return [(start + n * step_s, form.replace("#", str(n))) for n in range(every, steps + 1, every)]


def count(runs):
    return sum(run.steps for run in runs)


def times(runs):
    return {round(run.span_s / run.steps, 3) for run in runs}


TIMED = [
    "step_time: 0.25 s\n",
    "step_time 0.25 micro batch 2\n",
    "ms/step: 250\n",
    "4.0 it/s\n",
    " iteration #/ 100 | consumed samples: 80 | elapsed time per iteration (ms): 250.0 | global batch size: 16 |\n",
    "iter #: loss 2.1, time 250.00ms, mfu 30%\n",
    "Epoch: [0][#/100]\tTime  0.250 ( 0.300)\tData  0.001 ( 0.010)\n",
    '{"step": #, "data_time": 0.01, "step_time_ms": 250}\n',
    "\r 50%|xxxx      | #/100 [00:12<00:12,  4.00it/s]",
    "\r#it [00:12,  4.00it/s]",
    "\rEpoch 0: #/100 [00:12<03:50, reduced_train_loss=1.2, train_step_timing in s=0.25]",
    "\x1b[1m#/100\x1b[0m \x1b[32m====\x1b[0m \x1b[1m25s\x1b[0m 250ms/step - loss: 0.1\x08\x08\r",
]
NUMBERED = [
    "step # loss 2.31\n",
    "Epoch [1/10], Step [#/100], Loss: 0.3\n",
    "\x1b[31mstep: #  \x1b[32mloss:  8.1  memory: 60GiB(75%)  tps: 12,500\x1b[39m\n",
    "2026-12-25 01:47:03 global_step=# batch 32\n",
]


@pytest.mark.parametrize("every", [1, 10])
@pytest.mark.parametrize("ranks", [1, 8])
@pytest.mark.parametrize("form", TIMED + NUMBERED)
def test_steps_count_once_whatever_the_ranks_and_the_log_interval(form, ranks, every):
    runs = read((at + 0.004 * rank, text) for at, text in printed(form, every=every) for rank in range(ranks))
    assert 100 - 2 * every <= count(runs) <= 100  # what came before the first line is unknown
    assert sum(run.span_s for run in runs) / count(runs) == pytest.approx(0.25, rel=0.01)


@pytest.mark.parametrize(
    "form",
    [
        "eval step # step_time=0.25\n",
        "\rLoading checkpoint shards: 10%|x | #/100 [00:01<00:00,  4.0it/s]",
        "\rTokenizing: 10%|x | #/100 [00:01<00:00,  4.0it/s]",
        "\rmodel.bin: 10%|x | #/100 [00:01<00:00,  4.0MB/s]",
        "copied #/100 files\n",
        "1200 tokens/s\n",
        "step_time: 1,250 s\n",
        "step_time: 0 s\n",
        "step 7\n",
    ],
)
def test_other_lines_are_no_steps(form):
    assert read(printed(form)) == []


@pytest.mark.parametrize("form", ["step_time: 0.25 s\n", "step # step_time: 0.25 s\n"])
def test_a_wait_that_the_printed_time_leaves_out_makes_steps_longer(form):
    slow = [(30 + n * 0.5, form.replace("#", str(100 + n))) for n in range(1, 41)]
    runs = read(printed(form) + slow)
    assert (count(runs), times(runs[:100]), times(runs[100:])) == (140, {0.25}, {0.5})


def test_numbers_start_again_in_each_epoch():
    runs = read(piece for epoch in range(3) for piece in printed("step # loss 1\n", 20, start=10.0 * epoch))
    assert (count(runs), times(runs)) == (57, {0.25})


def test_a_rank_that_lags_is_no_new_start():
    runs = read(printed("step # loss 1\n") + printed("step # loss 1\n", start=5.6))
    assert (count(runs), times(runs)) == (99, {0.25})


def test_a_second_log_and_an_evaluations_bar_do_not_count():
    bar = "\r 5%|x | #/TOTAL [00:12<00:12,  4.00it/s]"
    training = [(at + 5 * (at > 20), text) for at, text in printed(bar.replace("TOTAL", "100"))]
    evaluation = printed(bar.replace("TOTAL", "40"), 40, 0.1, start=20.1)
    log = [(at + 0.1, f"\nstep {10 * n} loss 1\n") for n, (at, _) in enumerate(training[::10])]
    runs = read(training + evaluation + log)
    assert (count(runs), times(runs)) == (100, {0.25, 5.25})


def test_training_takes_over_from_a_bar_that_prepared_it():
    runs = read(printed("\r 5%|x | #/100 [00:12<00:12,  1.00s/it]", step_s=1) + printed("step # loss 1\n", start=110))
    assert (count(runs), times(runs)) == (97, {0.25})


@pytest.mark.parametrize("form", ["step_time: 0.25 s\n", "step # step_time: 0.25 s\n"])
def test_output_from_a_buffer(form):
    text, reader = "".join(text for _, text in printed(form, 300)), StepReader(0.0)
    ends = [0, len(text) // 3 + 5, 2 * len(text) // 3 + 5, len(text)]
    pieces = [(2 + 0.25 * text.count("\n", 0, end), text[start:end]) for start, end in pairwise(ends)]
    runs = read(pieces, reader=reader)
    assert reader.is_buffered and count(runs) == pytest.approx(300, abs=2)
    assert max(times(runs)) == pytest.approx(0.25, rel=0.02)


def test_lines_that_were_skipped_are_no_slow_step():
    reader = StepReader(0.0)
    for at, text in printed("step_time: 0.25 s\n", 20):
        reader.feed(at, 1, text.encode())
    reader.feed(60.0, 1, b"25 s\nstep_time: 0.25 s\n", after_loss=True)
    assert times(read([], reader=reader)) == {0.25}


@pytest.mark.parametrize(("pattern", "is_time", "steps"), [(r"Took (\d+)", True, 100), (r"speed=(\d+)", False, 99)])
def test_only_the_lines_of_the_users_pattern_count(pattern, is_time, steps):
    pieces = printed("Took 250 ms speed=40\n") + printed("step # loss 1\n", step_s=0.1, start=1)
    runs = read(pieces, (re.compile(pattern), is_time))
    assert (count(runs), times(runs)) == (steps, {0.25})


def test_an_endless_line_and_endless_kinds_of_line_take_little_memory():
    reader = StepReader(0.0)
    tracemalloc.start()
    for n in range(200):
        reader.feed(n, 1, b"step " * 13000)
    for n in range(2000):
        word = "".join(chr(97 + int(digit)) for digit in str(n))
        reader.feed(200.0 + n, 2, f"step 1 {word}\n".encode())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20
