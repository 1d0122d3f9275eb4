"""`export` on simulated samples, and the recordings that later releases must open."""

import json
import re

import msgspec
import pytest

from stallwatch.daemon.history.reader import open_history
from stallwatch.daemon.history.redaction.redactor import Redactor
from stallwatch.samples import Drive, Drives, Holder, Job, Jobs, Mount, Mounts, Quota, Wait
from stallwatch.samples.environment import Collectives, SourcedValue, Views
from support.command import PROJECT, answer, assert_one_line, only, stallwatch
from support.history import CALM, CROWDED, THROTTLED, Recorder, at
from support.samples import job, profile, rank

RECORDINGS = PROJECT / "tests/recordings"
SECRETS = ("gpu-17", "alice", "8812", "moonshot", "vault", "10.1.2.3", "fd00", "S6XYZ", "rsyncd", "big data", "acme")


def everything_in(path):
    with open_history(path) as history:
        parts = [(one, history.run(one), history.part(one).digest, history.ticks(one)) for one in history.segments]
        return msgspec.json.encode([parts, history.verdicts()]).decode() + path.read_bytes().decode("latin-1")


def test_a_range_gives_the_verdicts_that_the_history_gives(tmp_path):
    store, out = tmp_path / "stallwatch.db", tmp_path / "out.rec"
    with Recorder(store) as recorder:
        recorder.play(30, CALM).play(200, THROTTLED).play(100, CALM)
    within = ("--since", at(100), "--until", at(250))
    assert "1 verdict" in stallwatch("export", tmp_path, *within, "-o", out).stderr
    copy, original = answer("analyze", out), answer("analyze", store, *within)
    assert {**copy, "inputs": 0} == {**original, "inputs": 0} and copy["period"]["watched_s"] == 151
    assert only(copy, "cpu-quota")["since"] == at(30)
    assert only(answer("analyze", out, "--rejudge"), "cpu-quota")["lost"]["share"] == 0.3
    assert answer("analyze", out, "--since", "10s")["verdicts"] == []  # a recording's present is its end
    before = out.read_bytes()
    assert_one_line(stallwatch("export", store, "--since", at(900), "-o", out), 1, "no data")
    assert_one_line(stallwatch("export", tmp_path, "-o", store), 2, "would replace")
    assert out.read_bytes() == before


def test_redaction_leaves_no_name_and_changes_no_figure(tmp_path):
    cgroup = "/slurm/uid_alice/job_8812"
    waits = (
        Wait(kind="file system", wait_s=0.3, count=9, whom="/mnt/big data", system="NFS", server="vault.acme.org"),
        Wait(kind="network", wait_s=0.01, whom="10.1.2.3:9000"),
        Wait(kind="network", wait_s=0.01, whom="[fd00::7]:9000"),
    )
    held = rank(
        name="moonshot",
        running=0.2,
        quota=0.2,
        cpu_wait=0.2,
        holders=(Holder(pid=9, name="rsyncd", wait_s=0.2),),
        waits=waits,
    )
    limit = Quota(cgroup=cgroup, limit_file=f"/sys/fs/cgroup{cgroup}/cpu.max", period_us=100_000, cpus=0.5)
    frames = {"name": "moonshot", "python": ("step (json/alice (copy).py:7)",), "library": "libacme.so", "symbol": "f"}
    settings = {"NCCL_TOPO_FILE": SourcedValue(value="./alice/topo.xml", source="/proc/70/root/home/alice/.nccl.conf")}
    samples = (
        Jobs(jobs=(Job(id="slurm:8812", name="moonshot", origin="named", pids=(70,), ranks=(held,), quotas=(limit,)),)),
        profile((5, "", frames), (5, "tcp_recvmsg", {"name": "rsyncd", "pid": 9})),
        Mounts(
            mounts=(Mount(path="/mnt/big data", system="NFS", source="/proc/self/mountstats", server="vault.acme.org"),)
        ),
        Drives(drives=(Drive(name="nvme0", source="/sys/class/nvme", serial="S6XYZ", temperature_c=90, warning_c=70),)),
        Views(
            collectives=(Collectives(library="nccl", source="/proc/70/environ", job="slurm:8812", settings=settings),)
        ),
    )
    with Recorder(source := tmp_path / "a.rec") as recorder:
        recorder.play(70, *samples)
    stallwatch("export", source, "--redact", "-o", hidden := tmp_path / "b.rec")
    assert [word for word in SECRETS if word not in everything_in(source)] == []
    text = everything_in(hidden)
    assert [re.search(f".{{60}}{word}.{{20}}", text)[0] for word in SECRETS if word in text] == []

    def figures(result):
        return [(v["case"], v["kind"], v["since"], v["lost"]) for v in result["verdicts"]], result["ruled_out"]

    result = answer("analyze", hidden)
    assert figures(result) == figures(answer("analyze", source)) == figures(answer("analyze", hidden, "--rejudge"))
    (one,), culprit, quota = (
        result["signals"]["jobs"],
        only(result, "cpu-contention")["culprit"],
        only(result, "cpu-quota"),
    )
    assert quota["job"] == one["id"] == "slurm:job-1" and quota["summary"].startswith("Job job-1 loses")
    assert f"/sys/fs/cgroup{quota['subject']}/cpu.max" in quota["remedy"]
    assert f"{culprit};tcp_recvmsg" in stallwatch("flame", hidden, "--format", "folded").stdout


@pytest.mark.parametrize(
    "text",
    [
        "no APERF/MPERF at 0000:3b:00.0, 12 GB/s, 32 GT/s, since 01:47:03; driver 535.104.05",
        "`echo 1000 > /sys/block/md0/md/sync_speed_max`, see /proc/mdstat.",
        "get (python3.11/queue.py:154)",
        "a file in /etc/sysctl.d; channels with /GDRDMA; (anonymous namespace)::f",
    ],
)
def test_redaction_keeps_what_names_nobody(text):
    assert Redactor().of(text) == text


@pytest.mark.parametrize("recording", sorted(RECORDINGS.glob("format-?.rec")), ids=lambda path: path.name)
def test_each_released_format_opens_whole(recording, tmp_path):
    """These files never change. The first is a lab guest's, whose first minute has only its digest left."""
    expected, result = json.loads(recording.with_suffix(".json").read_text()), answer("analyze", recording)

    def holds(found, wanted):
        if isinstance(wanted, dict):
            return all(holds(found[name], value) for name, value in wanted.items())
        return (
            len(found) == len(wanted) and all(map(holds, found, wanted))
            if isinstance(wanted, list)
            else found == wanted
        )

    assert holds(result, expected["answer"]) and expected["answer"]["verdicts"]
    for flags, total in (((), expected["on_cpu_us"]), (["--off-cpu"], expected["off_cpu_us"])):
        lines = stallwatch("flame", recording, "--format", "folded", *flags).stdout.splitlines()
        assert sum(int(line.rpartition(" ")[2]) for line in lines) == total
    assert only(answer("analyze", recording, "--rejudge"), "raid-rebuild")["subject"] == "md0"
    (store := tmp_path / "stallwatch.db").write_bytes(recording.read_bytes())
    with Recorder(store) as recorder:
        recorder.play(3, CALM)
    assert len(answer("analyze", store)["verdicts"]) == len(result["verdicts"]) and len(list(tmp_path.iterdir())) == 1


def test_the_demo_shows_a_stall():
    assert only(answer("analyze", PROJECT / "cli/demo.rec"), "raid-rebuild")["kind"] == "stall"


def test_the_servers_demo_shows_what_its_requests_lose():
    summary = only(answer("analyze", PROJECT / "cli/demo-server.rec"), "raid-rebuild")["summary"]
    assert "at the same load. Requests wait" in summary and summary.endswith("on this node will not help.")


def test_words_from_after_the_range_are_redacted_too(tmp_path):
    later = job(rank(running=0.5, cpu_wait=0.5, holders=(Holder(pid=8, name="moonshot", wait_s=0.5),)))
    with Recorder(store := tmp_path / "a", configuration={"bios": "2.4.1.0"}) as recorder:
        recorder.play(100, CROWDED).play(300, later).play(20, CALM)
    stallwatch("export", store, "--until", at(50), "-o", plain := tmp_path / "plain")
    for source, name in ((store, "once"), (plain, "twice")):
        stallwatch("export", source, "--until", at(50), "--redact", "-o", tmp_path / name)
        text = everything_in(tmp_path / name)
        assert "moonshot" not in text and next(iter(recorder.given)) not in text and "2.4.1.0" in text
    assert only(answer("analyze", tmp_path / "once"), "cpu-contention")["lost"]["seconds"] == 200
