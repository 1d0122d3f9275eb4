"""What a job's owner is told, and what a redacted pod is called."""

import msgspec
import pytest
from msgspec.structs import replace

from stallwatch.analyzers.answer.tenant_view import for_owner
from stallwatch.daemon.accounts import Accounts
from stallwatch.samples import Disk, Disks, Holder, Issuer, Wait
from stallwatch.samples.devices import Gpu, Gpus
from support.command import answer, stallwatch
from support.history import CALM, THROTTLED, Recorder
from support.samples import Player, fed, job, loader, rank


def test_an_account_covers_the_whole_job_and_names_nobody_else():
    waits = (Wait(kind="thread", wait_s=0.1, whom="secret-server"),)
    ours = job(rank(running=0.4, cpu_wait=0.5, holders=(Holder(pid=999, name="secret-hog", wait_s=0.5),), waits=waits))
    theirs = replace(THROTTLED.jobs[0], id="slurm:555", name="secret-job.py", user="secret-user")
    player, accounts = Player(), Accounts()
    for seconds, sample in (
        (100, CALM),
        (50, replace(ours, jobs=(*ours.jobs, theirs))),
        (200, CALM),
        (9, replace(CALM, jobs=())),
    ):
        for _ in range(seconds):
            accounts.add(player.play(1, sample).engine)
    told = accounts.answer(player.engine, "slurm:8812")
    (own,) = told.signals.jobs
    assert [one.case for one in told.verdicts] == ["cpu-contention"] and own.watched_s == 350 and 24 < own.lost_s < 26
    assert not any(word in msgspec.json.encode(told).decode() for word in ("secret", "slurm:555", "PID 999"))


def test_a_pod_is_named_and_redacted(tmp_path):
    pod = replace(THROTTLED.jobs[0], id="pod:0f1e2d3c", namespace="moonshot", pod="llama-0")
    with Recorder(tmp_path / "a.rec") as recorder:
        recorder.play(8, replace(THROTTLED, jobs=(pod,)))
    assert answer("analyze", tmp_path / "a.rec")["verdicts"][0]["summary"].startswith("Pod moonshot/llama-0 loses")
    stallwatch("export", tmp_path / "a.rec", "--redact", "-o", tmp_path / "b.rec")
    hidden = answer("analyze", tmp_path / "b.rec")
    assert hidden["verdicts"][0]["summary"].startswith("Pod namespace-1/pod-1 loses")
    assert hidden["verdicts"][0]["pod"] == "pod-1" and "llama" not in str(hidden) and "moonshot" not in str(hidden)


def test_the_verdict_of_another_job_that_has_just_ended_is_left_out():
    told = Player().play(5, THROTTLED).answer()
    orphan = replace(told.verdicts[0], case="gds-fallback", job=None, summary="/home/alice/cufile.json")
    assert for_owner(replace(told, verdicts=(orphan,)), "slurm:8812").verdicts == ()


@pytest.mark.parametrize(
    ("fields", "told"),
    [
        ({"disk": 0.9}, "nvme0n1"),
        ({"waits": (Wait(kind="network", wait_s=0.9, whom="10.1.2.3:9000"),)}, "10.1.2.3:9000"),
        ({"waits": (Wait(kind="file system", wait_s=0.9, whom="/data", system="FUSE"),)}, "FUSE /data"),
        ({"waits": (Wait(kind="thread", wait_s=0.9, whom="secret-server"),)}, None),
        ({"waits": (Wait(kind="thread", wait_s=0.9, whom="NFS secret"),)}, None),
    ],
)
def test_the_owner_sees_what_the_loaders_wait_for_unless_it_is_another_process(fields, told):
    issuer = Issuer(pid=71, name="python", requests=100, size_bytes=1 << 20, latency_s=0.9)
    disks = Disks(disks=(Disk(name="nvme0n1", kind="nvme", issuers=(issuer,)),), traced=True)
    whole = Player().play(5, job(fed(loader(0.5, running=0.1, **fields)), waiting=()), disks).answer()
    (own,) = for_owner(whole, "slurm:8812").signals.jobs
    expected = {"one that is running": 0.05} | ({f"one that is waiting for {told}": 0.45} if told else {})
    for details in (own.details, own.ranks[0].details):
        assert {one.name: one.share for one in details} == expected


def test_a_case_with_a_finding_on_the_node_is_never_ruled_out_for_the_owner():
    capped = Gpu(address="0000:18:00.0", utilisation=0.0, reasons=(), limit_w=300, default_limit_w=700)
    whole = Player().play(5, CALM, Gpus(gpus=(capped,))).answer()
    (note,) = whole.verdicts
    of_another_job = replace(note, case="raid-rebuild", kind="stall", job="slurm:555", summary="Job 555 (secret.py)")
    others = (replace(note, case="host-tuning"), of_another_job)
    told = for_owner(replace(whole, verdicts=(note, *others), unchecked=()), "slurm:8812")
    assert (note.case, note.kind) == ("gpu-throttle", "note") and told.verdicts == (note,)
    assert [one.case for one in told.unchecked] == ["host-tuning", "raid-rebuild"]
    assert told.ruled_out == whole.ruled_out and "secret" not in str(told)
