"""The gate on files: real nccl-tests logs, as they are and scaled, and simulated training logs."""

import json
import re
from xml.etree import ElementTree

import pytest

from stallwatch.analyzers.cases.below_reference import ReferenceLimits
from stallwatch.analyzers.cluster.gate import accept
from stallwatch.cli.offline.results import read_runs, saved_reference
from stallwatch.config import Config
from stallwatch.errors import StallwatchError
from stallwatch.probes.files.results.step_times import steady_time
from stallwatch.schema.acceptance import Measure, Reference
from stallwatch.schema.verdicts import Answer
from support.cluster import node, ranks, save
from support.command import PROJECT, answer, assert_one_line, only, shared, stallwatch


def log(name):
    return shared(f"corpus/nccl-tests/{name}.log")


def scaled(path, factor, sizes=range(1 << 40), name="a100-allreduce"):
    def row(match):
        cells = match[0].split()
        cells[-6] = f"{float(cells[-6]) * (factor if int(cells[0]) in sizes else 1):.2f}"
        return "  ".join(cells)

    path.write_text(re.sub(r"(?m)^ +\d+ +\d+ +float.*$", row, log(name).read_text()))
    return path


def measures(*paths):
    return read_runs(list(map(str, paths)), Config()).measures


def gate(good, own):
    return accept(Reference(measures=good), own, Answer(host="", time=""), ReferenceLimits())


@pytest.mark.parametrize(
    ("name", "measure", "value"),
    [
        ("allreduce", "all_reduce", 235.26),
        ("allgather", "all_gather", 223.39),
        ("alltoall", "alltoall", 224.31),
        ("broadcast", "broadcast", 232.81),
        ("reduce", "reduce", 228.38),
        ("reducescatter", "reduce_scatter", 231.52),
    ],
)
def test_a_log_that_does_not_name_its_collective(name, measure, value):
    (found,) = measures(log(f"a100-{name}"))
    assert (found.name, found.values, found.shape["largest size"]) == (f"{measure} busbw", (value,), "8 GiB")


def test_the_columns_give_the_names_that_a_newer_log_has(tmp_path):
    named = log("10node-80gpu-five-tests")
    (bare := tmp_path / "bare").write_text(re.sub(r"# Collective test.*\n", "", named.read_text()))
    assert [one.name for one in measures(bare)] == [one.name for one in measures(named)]


@pytest.mark.parametrize(
    ("factor", "sizes", "status"), [(0.96, range(1 << 40), 0), (0.94, range(1 << 40), 3), (0.2, range(1 << 26), 0)]
)
def test_the_bar_is_95_percent_at_the_largest_size(tmp_path, factor, sizes, status):
    assert (
        gate(measures(log("a100-allreduce")), measures(scaled(tmp_path / "own", factor, sizes))).exit_status() == status
    )


@pytest.mark.parametrize(("words", "cell"), [(" Łódź", ""), (" два слова", ""), ("  later", "  7")])
def test_words_after_the_header_shift_no_column(tmp_path, words, cell):
    text = "# size  count  type  redop  time  algbw  busbw  error  time  algbw  busbw  error"
    (tmp_path / "log").write_text(f"{text}{words}\n  8  2  float  sum  9.0  1.0  1.75  N/A  9.0  1.1  1.9  N/A{cell}\n")
    assert [(one.name, one.values) for one in measures(tmp_path / "log")] == [("all_reduce busbw", (1.75,))]


def test_unlike_and_broken_runs_are_refused(tmp_path):
    text = log("a100-allreduce").read_text()
    for words, changed in {
        "largest size is 1 GiB": text[: text.index("  2147483648     536870912")],
        "ranks is 7": re.sub(r".*Rank +7 .*\n", "", text),
        "has no all_reduce": log("a100-reducescatter").read_text(),
        "wrong values": text.replace(": 0 OK", ": 3 FAILED"),
        "gave no result": text + text[: text.index("#       size")],
        "traceback": "step_time=1\nTraceback (most recent call last):\n",
        "is of training": "step_time=1\n",
        "no result": "hello\n",
        "is empty": "",
    }.items():
        (tmp_path / "own").write_text(changed)
        with pytest.raises(StallwatchError, match=words):
            gate(measures(log("a100-allreduce")), measures(tmp_path / "own"))


@pytest.mark.parametrize(
    ("good", "own", "result", "status"),
    [
        ((100,), (92,), "below", 3),
        ((100, 94, 106), (92,), "within noise", 0),
        ((100,), (88, 101, 93), "within noise", 0),
        ((100, 101, 99), (90, 91, 89), "below", 3),
        ((100,), (40, 100), "too noisy", 5),
        ((100, 101, 99), (91, 77), "too noisy", 5),
        ((100,), (0,), "below", 3),
    ],
)
def test_noise(good, own, result, status):
    found = gate(*((Measure(kind="fio", name="a read", unit="", values=runs),) for runs in (good, own)))
    assert (found.acceptance.outcomes[0].result, found.exit_status(["below-reference"])) == (result, status)


@pytest.mark.parametrize(
    ("line", "name", "value"),
    [
        (
            " iteration 5/ 100 | consumed samples: 80 | elapsed time per iteration (ms): 2500.0 | global batch size: 16"
            " |",
            "step time",
            2.5,
        ),
        ("Epoch 0: 5/100 [00:12<03:50, reduced_train_loss=1.2, train_step_timing in s=2.5]", "step time", 2.5),
        ("step:  5  loss:  8.1  memory: 60GiB(75%)  tps: 12,500  tflops: 400  mfu: 40%", "throughput", 12500),
        ("epoch=0/micro_step=5, RunningAvgSamplesPerSec=9.0, CurrSamplesPerSec=12.5", "throughput", 12.5),
        (
            "{'train_runtime': 80.0, 'train_samples_per_second': 12.5, 'eval_samples_per_second': 99}",
            "throughput",
            12.5,
        ),
        ("iter 5: loss 2.1, time 250.00ms, mfu 30%", "step time", 0.25),
        ("Epoch: [0][5/100]\tTime  0.250 ( 0.300)\tData  0.001 ( 0.010)", "step time", 0.25),
        ("100/100 [======] - 25s 250ms/step - loss: 0.1", "step time", 0.25),
        (" 50%|#####     | 50/100 [00:12<00:12,  4.00it/s]", "step time", 0.25),
        ('{"step": 5, "data_time": 0.01, "step_time_ms": 250}', "step time", 0.25),
        ("2026-12-25 01:47:03 step 5 | loss 2.1 | 12.5k tokens/s", "throughput", 12500),
        ("step 5 loss 2.1 throughput: 1250.5 samples/s", "throughput", 1250.5),
        ("step=5 loss=2.1 tokens/s=12500 lr=3e-4", "throughput", 12500),
        ("step 5: 0.25 s", "step time", 0.25),
    ],
)
def test_training_logs(tmp_path, line, name, value):
    noise = (
        "Loading checkpoint shards: 100%|##| 4/4 [00:01<00:00,  3.1it/s]\neval step_time=9.0\nstart time: 01:47:03\n"
    )
    (path := tmp_path / "log").write_text(noise + f"{line}\n" * 20 + noise)
    assert (measures(path)[0].name, measures(path)[0].values) == (name, (pytest.approx(value),))


def test_warm_up_and_one_checkpoint_do_not_count_but_a_returning_stall_does():
    assert steady_time([60, 5, *[1] * 30, 40, *[1] * 30]) == 1
    assert steady_time([1, 1, 1, 1, 6] * 40) > 1.9
    assert steady_time([*[1] * 49, 60] * 10) > 2 < steady_time([5] * 45 + [1] * 55)


def test_no_figure_is_passed_over(tmp_path):
    for name, text in {
        "good": "step_time=1 tokens/s: 1000\n" * 20,
        "half": "step_time=1 tokens/s: 500\n" * 20,
        "zeros": "tokens/s: 1000\ntokens/s: 0\n" * 20,
    }.items():
        (tmp_path / name).write_text(text)
    assert [
        gate(measures(tmp_path / "good"), measures(tmp_path / name)).acceptance.gap for name in ("half", "zeros")
    ] == [0.5, 0.5]
    drives = [Measure(kind="fio", name=f"nvme{number} read", unit="", values=(3,)) for number in range(2)]
    with pytest.raises(StallwatchError, match="no nvme1 read"):
        gate(drives, drives[:1])


def test_a_saved_reference_gives_causes_differences_and_junit(tmp_path):
    slow = node(ranks(waits=0.0, quota=0.2))
    slow["configuration"] |= {"rdma_firmware": "28.12"}
    del slow["configuration"]["rdma_ports"]
    nodes, saved, junit = save(tmp_path, good=node(), slow=slow), tmp_path / "ref", tmp_path / "junit.xml"
    for name, speed in (("fast", 100), ("own", 70)):
        (tmp_path / name).write_text(f"speed={speed}\n" * 5)
    own = "--pattern", r"speed=(\d+)"
    assert stallwatch("accept", "--save", saved, tmp_path / "fast", "--node", nodes / "good.json", *own).returncode == 0
    found = answer(
        "accept", "--reference", saved, tmp_path / "own", "--node", nodes / "slow.json", "--junit", junit, *own
    )
    result = found["acceptance"]
    assert (found["status"], result["gap"], result["explained"], result["unexplained"]) == (3, 0.3, 0.2, 0.1)
    assert [(one["name"], one["b"]) for one in result["changes"]] == [
        ("rdma_ports", "none"),
        ("rdma_firmware", "28.12"),
    ]
    assert "cpu-quota" in only(found, "below-reference")["remedy"]
    assert "70% of" in ElementTree.parse(junit).find("testsuite/testcase/failure").get("message")
    assert answer("accept", "--reference", saved, tmp_path / "fast", "--node", nodes / "slow.json", *own)["status"] == 0

    assert_one_line(stallwatch("accept", "--reference", saved, tmp_path / "own", "--junit", junit), 1, "--pattern")
    assert ElementTree.parse(junit).getroot().get("errors") == "1"
    assert_one_line(stallwatch("accept", "--save", tmp_path / "own", tmp_path / "fast", *own), 1, "is no reference")
    saved.write_text(json.dumps(json.loads(saved.read_text()) | {"stallwatch_reference": 2}))
    assert_one_line(stallwatch("accept", "--reference", saved, tmp_path / "own", *own), 1, "newer")


@pytest.mark.parametrize("form", ['"1"', "1.5", "true", "null", "0"])
def test_a_format_that_is_no_version_is_damage(tmp_path, form):
    (tmp_path / "ref").write_text(f'{{"stallwatch_reference": {form}}}')
    with pytest.raises(StallwatchError, match=r"is damaged .Expected `int`.*stallwatch_reference"):
        saved_reference(str(tmp_path / "ref"))


def test_a_reference_of_format_1_still_opens():
    (measure,) = saved_reference(str(PROJECT / "tests/recordings/reference-1.json")).measures
    assert (measure.name, measure.values, measure.shape["ranks"]) == ("step time", (0.25, 0.26), "8")
