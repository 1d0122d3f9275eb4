"""A job's log with the kernel logs of its nodes gives one first cause. All files are simulated."""

import re

import pytest

from stallwatch.cli.reports import html, markdown
from stallwatch.cli.reports.incident import Incident
from stallwatch.daemon.history.excerpt import Excerpt
from support.files import dmesg, ends, xid
from support.job_errors import started
from support.job_files import CUDA_OOM, saved, timeouts, torchrun, traceback

LAUNCH_FAILURE = "RuntimeError: CUDA error: unspecified launch failure"
LOST = xid(79, "GPU has fallen off the bus.")
# The timeouts are logged at 03:10:00 on January 5, after ten minutes.
STARTS = "".join(started(rank, f"gpu{17 + rank // 8}", 16, f"{0x3B + rank % 8:x}000") for rank in range(16))
OTHERS_TIME_OUT = timeouts(*(rank for rank in range(16) if rank != 9))


def syslog(host, message, time="Jan  5 02:59:59"):
    return f"Jan  5 01:00:00 {host} kernel: eth0: link up\n{time} {host} kernel: {message}\n"


def job(error=LAUNCH_FAILURE):
    return STARTS + traceback(error, 9) + OTHERS_TIME_OUT + torchrun({1: 1}, base=8, host="gpu18")


def alarms(result):
    return sorted((one.case, one.ranks, one.hosts) for one in result.verdicts if one.alarming)


def test_an_xid_a_crash_and_timeouts_are_one_verdict(tmp_path):
    logs = {"job.log": job(), "a.log": syslog("gpu17", "eth0: link up"), "b.log": syslog("gpu18", LOST)}
    result = saved(tmp_path, logs)
    (verdict,) = result.verdicts
    assert (verdict.case, verdict.drain, verdict.ranks, verdict.hosts) == ("gpu-fault", True, (9,), ("gpu18",))
    assert [(one.time, one.host, one.source.removeprefix(f"{tmp_path}/")) for one in verdict.timeline] == [
        ("Jan 5 02:59:59", "gpu18", "b.log:2"),
        ("Jan 5 03:00:00", "gpu18", "job.log:20"),
        ("Jan 5 03:10:00", None, "job.log:21"),
    ]
    assert "Xid 79" in verdict.timeline[0].what and verdict.timeline[2].what == "15 others time out"
    assert {one.case: one.explained_by for one in result.explained} == dict.fromkeys(
        ("rank-crash", "collective-hang"), "gpu-fault"
    )


@pytest.mark.parametrize(
    ("log", "kernel", "case"),
    [
        pytest.param(job(), syslog("gpu17", LOST), "rank-crash", id="on another host"),
        pytest.param(job(), syslog("gpu18", LOST, "Jan  5 01:30:00"), "rank-crash", id="long before"),
        pytest.param(job(), syslog("gpu18", LOST, "Jan  5 03:40:00"), "rank-crash", id="after"),
        pytest.param(job("KeyError: 'boxes'"), syslog("gpu18", LOST), "rank-crash", id="beside a bug of the job"),
        pytest.param(job(CUDA_OOM), syslog("gpu18", LOST), "hbm-pressure", id="beside full device memory"),
    ],
)
def test_a_fault_that_cannot_be_the_cause_stands_apart(tmp_path, log, kernel, case):
    found = alarms(saved(tmp_path, {"job.log": log, "kern.log": kernel}))
    assert [one[:2] for one in found] == [("gpu-fault", ()), (case, (9,))]


def test_a_hang_of_all_ranks_is_put_down_to_the_rank_of_the_lost_gpu(tmp_path):
    logs = {"job.log": STARTS + timeouts(*range(16)), "kern.log": syslog("gpu18", LOST)}
    assert alarms(saved(tmp_path, logs)) == [("gpu-fault", (8,), ("gpu18",))]


@pytest.mark.parametrize("name", ["dmesg-{}.txt", "{}/dmesg.txt"])
def test_a_log_with_no_times_is_placed_by_its_name(tmp_path, name):
    logs = {"job.log": job(), name.format("gpu17"): dmesg("eth0: link up"), name.format("gpu18"): dmesg(LOST)}
    result = saved(tmp_path, logs)
    assert alarms(result) == [("gpu-fault", (9,), ("gpu18",))]
    assert result.verdicts[0].timeline[0].time is None and ends(result)["rank-crash"] == "unchecked"


@pytest.mark.parametrize(
    "kernel", [syslog("gpu18", LOST, "Jan  5 10:59:59"), dmesg(LOST)], ids=["another time zone", "no host and no time"]
)
def test_a_lost_gpu_that_is_not_placed_for_certain_is_the_likely_cause(tmp_path, kernel):
    (verdict,) = saved(tmp_path, {"job.log": job(), "dmesg.txt": kernel}).verdicts
    assert (verdict.case, verdict.ranks) == ("gpu-fault", (9,)) and "That most likely ended rank 9" in verdict.summary


def test_a_story_spans_the_end_of_a_short_month(tmp_path):
    log = re.sub(r"E0?105 03:10", "E0501 00:05", STARTS + OTHERS_TIME_OUT)
    (verdict,) = saved(tmp_path, {"job.log": log, "kern.log": syslog("gpu18", LOST, "Apr 30 23:54:59")}).verdicts
    assert [one.time for one in verdict.timeline] == ["Apr 30 23:54:59", "Apr 30 23:55:00", "May 1 00:05:00"]


def test_a_hang_alone_has_a_timeline(tmp_path):
    (verdict,) = saved(tmp_path, {"job.log": STARTS + OTHERS_TIME_OUT}).verdicts
    assert [(one.time, one.what) for one in verdict.timeline] == [
        ("Jan 5 03:00:00", "Rank 9 does not join a collective"),
        ("Jan 5 03:10:00", "15 others time out"),
    ]


@pytest.mark.parametrize("form", [html, markdown])
def test_a_report_has_the_timeline_and_keeps_a_files_text_as_text(tmp_path, form):
    logs = {"job.log": job("RuntimeError: CUDA error: <img src=x> [a](b)"), "kern.log": syslog("gpu18", LOST)}
    page = form.incident_page(Incident(Excerpt(saved(tmp_path, logs))))
    assert "Jan 5 03:10:00" in page and "15 others time out" in page and "img src" in page
    assert "<img" not in page.replace("\\<", "") and (form is html or "[a](b)" not in page)
