"""What `analyze` makes of a profiler's traces: each cause of an idle GPU, and what only looks like one."""

from functools import partial

import pytest

from support import samples
from support.files import analyzed, ends, of_texts, raised
from support.trace_files import ALL_REDUCE, LOADER, Job, healthy, loads, reads_values, reduces, small_kernels

CASES = ("input-bound", "launch-bound", "sync-bound", "communication-bound")


def pageable(job, _):
    job.copy(5000, "HtoD (Pageable -> Device)")
    healthy(job, _)


def reads_tensors(job, _):
    job.launch(2000, times=5)
    job.copy(5000, "DtoH (Device -> Pageable)")


def works_after_one_wait(job, _):
    healthy(job, _)
    job.work(5000)


def reduces_on_host(job, _):
    healthy(job, _)
    job.event("user_annotation", "gloo:all_reduce", job.now, 20_000, tid=71)
    job.work(20_000)
    healthy(job, _)


FAULTS = {
    loads: ("input-bound", 0.5, "DataLoader"),
    pageable: ("input-bound", 0.33, "pin_memory"),
    reads_values: ("sync-bound", 0.4, "aten::item"),
    reads_tensors: ("sync-bound", 0.33, "Device -> Pageable"),
    works_after_one_wait: ("sync-bound", 0.33, "aten::item"),
    small_kernels: ("launch-bound", 0.8, "aten::mm"),
    reduces: ("communication-bound", 0.5, "AllReduce"),
    reduces_on_host: ("communication-bound", 0.5, "gloo:all_reduce"),
}


@pytest.mark.parametrize("count", [2, 5])
@pytest.mark.parametrize("step", FAULTS, ids=lambda step: step.__name__)
def test_a_cause_is_a_stall_with_its_share_and_its_operator(tmp_path, step, count):
    case, share, words = FAULTS[step]
    (verdict,) = of_texts(tmp_path, Job().steps(step, count).text()).verdicts
    assert (verdict.case, verdict.kind, verdict.ranks, verdict.drain) == (case, "stall", (), False)
    assert verdict.lost.share == pytest.approx(share, abs=0.02)
    assert words in verdict.summary + verdict.remedy


def hidden_loader(job, _):
    job.work(5000, LOADER)
    job.launch(2000, times=5)


def prefetches(job, _):
    job.event("user_annotation", LOADER, job.now, 10_000, tid=71)
    healthy(job, _)


def hidden_launches(job, _):
    job.launch(10_000)
    job.launch(4, times=100)
    job.wait()


def overlaps(job, _):
    job.launch(9000, ALL_REDUCE, stream=20)
    job.launch(10_000, overlaps=True)
    job.wait()


def replays_a_graph(job, _):
    job.work(10, "aten::copy_", "cpu_op")
    job.call("cudaGraphLaunch", 30)
    for _ in range(100):
        job.run(20)
        job.done[7] += 2


def warms_up(job, number):
    job.launch(4, times=200 * (number == 0))
    job.work(50_000 * (number == 0), LOADER)
    healthy(job, number)


def compiles(job, _):
    healthy(job, _)
    job.work(30_000, "_compile.compile_inner (dynamo_timed)")


@pytest.mark.parametrize(
    "step", [healthy, hidden_loader, prefetches, hidden_launches, overlaps, replays_a_graph, warms_up, compiles]
)
@pytest.mark.parametrize("count", [2, 5])
def test_a_look_alike_rules_the_cases_out(tmp_path, step, count):
    result = of_texts(tmp_path, Job(rank=0).steps(step, count).text())
    assert not result.verdicts and set(CASES) <= set(result.ruled_out)


@pytest.mark.parametrize("marked", [True, False])
@pytest.mark.parametrize("name", [LOADER, None])
def test_one_long_gap_is_a_note(tmp_path, name, marked):
    def step(job, number):
        job.work(100_000 * (number == 2), name if number == 2 else None)
        healthy(job, number)

    result = of_texts(tmp_path, Job().steps(step, marked=marked).text())
    assert not raised(result) and ends(result)["input-bound"] == "note"


def test_a_wait_for_an_idle_gpu_is_not_the_cause(tmp_path):
    def step(job, _):
        small_kernels(job, _)
        job.work(30)
        job.wait()

    assert raised(of_texts(tmp_path, Job().steps(step).text())) == {"launch-bound"}


@pytest.mark.parametrize("mark", ["Optimizer.step#SGD.step", None])
def test_without_the_profilers_steps_the_optimizer_or_the_loader_marks_them(tmp_path, mark):
    result = of_texts(tmp_path, Job().steps(lambda job, n: (loads(job, n), job.work(5, mark)), 5, marked=False).text())
    assert raised(result) == {"input-bound"}
    assert result.inputs[0].facts["step_ms"] == pytest.approx(20, abs=0.1)


def test_a_verdict_cites_the_waiting_call_and_names_the_python_function(tmp_path):
    def step(job, _):
        start = job.now
        reads_values(job, _)
        job.event("python_function", "train.py(31): log_loss", start, job.now - start)
        job.event("python_function", "torch/_tensor.py(9): __float__", start, job.now - start - 1)

    text = Job().steps(step).text()
    (verdict,) = of_texts(tmp_path, text).verdicts
    assert verdict.summary.endswith("aten::item in train.py(31): log_loss")
    assert "cudaStreamSynchronize" in text.splitlines()[int(verdict.evidence[0].source.rpartition(":")[2]) - 1]


@pytest.mark.parametrize("lacks", ["kernel", "cuda_runtime"])
def test_what_a_trace_lacks_is_unchecked(tmp_path, lacks):
    played = Job().steps(loads)
    played.events = [event for event in played.events if event["cat"] != lacks]
    result = of_texts(tmp_path, played.text())
    assert not raised(result) and not set(CASES) & set(result.ruled_out)
    assert "CPU and CUDA activities" in result.collect
    assert ends(result)["input-bound"] == ("note" if lacks == "kernel" else "unchecked")


def test_kernels_that_were_not_recorded_are_no_idle_time(tmp_path):
    played = Job().steps(lambda job, _: (job.launch(30, times=20), job.launch(900, "lost"), job.wait()))
    played.events = [event for event in played.events if event["name"] != "lost"]
    assert {ends(of_texts(tmp_path, played.text()))[case] for case in CASES} == {"unchecked"}


def of_ranks(folder, delay_of, collective=1000, ranks=range(4), delay_in=None):
    """Each collective ends when the last rank has joined it. The ranks' clocks differ."""

    def step(rank, job, number):
        own, most = delay_of(rank, number), max(delay_of(other, number) for other in range(4))
        job.work(own if delay_in else 0, delay_in if own else None)
        reduces(job, number, 10_000 + (0 if delay_in else own), collective + most - own)

    for rank in ranks:
        (folder / f"{rank}.json").write_text(Job(rank, start=1e12 * rank).steps(partial(step, rank)).text())
    return analyzed(folder)


@pytest.mark.parametrize("late", [(2,), (0, 3)])
def test_the_ranks_that_come_last_are_blamed_and_not_the_collectives(tmp_path, late):
    result = of_ranks(tmp_path, lambda rank, _: 9000 * (rank in late))
    (verdict,) = result.verdicts
    assert (verdict.case, verdict.ranks, verdict.lost.share) == ("straggler", late, pytest.approx(0.45, abs=0.01))
    assert "its kernels" in verdict.summary and "communication-bound" in result.ruled_out


def test_a_late_ranks_own_cause_is_named_and_not_charged_again(tmp_path):
    result = of_ranks(tmp_path, lambda rank, _: 30_000 * (rank == 1), delay_in=LOADER)
    told = [(verdict.case, verdict.kind, verdict.ranks) for verdict in result.verdicts]
    assert told == [("straggler", "stall", (1,)), ("input-bound", "risk", (1,))]


def test_a_late_hosts_work_after_a_wait_is_only_a_straggler(tmp_path):
    result = of_ranks(tmp_path, lambda rank, _: 30_000 * (rank == 1), delay_in="log_images")
    assert raised(result) == {"straggler"} and "log_images" in result.verdicts[0].summary


def test_equal_ranks_with_long_collectives_have_no_straggler(tmp_path):
    result = of_ranks(tmp_path, lambda rank, _: 100 * rank, collective=10_000)
    assert [verdict.case for verdict in result.verdicts] == ["communication-bound"] and "straggler" in result.ruled_out


@pytest.mark.parametrize("is_late", [lambda rank, step: rank == step, lambda rank, step: rank == step == 2])
def test_ranks_that_are_late_by_turns_or_once_are_not_blamed(tmp_path, is_late):
    assert not raised(of_ranks(tmp_path, lambda rank, step: 15_000 * is_late(rank, step)))


def test_some_ranks_do_not_rule_a_straggler_out(tmp_path):
    assert ends(of_ranks(tmp_path, lambda *_: 0, ranks=(0, 1)))["straggler"] == "unchecked"


def test_traces_of_two_jobs_are_judged_apart(tmp_path):
    result = of_texts(tmp_path, Job().steps(loads).text(), Job().steps(healthy).text())
    (verdict,) = result.verdicts
    assert verdict.summary.startswith("file0: ") and verdict.lost.share == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize("case", ["sync-bound", "communication-bound"])
def test_a_live_node_is_told_to_take_a_trace(case):
    assert samples.Player().play(5, samples.job(samples.rank())).outcome(case) == "only a trace shows it"
