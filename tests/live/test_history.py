"""A real daemon's history: a staged fault reviewed afterwards, a crash, and a full disk."""

import os
import subprocess
import time
from itertools import islice

import pytest

from stallwatch import Client
from stallwatch.schema.verdicts import iso_time, unix_time
from support.command import answer, assert_one_line, only, stallwatch, wait_for
from support.marks import needs, needs_ebpf, needs_root
from support.stage import as_nobody

FAST = "interval_s = 0.25\n[tracker]\nclose_after_s = 1"


@needs_ebpf
@needs("tmux")
def test_an_incident_is_reviewed_after_it_is_over(stage):
    cgroup, socket = stage.cgroup(), ("--socket", stage.socket)
    job = stage.workload("busy", cgroup=cgroup)
    stage.daemon("--config", stage.config(FAST), "--pid", job.pid)
    changes = stage.watch(*socket)
    answer("check", "--duration", 2, *socket)
    calm = f"1h..@{time.time():.3f}"
    cgroup.limit_cpu(0.3)
    changes.wait_for(case="cpu-quota", state="open")
    answer("check", "--duration", 2, *socket)
    cgroup.limit_cpu(None)
    closed = changes.wait_for(case="cpu-quota", state="closed")
    past = answer("check", "--since", "10m", *socket)
    assert only(past, "cpu-quota") == closed and past["status"] == 3 and cgroup.folder.name in closed["subject"]
    assert_one_line(
        stallwatch("check", "--until", "yesterday 23:00", *socket, env={"TZ": "JST-9"}), 1, "no data", "JST"
    )

    pin = answer("pin", closed["id"], "--reason", "review", *socket)
    assert pin["id"] in stallwatch("pin", "--list", *socket).stdout
    assert answer("diff", calm, f"{closed['since']}..{closed['until']}", *socket)["changes"][0]["name"] == "cpu-quota"
    assert "trainer;" in stallwatch("flame", "--since", "10m", "--pid", job.pid, "--format", "folded", *socket).stdout
    assert "STALL cpu-quota" in stallwatch("report", *socket).stdout

    stallwatch("export", "-o", recording := stage.public / "incident.rec", *socket)
    recording.chmod(0o644)
    assert only(answer("analyze", recording, prefix=as_nobody()), "cpu-quota") == closed
    assert only(answer("analyze", recording, "--rejudge", prefix=as_nobody()), "cpu-quota") == closed

    top = stage.terminal("top", *socket)
    top.wait_for("daemon at")
    top.press("Space")
    top.wait_for("PAUSED")
    wait_for(lambda: "cpu-quota" in top.text() or top.press("["), top.text, pause_s=0.5)
    top.press("l")
    wait_for(lambda: "PAUSED" not in top.text() and "cpu-quota" not in top.text(), top.text)


def test_a_killed_daemon_loses_at_most_five_seconds(stage):
    config = ("--config", stage.config("ebpf = false"))
    daemon = stage.daemon(*config)
    with Client(stage.socket) as client:
        last = next(islice(client.follow(), 7, None))
        stage.stop(daemon)
    kept = answer("analyze", stage.folder / "state" / "stallwatch.db")["period"]
    assert unix_time(last.time) - unix_time(kept["until"]) <= 4
    stage.daemon(*config)
    whole = answer("check", "--since", "1h", "--socket", stage.socket)["period"]
    assert whole["since"] == kept["since"] and whole["watched_s"] > kept["watched_s"]


@needs_root
def test_it_starts_and_answers_on_a_full_disk_and_writes_once_there_is_room(stage):
    (state := stage.folder / "state").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", state]).returncode:
        pytest.skip("cannot mount a tmpfs")
    stage.callback(subprocess.run, ["umount", "--lazy", state])
    config, socket = ("--config", stage.config("ebpf = false\n" + FAST)), ("--socket", stage.socket)
    for _ in range(2):  # with no store yet, and with one that a crash left
        with pytest.raises(OSError, match="No space"):
            (state / "filler").write_bytes(bytes(3 << 20))
        daemon = stage.daemon(*config)
        began = iso_time(time.time() + 1)
        wait_for(lambda: stallwatch("check", "--since", "1h", *socket) and answer("status", *socket)["store_error"])
        assert answer("check", "--duration", 1, *socket)["ruled_out"]
        assert_one_line(stallwatch("pin", "--since", "1m", *socket), 1, "cannot pin", "disk is full")
        silenced = stallwatch("silence", "cpu-quota", "--for", "1h", "--reason", "known", *socket)
        assert silenced.returncode == 0 and "a restart of the daemon may end this silence" in silenced.stderr
        os.unlink(state / "filler")
        period = answer("check", "--since", began, *socket)["period"]
        assert (period["since"], period["breaks"], answer("status", *socket)["store_error"]) == (began, [], None)
        stage.stop(daemon)
    assert not list(state.glob("*damaged*"))
