"""`analyze` on the files of many nodes, whose equal findings are merged into one screen."""

import click
import pytest

from stallwatch.cli.nodes.overview import is_of_many_nodes, overview_text
from stallwatch.cli.offline.analysis import AnalyzeOptions, analysis_of
from stallwatch.config import Config
from stallwatch.probes.files.intake.walk import walk
from stallwatch.probes.files.registry import READERS
from support import job_files
from support.command import stallwatch
from support.files import FAULTS, dmesg, node_folders, xid


def screen(folder, monkeypatch, columns=80):
    monkeypatch.setenv("COLUMNS", str(columns))
    monkeypatch.setenv("LINES", "24")
    analysis = analysis_of([str(folder)], list(walk([str(folder)], READERS)), AnalyzeOptions(Config()))
    assert is_of_many_nodes(analysis)
    return click.unstyle(overview_text(analysis))


@pytest.mark.parametrize("named", [True, False])
def test_equal_findings_are_one_and_odd_nodes_are_named(tmp_path, monkeypatch, named):
    lost, narrow, older = node_folders(tmp_path, 20, named=named)
    lines = screen(tmp_path, monkeypatch).splitlines()
    assert len(lines) < 24 and lines[0] == "20 nodes: 18 with a stall or risk, gpu[0006,0009] to drain."
    assert [line.split()[1] for line in lines if line.startswith("RISK")] == ["pcie-link", "gpu-fault", "pcie-acs"]
    text = " ".join(" ".join(lines).split())
    assert f"what {lost}: " in text and f" {narrow}: " in text and "gpu[0001-0009,0011-0019]" in text
    assert f" {older}: kernel: 5.15.0, against 6.8.0" in text


def test_more_findings_than_lines_are_counted(tmp_path, monkeypatch):
    for name, (_, text) in FAULTS.items():
        for copy in "ab":
            (tmp_path / f"{name}-{copy}").mkdir()
            (tmp_path / f"{name}-{copy}" / "out").write_text(text)
    for code in (13, 31, 43, 48, 62, 63, 64, 74, 92, 94, 95, 119, 120, 140):
        (tmp_path / f"xid{code}").mkdir()
        (tmp_path / f"xid{code}" / "out").write_text(dmesg(xid(code)))
    lines = screen(tmp_path, monkeypatch).splitlines()
    assert len(lines) < 24 and any("more findings: " in line for line in lines)


def test_a_jobs_failure_keeps_its_timeline_among_healthy_nodes(tmp_path, monkeypatch):
    for number in range(14):
        (tmp_path / f"kern-gpu{number}.log").write_text(f"Dec 25 01:47:03 gpu{number} kernel: Linux version 6.8.0\n")
    (tmp_path / "job.log").write_text(job_files.traceback("KeyError: 'a'", 2) + job_files.timeouts(0, 1))
    text = screen(tmp_path, monkeypatch, 110)
    assert "Rank 2 fails: KeyError" in text and "  when " in text


def test_all_prints_each_verdict(tmp_path):
    node_folders(tmp_path, 7)
    merged, whole = (stallwatch("analyze", tmp_path, *flags) for flags in ((), ("--all",)))
    assert [(one.returncode, one.stdout.count("RISK pcie-acs")) for one in (merged, whole)] == [(4, 1), (4, 7)]
