"""What a report tells a reader who was not there: the first screen, the tense, the cards, commands and waits."""

import os
import re
import sqlite3
import subprocess
import time
from pathlib import Path

import pytest
from msgspec.structs import replace

from stallwatch import wire
from stallwatch.analyzers.registry import CASES
from stallwatch.cli.reports import html, markdown
from stallwatch.cli.reports.aftermath import Aftermath
from stallwatch.cli.reports.cards import length_text
from stallwatch.cli.reports.incident import Incident, read_incident
from stallwatch.cli.reports.quotes import quotation
from stallwatch.cli.reports.remedies import LEFT_OUT, actions
from stallwatch.config import Config, PriceConfig, StoreConfig
from stallwatch.daemon.history.excerpt import Excerpt
from stallwatch.daemon.history.pins import add_pin
from stallwatch.daemon.history.reader import ALL
from stallwatch.samples import Exits, Holder, JobExits, Jobs, Pauses, Pool, Quota, RankExit, Stack
from stallwatch.schema.verdicts import Answer, Lost, Verdict
from stallwatch.util.times import Range
from support.command import PROJECT, assert_one_line, stallwatch
from support.history import CALM, CROWDED, THROTTLED, Recorder, at
from support.pauses import LOCKED, paused, snapshot, waiting
from support.request_signals import BY_THE_HOST
from support.samples import START, fed, job, loader, outcome, rank

pytestmark = pytest.mark.usefixtures("berlin")
PRESENT = re.compile(r"\b(is|are|has|loses|losing|takes?|waits?|holds|runs)\b")
HALF = Lost(share=0.5, seconds=30.0, recent_share=0.5)
BOOT = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
GPU = {"accelerators": ("0000:10:00.0",)}


def verdict(case="cpu-quota", since=0, until=60, **fields):
    defaults = {
        "id": f"{case}{since}",
        "kind": "stall",
        "owner": "node",
        "subject": "x1",
        "job": "slurm:1",
        "lost": HALF,
    }
    defaults |= {"summary": "Job 1 loses 50% of its time to x1, which is slow", "remedy": "Mend it.", "verify": "Look."}
    times = {"since": at(since), "until": until and at(until), "state": "closed" if until else "open"}
    return Verdict(case=case, **times, **defaults | fields)


def incident_of(*verdicts):
    return Incident(Excerpt(Answer(host="gpu-17", time=at(9000), verdicts=verdicts)))


def read(path, within=ALL):
    return read_incident(path, within)


def test_the_first_screen_tells_a_closed_incident_in_the_past_tense(tmp_path):
    held = rank(running=0.5, cpu_wait=0.5, holders=(Holder(pid=9, name="backup", wait_s=0.5),), **GPU)
    with Recorder(path := tmp_path / "a.rec", Config(price=PriceConfig(gpu_hour=36))) as recorder:
        recorder.play(10, job(rank(**GPU), user="alice")).play(40, job(held, user="alice")).play(20, Jobs())
    incident = read(path)
    assert incident.title == "Job 8812 lost 20 s to competition for the CPUs from backup."
    assert dict(incident.facts()) == {
        "Job": "8812 (python, alice), with 1 GPU on this node",
        "When": "2026-09-21 16:13:30 to 16:14:10 CEST (UTC+02:00), for 40 s.",
        "Cost": "20 s (0.00556 GPU-hours, 0.20 USD) lost, 50% of the job's time while it lasted.",
        "Cause": "Competition for the CPUs from backup.",
        "Status": "Over since 2026-09-21 16:14:10 CEST (UTC+02:00). The job has ended.",
        "Who should act": "The node's operator, so that it does not return.",
    }
    for page in (markdown.incident_page(incident), html.incident_page(incident)):
        assert " loses " not in page and "chrt" not in page and "Let backup run only when a CPU is free." in page


def test_an_open_stall_is_in_the_present_tense_with_its_command(tmp_path):
    with Recorder(path := tmp_path / "a.rec") as recorder:
        recorder.play(10, CROWDED)
    incident = read(path)
    assert incident.title == "Job 8812 is losing 50% of its time to competition for the CPUs from backup."
    assert "Not over at 2026-09-21 16:13:30" in dict(incident.facts())["Status"]
    assert "`chrt -a --idle -p 0 9`" in dict(incident.cards[0].actions())["Next"]


def test_a_healthy_period_asks_nobody_to_act_and_an_unjudged_one_does_not_say_so(tmp_path):
    with Recorder(path := tmp_path / "a.rec") as recorder:
        recorder.play(5, CALM)
    assert dict(read(path).facts())["Who should act"].startswith("Nobody") and incident_of().facts() == []


@pytest.mark.parametrize("case", [*CASES, "of-another-version"])
def test_every_case_has_a_past_tense_with_or_without_a_culprit_or_a_loss(case):
    assert case not in CASES or CASES[case].cause
    for fields in ({}, {"culprit": "y2"}, {"kind": "risk", "lost": None, "job": None}, {"requests": BY_THE_HOST}):
        (card,) = incident_of(verdict(case, **fields)).cards
        facts = dict(card.facts(in_full=True))
        own_words = [card.headline, facts["When"], facts["Cost"], *([facts["Cause"]] if card.event != "crash" else [])]
        unquoted = re.sub("“.*?”", "", " ".join(own_words))
        assert not PRESENT.search(unquoted) and "None" not in unquoted


@pytest.mark.parametrize(
    ("summary", "quoted"),
    [
        ("Job 1 loses 9.1% of its time to x; rank PID 7 holds up the others, it has come 2 times, lately 80%", "to x"),
        (
            "Job 1 loses 31% of its time to x; y is in z; steps take 1.2 s, up from 9 ms, it has eased",
            "to x; y is in z",
        ),
        ("Job 1 (a.py) has made no step for 2.5 s. Rank 0 waits in all-reduce 2.", "Rank 0 waits in all-reduce 2"),
        (
            "a's p99 latency is 1.9 s, up from 1.2 s. Its load has risen. More replicas would help.",
            "Its load has risen",
        ),
        ("Words of another version", "Words of another version"),
    ],
)
def test_a_quotation_keeps_the_cases_own_words(summary, quoted):
    assert re.findall("“(.*)”", quotation(verdict(summary=summary), "01:47")) == [quoted]


def test_a_recording_of_the_first_release_is_told_in_the_past_tense():
    incident = read(PROJECT / "tests/recordings/format-1.rec")
    closed = [card for card in incident.cards if card.lead.until]
    assert closed and not any(PRESENT.search(card.headline) for card in closed)


def two_jobs(jobs):
    (first,) = jobs.jobs
    second = replace(first, id="slurm:8813", pids=(80,), ranks=(replace(first.ranks[0], pid=80, tid=80, cpu=1),))
    return replace(jobs, jobs=(first, second))


def test_bouts_returns_restarts_and_several_jobs_are_one_card(tmp_path):
    calm, crowded = two_jobs(CALM), two_jobs(CROWDED)
    with Recorder(path := tmp_path / "a.rec") as recorder:
        recorder.play(10, crowded).play(70, calm).play(10, crowded)
    with Recorder(path, second=5000) as recorder:
        recorder.play(10, calm)
    with Recorder(path, second=10000) as recorder:
        recorder.play(10, crowded).play(15, calm).play(10, THROTTLED).play(15, calm)
    incident = read(path)
    contention, quota = incident.cards
    assert (len(contention.cause.verdicts), quota.lead.case) == (4, "cpu-quota")
    assert incident.title == "2 jobs lost 30 s to competition for the CPUs from backup."
    assert contention.when.startswith("3 times, from 2026-09-21 16:13:20 to 19:00:10")
    assert [len(spans) for _, spans in incident.timeline.bars(incident.cards)] == [3, 1]
    assert html.incident_page(incident).count('class="card"') == 2


def test_different_causes_of_one_case_keep_their_cards():
    risk = {"kind": "risk", "lost": None, "job": None}
    cards = incident_of(
        verdict("storage-latency", 0, subject="sda"),
        verdict("storage-latency", 1, subject="sdb"),
        verdict("storage-health", 2, remedy="Check the fans.", **risk),
        verdict("storage-health", 3, remedy="Replace it.", **risk),
        verdict("python-gc", 4, owner="job"),
        verdict("python-gc", 5, owner="job", job="slurm:2"),
    ).cards
    assert len(cards) == 6


def test_a_hang_is_one_card_with_its_straggler_and_the_crash_that_ended_it():
    of_rank = {"owner": "job", "ranks": (2,)}
    ended = "Rank 1 of job 1 gave up waiting for other ranks. Until then: Rank 1 waits."
    incident = incident_of(
        verdict("straggler", 0, 12, lost=replace(HALF, seconds=12.0), **of_rank),
        verdict("collective-hang", 12, 600, lost=replace(HALF, seconds=588.0), culprit="save (a.py:3)", **of_rank),
        verdict("straggler", 15, 16, lost=replace(HALF, seconds=0.0), **of_rank),
        verdict("rank-crash", 601, 630, kind="risk", lost=None, summary=ended, **of_rank),
        verdict("rank-crash", 4000, 4030, kind="risk", lost=None, **of_rank),
    )
    hang, crash = incident.cards
    assert hang.headline == "Job 1 hung for 10 min, held up by rank 2 in save (a.py:3)."
    assert hang.details()[1:] == [("Then", ended.partition(" Until")[0]), ("Also seen as", "straggler")]
    assert crash.headline == "Job 1 crashed."


def test_a_crash_comes_before_a_small_stall_and_after_a_long_one():
    crash = verdict("rank-crash", kind="risk", lost=None, job="slurm:2")
    long = verdict("storage-latency", lost=replace(HALF, seconds=4000.0))
    assert [card.lead.case for card in incident_of(verdict(), crash, long).cards] == [
        long.case,
        crash.case,
        "cpu-quota",
    ]


def test_a_small_cause_that_is_not_over_comes_right_after_the_worst():
    sizes = {"sda": 900.0, "sdb": 500.0, "sdc": 5.0}
    verdicts = [
        verdict(
            "storage-latency",
            id=disk,
            subject=disk,
            until=None if seconds < 9 else 60,
            lost=replace(HALF, seconds=seconds),
        )
        for disk, seconds in sizes.items()
    ]
    incident = incident_of(*verdicts)
    assert [card.lead.subject for card in incident.cards] == ["sda", "sdc", "sdb"]
    assert incident.lead == "That is the worst of 3 causes in this report, and 1 of the others is not over."


def test_a_real_hang_and_crash_are_over_once_their_job_has_gone(tmp_path):
    with Recorder(path := tmp_path / "a.rec") as recorder:
        paused(waiting(0), snapshot(1, "lock", LOCKED), player=recorder).play(2, Jobs(), Pauses())
    (hang,) = read(path).cards
    assert re.fullmatch(
        r"Job 8812 hung for \d+ s, held up by rank 1 in evict_cache \(app/cache.py:88\).", hang.headline
    )
    assert hang.actions()[0][1].startswith("Find who holds that lock in the stacks below;")
    crash = Exits(jobs=(JobExits(id="slurm:8812", ranks=(RankExit(pid=70, rank=0, left=5.2, ended=5.2, signal=11),)),))
    with Recorder(path := tmp_path / "b.rec") as recorder:
        recorder.play(5, job(rank(70, rank=0)), Exits()).play(1, Jobs(), crash)
    facts = dict(read(path).facts())
    assert (facts["Cause"], facts["Status"]) == ("Rank 0 of job 8812 died of SIGSEGV.", "The job has ended.")


def test_a_stall_that_was_cut_off_by_a_gap_is_not_called_over_since_then(tmp_path):
    with Recorder(path := tmp_path / "a.rec") as recorder:
        recorder.play(10, THROTTLED)
    with Recorder(path, second=5000) as recorder:
        recorder.play(12, CALM)
    assert "when the node stopped being watched" in dict(read(path).facts())["Status"]


QUOTA = Quota(cgroup="/job", limit_file="/sys/fs/cgroup/job/cpu.max", period_us=100000, cpus=1.0, throttled_s=0.3)


@pytest.mark.parametrize(
    ("remedy", "kept"),
    [
        ("Move it off: `taskset -a -pc 2-3 4711`. It then competes there.", "Move it off. It then competes there."),
        ("Set it. Widen it: `for p in 7 8; do taskset -a -pc 0-9 $p; done`, but take care.", "Set it. Widen it."),
        ("Make f (a.py:1) cheaper. `stallwatch flame --pid 7 -o job.svg` shows all.", "Make f (a.py:1) cheaper."),
        ("`kill -CONT` lets it go on.", CASES["cpu-quota"].page.fix),
    ],
)
def test_a_cause_that_is_over_has_no_command_for_a_process(remedy, kept):
    assert actions(verdict(remedy=remedy), Aftermath(0)) == [("If it returns", f"{kept} ({LEFT_OUT})")]
    assert actions(verdict(until=None, remedy=remedy), Aftermath(0))[0] == ("Next", remedy)


def test_a_backquote_in_a_name_hides_no_command():
    moved = verdict(culprit="a`b", remedy="Move a`b off: `taskset -a -pc 2 9`.")
    assert actions(moved, Aftermath(0)) == [("If it returns", f"Move a'b off. ({LEFT_OUT})")]


def test_a_cgroups_command_goes_with_its_job_and_a_nodes_stays():
    quota = replace(outcome("cpu-quota", job(rank(running=0.7, quota=0.3), quotas=(QUOTA,))), state="closed")
    running, ended = Aftermath(0, {"slurm:8812": (70,)}), Aftermath(0, {})
    assert "cpu.max" in actions(quota, running)[0][1] and "cpu.max" not in actions(quota, ended)[0][1]
    of_node = "Slow it: `echo 4000 > /sys/block/md0/md/sync_speed_max`."
    assert actions(verdict(remedy=of_node), ended) == [("If it returns", of_node)]


def test_on_its_own_node_an_open_verdict_has_no_command_for_a_process_that_has_ended_since(tmp_path):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as hog:
        held = rank(os.getpid(), 0.5, 0.5, holders=(Holder(pid=hog.pid, name="hog", wait_s=0.5),))
        with Recorder(path := tmp_path / "a.rec", boot=BOOT) as recorder:
            recorder.offset_s = time.time() - START
            recorder.play(6, job(held))
        assert f" {hog.pid}`" in markdown.incident_page(read(path))
    redacted = stallwatch("report", path, "--redact").stdout
    assert all(LEFT_OUT in page and "chrt" not in page for page in (markdown.incident_page(read(path)), redacted))


def test_a_job_that_is_only_no_longer_watched_is_not_said_to_have_ended(tmp_path):
    throttled = job(rank(os.getpid(), running=0.7, quota=0.3))
    named = replace(throttled, jobs=(replace(throttled.jobs[0], id=f"pid:{os.getpid()}"),))
    fates = []
    for boot in (BOOT, "another"):
        with Recorder(path := tmp_path / boot, boot=boot) as recorder:
            recorder.offset_s = time.time() - START
            recorder.play(6, named).play(10, Jobs())
        fates.append(dict(read(path).facts())["Status"].partition(". ")[2])
    assert fates[0].startswith("The job was running at") and fates[1] == "The job has ended, or is no longer watched."


def blocked(tid, name, function, us, pid=70, frames=("do_futex",)):
    return Stack(pid=pid, tid=tid, name=name, frames=frames, python=(f"{function} (a.py:1)",), count=us)


IDLE = (blocked(0, "python", "heartbeat", 8 * 10**6), blocked(72, "worker", "idle", 10**6, pid=72))


def test_the_waits_are_those_that_held_the_job_up(tmp_path):
    held = (blocked(70, "python", "next", 500_000), blocked(71, "worker", "read", 800_000, pid=71))
    calm = job(rank(), waiting=(*IDLE, blocked(70, "python", "sync", 50_000)))
    with Recorder(path := tmp_path / "a.rec") as recorder:
        slow = fed(loader(0.5, running=0.2, quota=0.8))
        recorder.play(20, calm).play(30, job(slow, waiting=(*IDLE, *held))).play(20, calm)
    waits = read(path).waits
    assert 26 <= waits.seconds <= 30 and {line: us / waits.seconds for line, us in waits.folded.items()} == {
        "python;next (a.py:1);do_futex": 500_000,
        "worker (waited for);read (a.py:1);do_futex": 400_000,
    }
    assert list(read(path, Range(until=at(15))).waits.folded) == ["python;sync (a.py:1);do_futex"]
    sqlite3.connect(path).executescript("DELETE FROM details; UPDATE segments SET detail_bytes = 0").close()
    page = markdown.incident_page(read(path))
    assert "do not tell critical threads from idle ones" in page and "heartbeat" not in page


def test_a_servers_waits_for_requests_are_left_out(tmp_path):
    stacks = (
        blocked(70, "srv", "accept", 10**6, frames=("sk_wait_data",)),
        blocked(0, "srv", "load", 10**5, frames=("io_schedule",)),
    )
    with Recorder(path := tmp_path / "a.rec") as recorder:
        recorder.play(5, job(rank(pool=Pool(threads=2, longest_runnable_s=0.1)), waiting=stacks))
    assert list(read(path).waits.folded) == ["srv;load (a.py:1);io_schedule"]


def test_a_title_notes_and_a_pin_are_shown_as_text_and_a_redacted_report_has_only_the_first_two(tmp_path):
    with Recorder(path := tmp_path / "a.rec") as recorder:
        recorder.play(10, CROWDED).play(60, CALM)
        request = wire.AddPin(since=START, until=START + 9, reason="acme's <i>ticket")
        recorder.ask(lambda database: add_pin(database, request, StoreConfig()))
    (notes := tmp_path / "notes.txt").write_text("# One\r\n[two](x)\r\n\r\n\r\n<b>three\x1b", "utf-16")
    words = ("--title", "<b>Epoch *7*", "--notes", "First.", "--notes-file", notes)
    page = stallwatch("report", path, *words, "--format", "html").stdout
    assert "<title>&lt;b&gt;Epoch *7*</title>" in page and "<h1>&lt;b&gt;Epoch *7*</h1>" in page
    assert re.findall(r"<p>(First.|# One.*?|&lt;b.*?)</p>", page) == [
        "First.",
        "# One<br>[two](x)",
        r"&lt;b&gt;three\x1b",
    ]
    assert "acme&#39;s &lt;i&gt;ticket" in page and "Pinned" not in dict(read(path, Range(at(65))).facts())
    text = stallwatch("report", path, *words, "--redact").stdout
    assert (
        text.startswith("# &lt;b&gt;Epoch \\*7\\*\n") and "First.\n\n\\# One  \n\\[two\\](x)\n\n&lt;b&gt;three" in text
    )
    assert "**Pinned:**" in text and not re.search("acme|backup|gpu-17|8812", text)


def test_notes_that_cannot_be_shown_are_refused(tmp_path):
    (binary := tmp_path / "binary").write_bytes(b"a\0b")
    assert_one_line(stallwatch("report", "--notes-file", binary), 1, binary, "plain text")
    assert_one_line(stallwatch("report", "--notes-file", "/dev/zero"), 1, "at most 64 KiB")
    assert_one_line(stallwatch("report", binary, "--redact"), 2, "takes a recording")


def test_a_long_time_has_two_units():
    assert list(map(length_text, (6.54, 119, 150, 7199.9, 12_240, 200_000))) == [
        *("6.5 s", "119 s", "2 min 30 s", "120 min", "3 h 24 min", "2 d 8 h")
    ]
