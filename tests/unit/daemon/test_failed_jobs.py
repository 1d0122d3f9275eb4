"""What is left of a hang or a crash once the job has gone: in the history, a redacted export and a Slurm summary."""

from msgspec.structs import replace

from stallwatch.daemon.accounts import Accounts
from stallwatch.samples import Exits, JobExits, Jobs, Pauses, RankExit
from support.command import stallwatch
from support.history import Recorder
from support.pauses import LOOP, paused, snapshot, thread, waiting
from support.samples import Player, job, rank


def test_a_report_has_the_stacks_of_a_hang_and_a_redacted_one_none_of_their_names(tmp_path):
    frames = (*LOOP, "fold_protein (app/amino.py:88)")
    peer = thread(71, "socket", frames, tid=99, name="moonshot", target="10.1.2.3:443")
    stuck = snapshot(1, "file", frames, [peer], {"target": "/acme/shard-7", "mount": "/acme"})
    with Recorder(source := tmp_path / "a.rec") as recorder:
        paused(waiting(0), stuck, player=recorder).play(20, Jobs(), Pauses())
    stallwatch("export", source, "--redact", "-o", hidden := tmp_path / "b.rec")
    pages = [
        stallwatch("report", path, "-o", page := tmp_path / "page.html") and page.read_text()
        for path in (source, hidden)
    ]
    secrets = ("fold_protein", "amino", "moonshot", "10.1.2.3", "acme")
    assert [[word for word in secrets if word in page] for page in pages] == [list(secrets), []]
    assert "<pre>Rank 1, PID 71\n  python waits" in pages[0]
    assert "waits on a socket" in pages[1] and "waits in a collective" in stallwatch("report", source).stdout


def test_a_slurm_summary_has_the_crash_that_showed_after_its_job_had_gone():
    player, accounts, running = Player(), Accounts(), job(rank(70, rank=0))
    crash = RankExit(pid=70, rank=0, left=5.2, ended=5.2, signal=11)
    ended = replace(running, jobs=()), Exits(jobs=(JobExits(id="slurm:8812", ranks=(crash,)),))
    for samples in (*[(running, Exits())] * 5, ended):
        accounts.add(player.play(1, *samples).engine)
    (verdict,) = accounts.answer(player.engine, "slurm:8812").verdicts
    assert verdict.summary == "Rank 0 of job 8812 died of SIGSEGV"
