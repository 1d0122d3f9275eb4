"""What the first screen of `top` must show at each size, and that its columns line up, on simulated nodes."""

import re
from functools import cache

import pytest
from msgspec.structs import replace
from rich.cells import cell_len, set_cell_size

from stallwatch.cli.top.cells import wrapped
from stallwatch.cli.top.overview import overview_lines
from stallwatch.cli.top.pages import PANELS
from stallwatch.cli.top.panels.panel import page_lines
from stallwatch.cli.top.screens import BAR_LINES
from stallwatch.cli.top.state import TopState
from support import top_scenes
from support.request_signals import requests, serving
from support.step_signals import LINES, steps, training, with_jobs
from support.top_scenes import LONG_NAME, POD, WIDE_NAME

eight_ranks, twenty_jobs, server = map(cache, (top_scenes.eight_ranks, top_scenes.twenty_jobs, top_scenes.server))
sizes = pytest.mark.parametrize("size", [(80, 24), (120, 35), (200, 50)], ids=str)


def state_after(*answers):
    state = TopState("test")
    for answer in answers:
        state.add(answer)
    return state


def screen(size, *answers, selected=0):
    """Returns the overview's lines, as far as the terminal shows them."""
    (width, height), state = size, state_after(*answers)
    lines = overview_lines(state.answer, state.panel_data(width), height - BAR_LINES, selected)
    assert len(lines) <= height - BAR_LINES
    return [set_cell_size(line.plain, width) for line in lines]


def page(key, *answers, width=79):
    (panel,) = (panel for panel in PANELS if panel.key == key)
    return [line.plain for line in page_lines(panel, state_after(*answers).panel_data(width, full_screen=True))]


def flat(lines):
    return " ".join(" ".join(lines).split())


def starting(lines, pattern):
    return [line for line in lines if re.match(pattern, line)]


def edges(line, pattern):
    """Returns the columns of the terminal at which the first match begins and ends."""
    match = re.search(pattern, line)
    assert match, (pattern, line)
    return cell_len(line[: match.start()]), cell_len(line[: match.end()])


def assert_aligned(head, rows, left, right):
    """`left` and `right` give, by heading, a pattern for the cells that must begin or end where it does."""
    for side, columns in enumerate((left, right)):
        for heading, cell in columns.items():
            assert {edges(row, cell)[side] for row in rows} == {edges(head, rf"\b{heading}\b")[side]}, heading


@sizes
@pytest.mark.parametrize(("state", "says"), [("healthy", "ok"), ("stalled", "stalled"), ("hung", "hung")])
def test_a_job_of_eight_ranks_shows_its_state_its_fix_every_rank_and_the_gpus(size, state, says):
    lines = screen(size, answer := eight_ranks(state))
    ranks = starting(lines, r"  rank \d ")
    assert lines[0].startswith(f" train.py is {says} ") and [row.split()[1] for row in ranks] == list("01234567")
    assert "8 GPUs: 98% busy" in flat(lines) or len(starting(lines, r"\d 1\d:00.0 +98% +71%")) == 8
    for verdict in answer.verdicts:
        assert verdict.summary in flat(lines) and verdict.remedy.split(". ")[0] in flat(lines)
        assert [int(row.split()[1]) for row in ranks if "at fault" in row] == list(verdict.ranks)
    if state == "hung":
        assert "no step for 23 s" in flat(lines) and "waits for a lock in evict_cache" in ranks[3]
        assert "waits in all-reduce 5121" in ranks[4]
    else:
        right = {"step": r"\d+ ms", "usual": r"(?<=ms) +300 ms", "GPU busy": "98%"}
        assert_aligned(*starting(lines, "j Jobs"), starting(lines, "train.py") + ranks, {"id": "pid:|slurm:"}, right)


@sizes
def test_a_crashed_job_keeps_its_name_and_comes_before_a_stall(size):
    crashed, others = eight_ranks("crashed"), twenty_jobs((7,))
    lines = screen(size, eight_ranks(), crashed)
    assert lines[0].startswith(" train.py has crashed") and starting(lines, "train.py +slurm:8812 +CRASHED")
    lines = screen(size, eight_ranks(), replace(others, verdicts=others.verdicts + crashed.verdicts))
    assert "21 jobs: 1 crashed, 1 stalled, 19 ok" in lines[0] and "rank-crash" in lines[1]


@sizes
def test_of_twenty_jobs_those_in_trouble_come_first_and_the_rest_are_counted(size):
    lines = screen(size, twenty_jobs((0, 1, 19)))
    (head,), rows = starting(lines, "j Jobs"), starting(lines, r"\S+ +(slurm|pod):")
    assert "20 jobs: 3 stalled, 17 ok" in lines[0] and "Ask the operator" in flat(lines)
    assert [row.split()[1] for row in rows[:4]] == ["slurm:9019", "pod:3f9a61c0…", "slurm:9000", "slurm:9002"]
    assert_aligned(head, rows, {"id": "slurm:|pod:", "status": r"STALL|\bok"}, {"step": "300 ms"})
    if size == (200, 50):
        assert len(rows) == 20 and rows[1].startswith(LONG_NAME) and rows[2].startswith(WIDE_NAME)
    elif size == (80, 24):
        assert f"{20 - len(rows)} more jobs, none in trouble" in flat(lines)
        assert re.match(r"finetune\S*…\S*_7.py ", rows[1])


def test_more_trouble_than_fits_is_counted_and_each_verdict_can_be_reached():
    answer = twenty_jobs(tuple(range(20)))
    for selected in (0, 9, 19):
        text = flat(screen((80, 24), answer, selected=selected))
        assert f"> STALL {answer.verdicts[selected].lost.share:.0%} " in text and "Ask the operator" in text
        assert re.search(r"(\d+) more jobs, \1 in trouble", text) and "more verdicts" in text
    assert POD in flat(page("j", answer))


@sizes
def test_a_server_shows_its_latency_beside_the_usual_one(size):
    lines = screen(size, answer := server("stalled"))
    assert lines[0].startswith(" vllm is stalled") and answer.verdicts[0].remedy in flat(lines)
    assert "More replicas on this node will not help" in flat(lines) and "KV cache 40% full" in flat(lines)
    right = {
        "req/s": r" 40\b",
        "p50": "100 ms",
        "p99": "300 ms",
        "usual p99": r"300 ms(?= +20)|(?<=ms) +300 ms(?!.*300)",
    }
    assert_aligned(*starting(lines, "v Servers"), starting(lines, "vllm"), {"status": "STALL"}, right)


def test_a_silent_server_comes_first_and_has_no_green_verdict():
    (busy,), (idle,) = (serving(one).signals.jobs for one in (requests(), requests(0)))
    silent = replace(idle, id=POD, requests=replace(idle.requests, in_flight=3, silent_s=12))
    lines = screen((80, 24), with_jobs(serving(), replace(idle, id="slurm:9999"), busy, silent))
    rows = starting(lines, "vllm")
    assert "3 jobs: 1 not replying, 2 ok" in lines[0] and "no reply for 12 s" in rows[0] and "idle" in rows[2]


@sizes
def test_a_risk_of_the_node_shows_beside_a_healthy_job(size):
    lines = screen(size, eight_ranks("throttled"))
    assert "train.py is ok; the node is at risk" in lines[0] and "drain the node" in lines[1]
    assert starting(lines, "g GPUs +GPU 6: power brake|6 16:00.0 .* power brake")


def test_no_size_breaks_it_or_cuts_a_figure():
    for answer in (eight_ranks("stalled"), twenty_jobs((0, 1)), server()):
        for size in ((1, 3), (40, 10), (47, 13), (54, 24), (63, 17), (150, 20)):
            for row in starting(screen(size, answer), r"  rank \d |\S+ +slurm:"):
                assert not re.search(r" \d+( m)?\s*$", row), row


def test_a_command_is_never_broken_over_two_lines_where_one_holds_it():
    lines = [line.plain for line in wrapped(f"Slow {WIDE_NAME}: `echo 4000 > /sys/block/md0`. Then wait.", 32)]
    assert lines == [f"Slow {WIDE_NAME}:", "`echo 4000 > /sys/block/md0`.", "Then wait."]


def test_a_slowdown_shows_in_the_history_and_jitter_does_not():
    _, row, *_ = page("s", *(training(steps(input=15 + more), goodput=0.79) for more in (0, 6, -6, 0, 60, 60)))
    assert row.split() == ["train.py", "slurm:8812", "ok", "360", "ms", "300", "ms", "79%", "▁▁▁▁▃▃"]


def test_a_tall_screen_charts_the_step_time_of_its_only_job():
    answers = [training(steps(input=15 + more)) for more in (0, 0, 300)]
    bars = [line.partition("│")[2].rstrip() for line in screen((200, 50), *answers) if "│" in line]
    assert bars == [" " * 6 + "███"] * 3 + ["▄" * 6 + "███"] + ["█" * 9] * 3
    assert "600 ms │" in flat(screen((200, 50), *answers)) and "│" not in flat(screen((80, 24), *answers))


def test_before_any_verdict_a_job_that_is_slow_or_has_stopped_is_not_called_ok():
    (one,) = (answer := training(steps())).signals.jobs
    jobs = (one, replace(one, id="pid:2", steps=steps(input=115)), replace(one, id="pid:3", steps=steps(0, idle_s=42)))
    assert "slower" not in flat(screen((80, 24), with_jobs(answer, *jobs)))  # one slow step is no news
    stopped, slow, _ = starting(screen((80, 24), *[with_jobs(answer, *jobs)] * 5), "train.py")
    assert "no steps" in stopped and "no step for 42 s" in stopped and "slower" in slow and "400 ms" in slow


def test_an_evaluation_is_no_trouble():
    assert screen((80, 24), training(steps(0, idle_s=42, evaluation=9000)))[0].startswith(" train.py is evaluating")


@sizes
def test_servers_and_other_jobs_share_the_screen_with_the_troubled_ones_first(size):
    answer, (one,) = twenty_jobs((7,)), server().signals.jobs
    lines = screen(size, with_jobs(answer, *answer.signals.jobs, *(replace(one, id=f"pid:{n}") for n in range(12))))
    assert "32 jobs: 1 stalled, 31 ok" in lines[0] and flat(lines).index("j Jobs") < flat(lines).index("v Servers")
    shown = starting(lines, r"\S+ +(slurm|pod|pid):")
    assert "STALL" in shown[0] and starting(shown, "vllm")
    assert len(shown) + sum(map(int, re.findall(r"(\d+) more (?:job|server)", flat(lines)))) == 32


def test_the_steps_page_has_the_heaviest_lines_and_a_bar_of_letters_for_each_rank():
    signal = steps(lines=(replace(LINES[1], function="\x1b[2J"),))
    lines = page("s", training(signal, steps(), steps(input=150, backward=30), steps(phases=None)))
    first, second, third = (row.split()[-1] for row in starting(lines, r"  rank \d"))
    assert (first, second) == ("i" * 3 + "f" * 18 + "b" * 33 + "o" * 6, "i" * 30 + "f" * 18 + "b" * 6 + "o" * 6)
    assert third == "unknown" and lines[-1].strip() == "i input f forward b backward o optimizer"
    assert "  5.0% input, 15 ms a step: 27% in \\x1b[2J" in lines
    assert "  steps unknown: eBPF needs root" in page("s", training(None, steps_unknown="eBPF needs root"))


def test_the_jobs_page_has_every_part_of_the_ledger_at_80_columns():
    lines = page("j", eight_ranks())
    (head,) = starting(lines, "Share of time")
    rows = lines[lines.index(head) + 1 :][:9]
    assert head.split()[3:] == ["running", "GPU", "CPU", "quota", "disk", "net", "memory", "thread", "sleep"]
    assert_aligned(head, rows, {}, {"running": "27%", "GPU": "73%"})
    assert max(map(cell_len, lines)) <= 79
