"""How `top` names jobs and ranks, and counts things."""

from msgspec.structs import replace

from stallwatch.cli.top.panels import CPUS, JOBS, PanelData, panel_lines
from stallwatch.cli.top.screens import OverviewScreen
from stallwatch.cli.top.sparklines import Sparklines
from stallwatch.cli.top.state import TopState
from support.samples import Player, cpu_load, job, rank


def answer():
    return Player().play(5, job(rank()), cpu_load(0.5)).answer()


def rows(width, full_screen=False, **fields):
    signals = answer().signals
    (one,) = signals.jobs
    one = replace(one, ranks=(replace(one.ranks[0], pid=4712, name="python", rank=fields.pop("rank", None)),), **fields)
    return [
        line.plain
        for line in panel_lines(JOBS, PanelData(replace(signals, jobs=(one,)), Sparklines(), width, full_screen))
    ]


def test_a_job_shows_its_script_and_its_user_at_80_columns():
    head, row = rows(80, id="pid:1234567", name="train.py", user="alice")
    assert row.startswith("pid:1234567 train.py (alice) ") and len(row.rstrip()) <= 80
    assert head.index("run") == row.index("100")


def test_a_long_id_is_cut_before_the_name_and_shown_whole_on_the_jobs_page():
    pod = {"id": "pod:3f9a61c0-7b2e-4c1d-9a55-0123456789ab", "name": "train.py", "user": "alice"}
    assert rows(80, **pod)[1].startswith("pod:3f9a61c… train.py (alice)")
    assert rows(80, full_screen=True, **pod)[2].strip() == f"{pod['id']} train.py (alice)"


def test_a_rank_shows_its_number_where_that_is_known():
    assert rows(80, full_screen=True, rank=0)[2].startswith("  4712 rank 0 python")
    assert rows(80, full_screen=True)[2].startswith("  4712 python")


def test_one_of_a_kind_is_singular():
    one_case = replace(answer(), ruled_out=("cpu-quota",))
    assert " 1 case ruled out" in OverviewScreen(TopState("test"))._coverage_text(one_case).plain
    assert panel_lines(CPUS, PanelData(one_case.signals, Sparklines(), 80))[-1].plain.startswith("1 CPU ")


def test_the_overview_shows_the_ranks_of_a_nodes_only_job():
    signals = Player().play(5, job(rank(70, rank=0), rank(80, rank=1))).answer().signals
    _, _, *ranks = (line.plain for line in panel_lines(JOBS, PanelData(signals, Sparklines(), 80)))
    assert [line.split()[:3] for line in ranks] == [["70", "rank", "0"], ["80", "rank", "1"]]
