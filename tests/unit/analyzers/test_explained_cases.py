"""A case that another explains is told apart from one that could not be checked, and from one that is ruled out."""

from msgspec.structs import replace

from stallwatch.analyzers.answer.builder import AnswerBuilder
from stallwatch.analyzers.answer.tenant_view import for_owner
from stallwatch.cli.commands.slurm import summary_text
from stallwatch.cli.render import answer_text, unchecked_lines
from stallwatch.samples import Jobs
from stallwatch.samples.devices import Gpu, Gpus
from stallwatch.schema.verdicts import Silence
from support.command import answer, stallwatch, unchecked
from support.history import Recorder
from support.metrics import Metered
from support.samples import Player, job, rank

ADDRESS = "0000:18:00.0"
IDLE = Gpus(gpus=(Gpu(address=ADDRESS, utilisation=0.0, sm_active=0.0, memory_bytes=100, used_bytes=60),))
BUSY = Gpus(gpus=(replace(IDLE.gpus[0], utilisation=1.0, sm_active=0.9),))
THROTTLED = job(rank(running=0.5, quota=0.5, accelerators=(ADDRESS,)))
LINE = "gpu-starved: explained by cpu-quota"


def test_idle_gpus_under_a_quota_are_explained_by_it():
    player = Metered().play(12, IDLE, THROTTLED)
    told = player.answer()
    assert [(one.case, one.explained_by) for one in told.unchecked if one.explained_by] == [
        ("gpu-starved", "cpu-quota")
    ]
    assert LINE in answer_text(told) and "gpu-starved" not in str(unchecked_lines(told))
    assert 'case_state{case="gpu-starved",state="checked"}' in player.series()


def test_the_owner_of_the_job_reads_the_same():
    text = summary_text(for_owner(Player().play(12, IDLE, THROTTLED).answer(), "slurm:8812"), "8812")
    assert LINE in text and text.count("gpu-starved") == 1


def test_a_required_case_that_is_explained_was_checked():
    player = Player()
    player.silences = [Silence(id="s", reason="known", until="2100-01-01T00:00:00Z", case="cpu-quota")]
    assert player.play(12, IDLE, THROTTLED).answer().exit_status(["gpu-starved"]) == 0


def test_another_jobs_symptom_is_none_of_ours():
    ours = replace(job(rank(5)).jobs[0], id="pid:5")
    engine = Player().play(12, IDLE, Jobs(jobs=(*THROTTLED.jobs, ours))).engine
    assert "gpu-starved" in AnswerBuilder(["pid:5"]).add(engine).answer(engine, {}, 5).ruled_out


def test_a_history_and_its_reports_keep_it_after_the_stall_is_over(tmp_path):
    with Recorder(path := tmp_path / "job.rec") as recorder:
        recorder.play(20, IDLE, THROTTLED).play(100, BUSY, job(rank(accelerators=(ADDRESS,))))
    result = answer("analyze", path)
    assert unchecked(result)["gpu-starved"]["explained_by"] == "cpu-quota"
    report = stallwatch("report", path).stdout
    assert LINE in report and f"unchecked: {len(result['unchecked']) - 1}" in report
    stallwatch("report", path, "-o", page := tmp_path / "report.html")
    assert LINE in page.read_text()
