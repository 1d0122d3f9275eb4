"""How `top` shows steps, on simulated figures."""

from msgspec.structs import replace

from stallwatch.cli.top.panels import JOBS, PanelData, panel_lines
from stallwatch.cli.top.sparklines import Sparklines
from stallwatch.cli.top.step_panel import STEPS
from support.step_signals import LINES, steps, training, with_jobs


def rows(panel, *answers, full_screen=False):
    history = Sparklines(answer.signals for answer in answers)
    return [line.plain for line in panel_lines(panel, PanelData(answers[-1].signals, history, 80, full_screen))]


def test_a_slowdown_shows_in_the_sparkline_and_jitter_does_not():
    answers = [training(steps(input=15 + more), goodput=0.79) for more in (0, 6, -6, 0, 60, 60)]
    head, row = rows(STEPS, *answers)
    assert row.split() == ["slurm:8812", "train.py", "360", "ms", "300", "ms", "79%", "▁▁▁▁▃▃"] and len(row) == 80
    assert head.index("goodput") + len("goodput") == row.index("79%") + len("79%")


def test_a_job_that_has_stopped_does_not_show_its_old_step_time():
    _, row = rows(STEPS, training(steps()), training(steps(0, idle_s=42)))
    assert "no step for 42 s" in row and "300 ms" not in row and row.endswith("▁ ")


def test_the_job_that_has_slowed_down_comes_first():
    (one,) = (answer := training(steps())).signals.jobs
    jobs = (one, replace(one, id="pid:2", steps=None), replace(one, id="pid:3", steps=steps(input=99)))
    assert [row.split()[0] for row in rows(STEPS, with_jobs(answer, *jobs))[1:]] == ["pid:3", "slurm:8812"]


def test_the_jobs_page_has_a_bar_of_letters_for_each_rank():
    answer = training(steps(), steps(), steps(input=150, backward=30), steps(phases=None))
    _, _, first, second, third, legend, *_ = rows(JOBS, answer, full_screen=True)
    assert first == "  70 rank 0 python   300 ms " + "i" * 3 + "f" * 15 + "b" * 29 + "o" * 5
    assert second == "  71 rank 1 python   300 ms " + "i" * 26 + "f" * 16 + "b" * 5 + "o" * 5
    assert third.endswith("300 ms phases unknown") and legend == "  i input f forward b backward o optimizer"


def test_the_full_page_has_the_heaviest_lines_or_why_steps_are_unknown():
    page = rows(STEPS, training(steps(lines=(replace(LINES[1], function="\x1b[2J"),))), full_screen=True)
    assert "  5.0% input, 15 ms a step: 27% in \\x1b[2J" in page and max(map(len, page)) == 80
    unknown = training(None, steps_unknown="eBPF needs root")
    assert rows(STEPS, unknown, full_screen=True)[1:] == ["slurm:8812 train.py", "  steps unknown: eBPF needs root"]
