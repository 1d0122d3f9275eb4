"""`accept` on the ways in which training logs write their figures."""

import re

import pytest
from msgspec.structs import replace

from stallwatch.analyzers.cases.below_reference import ReferenceLimits
from stallwatch.analyzers.cluster.gate import accept
from stallwatch.cli.offline.results import read_runs
from stallwatch.config import Config
from stallwatch.errors import StallwatchError
from stallwatch.probes.files.results.training import TrainingLog, with_pattern
from stallwatch.schema.acceptance import Measure, Reference
from stallwatch.schema.verdicts import Answer
from support.command import assert_one_line, stallwatch
from support.wrappers import fold


@pytest.fixture
def read(tmp_path):
    """Returns the measures of a log that repeats these lines."""

    def read(*lines, pattern=None, is_time=False):
        (path := tmp_path / "train.log").write_text("".join(f"{line}\n" for line in lines) * 20)
        log = with_pattern(re.compile(pattern, re.MULTILINE), is_time) if pattern else TrainingLog
        return read_runs([str(path)], Config(), log).measures

    return read


def gate(good, own):
    return accept(Reference(measures=good), own, Answer(host="", time=""), ReferenceLimits()).acceptance


@pytest.mark.parametrize(
    ("line", "seconds"),
    [
        ("step_time: 1.5min", 90),
        ("step_time: 1.5 minutes", 90),
        ("step_time: 0.5h", 1800),
        ("step_time: 1m10s", 70),
        ("step_time: 1min 10.5s loss 2.1", 70.5),
        ("step_time: 1 minute, 10 seconds", 70),
        ("step_time: 1h2m3s", 3723),
        ("step_time: 1s 250ms", 1.25),
        ("step_time: 0:01:10.5", 70.5),
        ("step_time: 01:10", 70),
        ("step_time: 1,10 s", 1.1),
        ("step_time: 0,950 s", 0.95),
        ("step_time: 1.250,5 ms", 1.2505),
        ("step_time: 1,250 ms", 1.25),
        ("step_time: 1 250 ms", 1.25),
        ("step_time: 900\u00b5s", 0.0009),
        ("step_time: 900 \u03bcs", 0.0009),
        ("step_time: 900\u00a0ms", 0.9),
        ("step_time: 900000ns", 0.0009),
        ("step_time: 500 milliseconds", 0.5),
        ("step_time: 500 (ms)", 0.5),
        ("step_time: .5", 0.5),
        ("step_time: 4 it/s", 0.25),
        ("step_time: 250 ms/it", 0.25),
        ("step time (minutes): 1.5", 90),
        ("step_time_ns=2.5e8", 0.25),
        ("step_time: 0.25 min: 0.2 max: 0.3", 0.25),
        ("step_time 0.25 min 0.2 max 0.3", 0.25),
        ("step_time=0.25 loss 2.1", 0.25),
        ("step_time=0.25s 12s elapsed", 0.25),
        ("step_time: 0.25 (0.30) loss 2.1 (2.2)", 0.25),
        ("step_time: 250 \u00b1 3 ms", 0.25),
        ("step_time: 0.25/0.30 min", 15),
        ('{"note": "step_time: 0.25"}', 0.25),
        ("{'step_time': '0.25'}", 0.25),
        ("step_time: 0.25s.", 0.25),
        ("step_time: 0.25 - loss: 2.1", 0.25),
        ("step 5 took 1m10s", 70),
        ("step 5: 1m10s", 70),
        ("step 5 | time (ms): 250", 0.25),
        ("50/100 [00:12<00:12, 1,10s/it]", 1.1),
        ("50/100 [00:12<00:12, 2.5kit/s]", 0.0004),
        ("50/100 [00:12<00:12, 1m10s/it]", 70),
        ("50/100 - 1.5min/step", 90),
        ("50/100 - 25s 900\u00b5s/step", 0.0009),
        ("step 5, 30 steps/min", 2),
        ("step 5 250 ms/step", 0.25),
        ("loss 2.1 it/s: 4", 0.25),
        ("loss 2.1 s/it: 4", 4),
    ],
)
def test_step_times(read, line, seconds):
    assert [(one.name, one.values) for one in read(line)] == [("step time", (pytest.approx(seconds),))]


@pytest.mark.parametrize(
    ("line", "per_s"),
    [
        ("tokens/s: 12 900", 12900),
        ("tokens/s: 12\u202f900,5", 12900.5),
        ("tokens/s: 12_900", 12900),
        ("tokens/s: 12'900", 12900),
        ("tokens/s: 1.290.000", 1290000),
        ("tokens/s: 12,9k", 12900),
        ("tokens/s: 12.9 K", 12900),
        ("tokens/s: 1.2 million", 1.2e6),
        ("tokens/s: 900 k=5", 900),
        ("tokens/s: 900 100/200", 900),
        ("ktokens/s: 12.9", 12900),
        ("tokens/min: 600", 10),
        ("tps: 1.2M", 1.2e6),
        ("throughput: 12.9k", 12900),
        ("step 5 | 12 900 tokens/s", 12900),
        ("step 5 12 900 tokens/s", 12900),
        ("step 5 900 tokens/s", 900),
        ("step 5 | 12.9 ktok/s", 12900),
        ("step 5 | 1.2B tokens/hour", 1.2e9 / 3600),
    ],
)
def test_throughputs(read, line, per_s):
    assert [(one.name, one.values) for one in read(line)] == [("throughput", (pytest.approx(per_s),))]


@pytest.mark.parametrize(
    ("good", "slow", "ratio"),
    [
        ("step_time: 55.0s", "step_time: 1.5min", 55 / 90),
        ("step_time: 1m10s", "step_time: 1m50s", 70 / 110),
        ("step_time: 1,10 s", "step_time: 1,90 s", 11 / 19),
        ("step_time: 900\u00b5s", "step_time: 1.8ms", 0.5),
        ("step_time: 500 milliseconds", "step_time: 1.5 seconds", 1 / 3),
        ("tokens/s: 12 900", "tokens/s: 12 000", 120 / 129),
        ("tokens/s: 12_900", "tokens/s: 12_000", 120 / 129),
        ("tps: 1.2M", "tps: 900k", 0.75),
        ("1.25it/s", "1.25s/it", 0.64),
        ("throughput: 1.25 it/s", "throughput: 1.25 s/it", 0.64),
    ],
)
def test_a_slower_node_fails(read, good, slow, ratio):
    result = gate(read(good), read(slow))
    assert not result.passed and all(one.ratio == pytest.approx(ratio, abs=1e-3) for one in result.outcomes)


def test_the_next_key_is_no_unit(read):
    found = read("step_time 0.25 tokens/s 1200 micro batch 2", "step_time 0.25 it/s 4")
    assert [one.values for one in found] == [(0.25,), (pytest.approx(1200),)]


def test_other_lines_tell_what_a_mark_means(read):
    assert read("step_time: 0,900 s", "step_time: 1,100 s")[0].values == (pytest.approx(1.0),)
    assert read("step_time: 900.5 s", "step_time: 1,100 s")[0].values == (pytest.approx(1000.25),)
    assert read("tokens/s: 990", "tokens/s: 1.010")[0].values == (pytest.approx(1000, abs=1),)


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("step_time: 1,100 s", "decimals or thousands"),
        ("step_time: 1.5 fortnights", "no known unit"),
        ("step_time: 1.5 minuten loss 2.1", "no known unit"),
        ("step_time: 1.5ks", "no known unit"),
        ("step_time: 1m10", "has no unit"),
        ("step_time: 1 100", "one number or two"),
        ("step_time: 1,2,3", "not one number"),
        ("step_time: 1.5\u00d710^3 ms", "not understood"),
        ("step_time: 1.5 x 10^3 ms", "not understood"),
        ("step_time: 1.5s * 60", "not understood"),
        ("step_time: 40'", "not understood"),
        ("step_time: 1'30\"", "not understood"),
        ("step_time: 40 %", "not understood"),
        ("step_time: 40 (ticks)", "not understood"),
        ("step_time: 40 \u043c\u0438\u043d loss 2.1", "not understood"),
        ("step_time: 55 s/epoch", "not understood"),
        ("step_time: 1 1/2 s", "not understood"),
        ("step_time_ms: 1.5*10^3", "not understood"),
        ("tokens/s: 1.5\u00d710^3", "not understood"),
        ("tokens/s: 12.9 lakh", "no known multiple"),
        ("step 5 | 1.5\u00d710^3 ms/step", "a product or a power"),
        ("step 5 | 1.5\u00d710^3 tokens/s", "a product or a power"),
        ("tokens/s: 12.9x", "no known multiple"),
        ("node 5 900 tokens/s", "one number or two"),
        ("step 5,900 tokens/s", "one number or two"),
    ],
)
def test_what_is_unsure_is_refused_with_its_line(read, line, why):
    with pytest.raises(StallwatchError, match=f"line 2, '{re.escape(line)}': .*{why}"):
        read("starting", line)


def test_one_torn_line_is_passed_over(tmp_path):
    (path := tmp_path / "log").write_text("step_time: 0.25s\n" * 20 + "step_time: 0.2starting\n")
    assert read_runs([str(path)], Config()).measures[0].values == (0.25,)


def test_stray_figures_do_not_spoil_a_benchmarks_result(tmp_path):
    table = "# size  count  type  redop  time  algbw  busbw  error\n  8  2  float  sum  9.0  1.0  1.75  N/A\n"
    (path := tmp_path / "log").write_text("step_time: 3 fortnights\n" + table)
    assert [one.values for one in read_runs([str(path)], Config()).measures] == [(1.75,)]


def test_other_units_and_shapes_are_unlike(read):
    with pytest.raises(StallwatchError, match="unit is mb/s, and gb/s in the reference"):
        gate(read("throughput: 1.2 GB/s"), read("throughput: 2.5 MB/s"))
    with pytest.raises(StallwatchError, match=r"line 2, .* it is in mb/s, and earlier lines are in gb/s"):
        read("throughput: 1.2 GB/s", "throughput: 900 MB/s")
    with pytest.raises(StallwatchError, match="global batch size is 1024, and 1536"):
        gate(read("global batch size: 1,536 step_time=1"), read("global batch size: 1,024 step_time=1"))


def test_the_users_pattern_gets_units_too(read):
    times, rates = {"pattern": r"lap ([\d.]+)", "is_time": True}, {"pattern": r"speed=([\d.]+)"}
    assert gate(read("lap 55s", **times), read("lap 1m50s", **times)).gap == 0.5
    assert gate(read("speed=1.2M", **rates), read("speed=900k", **rates)).gap == 0.25
    assert read("900,5,7", pattern=r"^(\d+),")[0].values == (pytest.approx(900),)
    assert read("step 5 900 fps", pattern=r"([\d.]+) fps")[0].values == (pytest.approx(900),)
    for line, pattern in (
        ("speed=12,900", r"speed=([\d.]+)"),
        ("speed=12 900", r"speed=([\d.]+)"),
        ("12,900 fps", r"([\d.]+) fps"),
        ("step 5 | 12 900 fps", r"([\d.]+) fps"),
    ):
        with pytest.raises(StallwatchError, match="the pattern takes only"):
            read(line, pattern=pattern)


def test_a_reference_that_holds_the_printed_numbers_keeps_its_meaning(read):
    saved = (Measure(kind="training", name="step time", unit="", is_time=True, values=(250.0,)),)
    assert gate(saved, read("lap 500ms", pattern=r"lap ([\d.]+)", is_time=True)).gap == 0.5


def test_a_node_that_seems_many_times_faster_is_unlike(read, tmp_path):
    good = read("step_time: 900")
    assert gate(good, read("step_time: 450")).passed
    with pytest.raises(StallwatchError, match="unlike runs of step time"):
        gate(good, (replace(good[0], values=(1500.0, 1.5)),))
    for name, figure in (("good", "900"), ("new", "1.8s")):
        (tmp_path / name).write_text(f"step_time: {figure}\n" * 20)
    done = stallwatch("accept", "--reference", tmp_path / "good", tmp_path / "new")
    assert_one_line(done, 1, "unlike runs", "500 times")


def test_the_throughput_of_a_pcie_link_is_no_result(tmp_path):
    path = tmp_path / "smi.txt"
    path.write_text("        Tx Throughput   : 571 KB/s\n        Rx Throughput   : 636 KB/s\n" * 8)
    done = stallwatch("accept", "--reference", path, path)
    assert done.returncode == 1 and "no result" in done.stderr


def test_an_unknown_ending_is_refused_under_the_users_pattern_unless_that_names_it(read):
    with pytest.raises(StallwatchError, match="not understood"):
        read("lap 40'", pattern=r"lap (\d+)", is_time=True)
    assert read("lap 40'", pattern=r"lap (\d+)'", is_time=True)[0].values == (40,)


def test_a_log_whose_wrapped_lines_cannot_be_joined_is_refused(tmp_path):
    line = "2026-12-25 01:47:03 INFO epoch 1 step {} loss 2.3456 lr 0.0003 step_time: 1.5 min grad_norm 0.91\n"
    others = ("the checkpoint of this epoch has been written to the shared file system in full\n" * 2).replace
    text = "".join(line.format(step) + others("this", word) for step, word in enumerate(("one", "another", "a third")))
    (path := tmp_path / "log").write_text(fold("-s", "-w72")(text * 10))
    with pytest.raises(StallwatchError, match="its lines are wrapped"):
        read_runs([str(path)], Config())
