"""The daemon as a process: its socket, its store, its restarts and its users."""

import os
import re
import signal
import socket
import stat
import threading
from pathlib import Path

import msgspec
import pytest

from stallwatch import Client, DaemonUnreachable, StallwatchError, wire
from support.command import PROJECT, STALLWATCH, answer, assert_one_line, only, stallwatch, wait_for
from support.marks import needs, needs_ebpf, needs_root
from support.stage import NOBODY, as_nobody

QUICK = "interval_s = 0.3\n[tracker]\nclose_after_s = 2\n"


@pytest.fixture
def quick(stage):
    return "--config", stage.config(QUICK)


@pytest.fixture
def throttled(stage):
    cgroup = stage.cgroup()
    cgroup.limit_cpu(0.4)
    job = stage.workload("busy", cgroup=cgroup)
    job.cgroup = cgroup
    return job


def raw(stage):
    connection = stage.enter_context(socket.socket(socket.AF_UNIX))
    connection.settimeout(60)
    connection.connect(str(stage.socket))
    return connection


def last_words(connection):
    """The last message before the daemon hangs up."""
    data, body = bytearray(), None
    while chunk := connection.recv(4096):
        data += chunk
    while data:
        body = wire.take_message(data, 1 << 20)
    return msgspec.msgpack.decode(body)


@needs_root
def test_a_verdict_opens_closes_and_returns_as_the_same_one(stage, quick, throttled):
    daemon = stage.daemon(*quick)
    lines = stage.watch("--socket", stage.socket)
    job = f"pid:{throttled.pid}"  # nobody named it: it is found as one of the busiest
    opened = lines.wait_for(case="cpu-quota", job=job, state="open")
    throttled.cgroup.limit_cpu(None)
    closed = lines.wait_for(id=opened["id"], state="closed")
    assert closed["until"] >= closed["since"] == opened["since"]
    throttled.cgroup.limit_cpu(0.4)
    again = lines.wait_for(id=opened["id"], state="open", count=2)
    assert again["lost"]["seconds"] > closed["lost"]["seconds"] > 0
    assert f"closed stall cpu-quota [{opened['id']}]" in daemon.log.read_text()


@needs_root
@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_ids_and_silences_survive_a_restart_and_the_store_replays(stage, quick, throttled, ending):
    arguments, ask = (*quick, "--pid", throttled.pid), ("--socket", stage.socket)
    daemon = stage.daemon(*arguments)
    before = stage.watch(*ask).wait_for(case="cpu-quota")
    assert answer("check", *ask)["status"] == 3
    silence = answer("silence", "cpu-quota", "--job", throttled.pid, "--reason", "known", "--for", "1h", *ask)
    assert only(answer("check", *ask), "cpu-quota")["silenced"]["id"] == silence["id"]
    wait_for(lambda: only(answer("analyze", stage.folder / "state"), "cpu-quota")["silenced"])
    daemon.send_signal(ending)
    assert daemon.wait() == (0 if ending == signal.SIGTERM else -ending)
    assert stage.socket.exists() == (ending == signal.SIGKILL)

    stage.daemon(*arguments)
    after = stage.watch(*ask).wait_for(case="cpu-quota", state="open")
    assert (after["id"], after["since"], after["count"]) == (before["id"], before["since"], 1)
    assert after["silenced"]["reason"] == "known"
    assert stallwatch("silence", "--remove", silence["id"], *ask).stdout == "No silences.\n"
    assert answer("check", *ask)["status"] == 3
    assert only(answer("analyze", stage.folder / "state"), "cpu-quota")["id"] == before["id"]


@needs_root
def test_members_of_the_group_read_and_others_are_refused(stage, quick):
    stage.daemon(*quick)
    mode = stage.socket.stat()
    assert stat.S_IMODE(mode.st_mode) == 0o660
    ask, member = ("--socket", stage.socket), as_nobody(mode.st_gid)
    assert_one_line(stallwatch("check", *ask, prefix=as_nobody()), 1, "permission denied", "group")
    theirs, roots = stage.workload("busy", prefix=member), stage.workload("half_busy")
    jobs = answer("check", *ask, "--pid", theirs.pid, prefix=member)["signals"]["jobs"]
    assert [job["id"] for job in jobs] == [f"pid:{theirs.pid}"]
    assert_one_line(stallwatch("check", *ask, "--pid", roots.pid, prefix=member), 1, "not yours")
    assert_one_line(
        stallwatch("silence", "cpu-quota", "--reason", "x", "--for", 60, *ask, prefix=member), 1, "only root"
    )


def test_a_second_daemon_is_refused_and_the_first_goes_on(stage, quick):
    first, state = stage.daemon(*quick), stage.folder / "state"
    second = stallwatch("daemon", "--socket", stage.socket, "--state-dir", stage.folder / "other")
    assert_one_line(second, 1, "another daemon", first.pid, stage.socket)
    assert_one_line(stallwatch("daemon", "--socket", stage.public / "b", "--state-dir", state), 1, first.pid, state)
    assert answer("status", "--socket", stage.socket)["pid"] == first.pid


def test_it_does_not_take_a_path_that_is_not_its_own(stage):
    start = ("daemon", "--socket", stage.socket, "--state-dir", stage.folder)
    stage.socket.write_text("notes")
    assert_one_line(stallwatch(*start), 1, "not a socket")
    assert stage.socket.read_text() == "notes"
    stage.socket.unlink()
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(str(stage.socket))
        other.listen()
        assert_one_line(stallwatch(*start), 1, "another program")


def test_many_clients_are_served_beside_bad_ones(stage, quick):
    stage.daemon(*quick)
    hello = wire.encode(wire.Hello(wire.PROTOCOL))
    garbage, huge, rude, deaf, flood = (raw(stage) for _ in range(5))
    garbage.sendall(b"\0\0\0\3abc")
    huge.sendall(b"\x7f\xff\xff\xff")
    rude.sendall(wire.encode(wire.Check()))
    deaf.sendall(hello + wire.encode(wire.Follow()))
    with pytest.raises(ConnectionError):  # it asks without ever reading
        flood.sendall(hello + wire.encode(wire.GetStatus()) * 100_000)
    assert "bad request" in last_words(garbage)["message"]
    assert "over the limit" in last_words(huge)["message"]
    assert "hello" in last_words(rude)["message"]

    hosts = []

    def ask():
        with Client(stage.socket) as client:
            hosts.append(client.check().host)

    threads = [threading.Thread(target=ask) for _ in range(60)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert hosts == [os.uname().nodename] * 60


def test_the_client_tells_a_refusal_from_a_lost_daemon(stage, quick):
    daemon = stage.daemon(*quick)
    with Client(stage.socket) as client:
        with pytest.raises(StallwatchError, match="no process with PID 4194305"):
            client.track(pids=[4194305])
        assert client.status().pid == daemon.pid
        stage.stop(daemon)
        with pytest.raises(DaemonUnreachable):
            client.check()


def test_a_named_job_is_forgotten_with_its_client(stage, quick):
    stage.daemon(*quick)
    idle = stage.start("sleep", "600")

    def known():
        return any(job.id == f"pid:{idle.pid}" for job in next(ticks).signals.jobs)

    with Client(stage.socket) as onlooker:
        ticks = onlooker.follow()
        with Client(stage.socket) as client:
            assert client.track(pids=[idle.pid]) == (f"pid:{idle.pid}",)
            wait_for(known)
        wait_for(lambda: not known())


def test_it_tells_systemd_when_it_is_ready_and_alive(stage, quick):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(address := str(stage.public / "notify"))
        systemd.settimeout(60)
        stage.daemon(*quick, env={**os.environ, "NOTIFY_SOCKET": address})
        assert [systemd.recv(64) for _ in range(3)] == [b"READY=1", b"WATCHDOG=1", b"WATCHDOG=1"]


@needs_ebpf
def test_status_shows_loaders_and_follows_the_config(stage):
    stage.daemon("--config", stage.config("[probes.pressure]\nenabled = false\n[probes.cpu]\ninterval_s = 2"))
    probes = {probe["name"]: probe for probe in answer("status", "--socket", stage.socket)["probes"]}
    assert [probes[name]["loader"][:4] for name in ("jobs", "block", "profile")] == ["ebpf"] * 3
    assert (probes["pressure"]["state"], probes["cpu"]["interval_s"]) == ("off", 2)
    assert "probes.pressure.enabled" in stallwatch("status", "--socket", stage.socket).stdout


@needs_ebpf
def test_the_units_capabilities_suffice_and_sys_admin_is_given_up(stage):
    text = "".join((PROJECT / "systemd" / name).read_text() for name in ("stallwatch.service", "perf.conf"))
    names = " ".join(re.findall(r"AmbientCapabilities=(.*)", text)).lower().split()
    caps = ",".join(name.replace("cap_", "+") for name in names)
    home = stage.public / "home"
    home.mkdir()
    os.chown(home, NOBODY, NOBODY)
    user = [
        "setpriv",
        f"--reuid={NOBODY}",
        f"--regid={NOBODY}",
        "--clear-groups",
        f"--inh-caps={caps}",
        f"--ambient-caps={caps}",
    ]
    daemon = stage.start(*user, STALLWATCH, "daemon", "--socket", home / "sock", "--state-dir", home)
    job = stage.workload("copy", "/dev/zero")
    wait_for((home / "sock").exists)
    folded = stallwatch(
        "flame", "--socket", home / "sock", "--pid", job.pid, "--format", "folded", "--duration", 2
    ).stdout
    assert re.search(r"trainer;.*;copy \(.*;\[libc.*;vfs_read", folded)
    for status in Path(f"/proc/{daemon.pid}/task").glob("*/status"):
        assert not int(re.search(r"CapPrm:\s+(\w+)", status.read_text())[1], 16) >> 21 & 1


@needs_ebpf
@needs("unshare")
@pytest.mark.parametrize(
    ("hide", "reason"),
    [
        ("mount -t tmpfs none /sys/kernel/btf", "no BTF"),
        ("mount --bind /dev/null $(realpath $(ldconfig -p | awk '/libbpf.so.1 /{print $NF; exit}'))", "libbpf"),
    ],
)
def test_without_btf_or_libbpf_it_still_finds_a_quota_and_samples_with_perf(throttled, hide, reason):
    prefix = ["unshare", "--mount", "sh", "-c", f'{hide} && exec "$@"', "sh"]
    result = answer("check", "--pid", throttled.pid, "--duration", 3, prefix=prefix)
    assert only(result, "cpu-quota")["lost"]["share"] == pytest.approx(0.6, abs=0.15)
    assert "kernel-hotspot" in result["ruled_out"]
    (profile,) = [probe for probe in answer("status", prefix=prefix)["probes"] if probe["name"] == "profile"]
    assert profile["loader"].startswith("perf") and reason in profile["reason"] and profile["enable"]


@needs_root
@needs("tmux")
def test_top_opens_the_evidence_and_outlives_the_daemon(stage, quick, throttled):
    daemon = stage.daemon(*quick, "--pid", throttled.pid)
    top = stage.terminal("top", "--socket", stage.socket)
    top.wait_for("STALL", "cpu-quota", f"trainer pid:{throttled.pid}", "Disks", "NUMA", "Fabric")
    top.press("Enter")
    top.wait_for("critical thread throttled", "Raise the limit")
    top.press("?")
    top.wait_for("flame graph")
    top.press("Escape")
    stage.stop(daemon)
    top.wait_for("RECONNECTING")
    stage.daemon(*quick, "--pid", throttled.pid)
    top.wait_for("daemon at", "cpu-quota")


@needs("tmux")
@pytest.mark.skipif(Path(wire.DEFAULT_SOCKET).exists(), reason="a daemon runs on this machine")
def test_top_says_when_it_runs_an_embedded_daemon(stage):
    top = stage.terminal("top")
    top.wait_for("embedded daemon", "unchecked")
    top.press("q")
    wait_for(lambda: top.tmux("has-session").returncode, top.text)
