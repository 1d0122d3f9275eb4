"""A file that stops short settles nothing that it does not show, and the answer never asks for what was given."""

import json
import re

import pytest

from stallwatch import StallwatchError
from stallwatch.probes.files import reader
from stallwatch.probes.files.intake import text as intake
from support.command import shared
from support.files import analyzed, dmesg, ends, lspci, nccl, of_texts, perf_script, raised, smi


def hints(result):
    return " ".join(entry.enable or "" for entry in result.unchecked)


def test_a_hex_dump_that_stops_before_acs_leaves_it_unchecked():
    assert ends(analyzed(shared("field/lspci-g.txt")))["pcie-acs"] == "unchecked"


@pytest.mark.parametrize(
    ("change", "end"),
    [
        (lambda text: re.sub(r".*ACSC.*\n", "", text), "unchecked"),
        (lambda text: re.sub(r".*(ACSC|Access Control).*\n", "", text), "unchecked"),
        (
            lambda text: re.sub(r".*ACSC.*\n", "", text).replace("Access Control Services", "Power Budgeting"),
            "ruled out",
        ),
    ],
    ids=["named with no settings", "no extended capabilities", "bridges that lack it"],
)
def test_acs_is_ruled_out_only_by_a_listing_that_would_show_it(tmp_path, change, end):
    assert ends(of_texts(tmp_path, change(lspci(acs="+"))))["pcie-acs"] == end


def test_a_bug_report_is_not_asked_for_again():
    (verdict,) = analyzed(shared("field/support-b.txt")).verdicts
    assert (verdict.drain, verdict.hosts) == (True, ("egret-9",)) and "nvidia-bug-report" not in verdict.remedy


def test_a_remedy_points_to_the_kernel_log_that_was_given(tmp_path):
    profile = perf_script((50, 7, "arm_smmu_cmdq_issue_cmdlist;iommu_unmap"), (200, 7, "vfs_read"))
    (verdict,) = of_texts(tmp_path, profile, dmesg("found companion CMDQV device: NVDA200C:00")).verdicts
    assert "dmesg" not in verdict.remedy and "`grep -i cmdq` on the kernel log that you have" in verdict.remedy


@pytest.mark.parametrize(
    ("text", "request_for_it", "instead"),
    [
        (dmesg("eth0: up"), "dmesg", "add the output of `nvidia-smi -q`"),
        (lspci().partition("02:00.0")[2], "sudo lspci", "of the whole host"),
        (smi(generation=1, busy=0), "nvidia-smi -q", "while the job runs"),
        (nccl("Launch mode Parallel"), "NCCL_DEBUG=INFO", "from all ranks"),
        ("Personalities : [raid1]\nmd0 : active raid1 sda1[0]\n", "/proc/mdstat", "has to be whole"),
    ],
    ids=["dmesg", "lspci", "nvidia-smi", "NCCL", "mdstat"],
)
def test_a_hint_says_what_a_given_file_lacks(tmp_path, text, request_for_it, instead):
    result = of_texts(tmp_path, text)
    assert request_for_it not in hints(result) and instead in hints(result)


def test_no_healthy_field_input_gets_an_alarm():
    entries = json.loads(shared("field/expected.json").read_text())
    for entry in (one for one in entries if one["quiet"] == "all" and not one["raise"] and not one.get("raise_any")):
        try:
            assert not raised(analyzed(shared(f"field/{entry['file']}"))), entry["file"]
        except StallwatchError as error:
            assert "no kind" in str(error)


def test_command_output_that_is_too_long_to_read_whole_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(intake, "CHUNK_BYTES", 4000)
    monkeypatch.setattr(reader, "MAX_OUTPUT_CHARS", 4000)
    (skipped,) = of_texts(tmp_path, lspci() * 10).skipped
    assert skipped.reason.startswith("only the first") and skipped.reason.endswith("lspci")
