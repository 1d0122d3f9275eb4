"""`report` on a simulated job whose steps become slower."""

import re
import sqlite3

import pytest

from stallwatch.cli.reports.incident import Incident
from stallwatch.daemon.history.excerpt import read_excerpt
from stallwatch.samples import JobSteps, Steps
from support.browser import seen
from support.command import stallwatch
from support.history import CALM, Recorder
from support.marks import needs
from support.samples import job, rank
from support.stepping_node import FORWARD, SteppingJob


@pytest.fixture(scope="module", params=["samples", "digests"])
def slowed(request, tmp_path_factory):
    """Its steps take 250 ms for two minutes, 500 ms for one, and 250 ms for one more."""
    with Recorder(path := tmp_path_factory.mktemp("steps") / "a.rec") as recorder:
        training = SteppingJob(job(rank(70, rank=0), rank(71, rank=1), lockstep=True))
        training.play(recorder, 120).play(recorder, 60, extra_s=0.25).play(recorder, 60)
    if request.param == "digests":
        sqlite3.connect(path).executescript("DELETE FROM details; UPDATE segments SET detail_bytes = 0").close()
    return path


def test_the_markdown_has_the_sentence_the_step_time_over_time_and_the_phases(slowed):
    text = stallwatch("report", slowed).stdout
    assert "**Steps:** Steps took 500 ms, up from 250 ms" in text and "50% of the job's time was unexplained" in text
    assert re.search("840 steps of 25[01] ms", text) and "baseline 250 ms, goodput 79%" in text
    assert re.search(r"\| mean step time \| `▅{15,17}█{7,9}▅{7,9}` \| 250 ms to 500 ms \|", text.replace("·", "▅"))
    assert re.search(r"\| its baseline \| `·*▅+` \| 250 ms to 250 ms \|", text)
    assert f"| forward | 39% | 39% {FORWARD} |" in text and "| backward | 44% |" in text


DRIVER = """<iframe src="page.html" width="1200" height="900"></iframe><pre></pre><script>
document.querySelector("iframe").onload = ({target}) => {
  const steps = target.contentDocument.querySelector("#steps");
  const box = (selector) => steps.querySelector(selector).getBoundingClientRect(), lane = box(".chart");
  const label = (y) => [...steps.querySelectorAll(".scale span")].map((one) => [one, one.getBoundingClientRect()])
    .filter(([_, at]) => Math.abs((at.top + at.bottom) / 2 - y) < 3).map(([one]) => one.textContent);
  const line = box(".chart .line"), shade = box(".chart .shade");
  const eighths = (x) => Math.round(8 * (x - lane.left) / lane.width);
  document.querySelector("pre").textContent = "SEEN" + JSON.stringify([
    label(line.top), Math.abs(box(".baseline").bottom - line.bottom) < 2, [shade.left, shade.right].map(eighths),
    steps.querySelector(".row a").textContent, steps.querySelectorAll(".ranks .phase-backward").length,
  ]);
};</script>"""


@needs("chromium")
def test_the_chart_is_drawn_to_its_scale_with_the_stall_marked(slowed, tmp_path):
    stallwatch("report", slowed, "-o", tmp_path / "page.html")
    (driver := tmp_path / "driver.html").write_text(DRIVER)
    assert seen(driver, "--allow-file-access-from-files") == [["500 ms"], True, [4, 6], f"Slower steps in {FORWARD}", 2]


def chart_of(path):
    (section,) = Incident(read_excerpt(path, profiles=True)).steps
    return section.chart


def test_long_steps_make_one_line_over_the_jobs_own_time(tmp_path):
    with Recorder(path := tmp_path / "a.rec") as recorder:
        SteppingJob(CALM, step_s=30, second=240).play(recorder.play(240, CALM), 300)
    (run,) = chart_of(path).steps.points
    assert [value for _, value in run] == [30_000] * 10 and run[0][0] < 0.15


def test_a_step_that_compiles_does_not_flatten_the_chart(tmp_path):
    with Recorder(path := tmp_path / "a.rec") as recorder:
        SteppingJob(CALM).play(recorder, 20, extra_s=19.75).play(recorder, 60)
    chart = chart_of(path)
    assert (chart.grid[-1], chart.cut_peak) == (800, 20_000)


@pytest.mark.parametrize("form", ["html", "markdown"])
def test_unknown_steps_are_given_with_the_reason_and_no_chart(tmp_path, form):
    with Recorder(path := tmp_path / "a.rec") as recorder:
        recorder.play(5, CALM, Steps(jobs=(JobSteps("slurm:8812", reason="its library is stripped"),)))
    text = stallwatch("report", path, "--format", form).stdout
    assert "are unknown: its library is stripped" in text and "mean step time" not in text
