"""The shortcuts that spare a tick its repeated reads give what the plain way gives."""

import os
import subprocess
import sys
import weakref
from pathlib import Path

import pytest

from stallwatch.config import Config
from stallwatch.probes import process_io
from stallwatch.probes.cpu.load import CpuProbe
from stallwatch.probes.hangs.throughput import Throughput
from stallwatch.probes.host import Host, KeptFile, Tree
from stallwatch.probes.jobs.discovery.locator import ProcessLocator
from stallwatch.probes.jobs.discovery.programs import ProgramCache
from stallwatch.probes.jobs.discovery.servers import ServerFinder
from stallwatch.probes.jobs.probe import JobsProbe
from stallwatch.probes.probe import Context
from stallwatch.probes.process_io import ProcessIo
from stallwatch.probes.processes.table import ProcessTable, Stat
from stallwatch.probes.processes.targets import resolve_targets
from stallwatch.probes.symbols import elf_child
from stallwatch.samples import Wait
from support import trees
from support.samples import rank


def open_files():
    return len(os.listdir("/proc/self/fd"))


def test_named_numbers_are_those_of_the_table(tmp_path):
    text = "wchar: 7\ncancelled_write_bytes: 1\nwrite_bytes:\t 4096 kB\nread_bytes: 12x\nrchar 3"
    host, names = Tree(str(trees.write(tmp_path, {"io": text}))), ("rchar", "wchar", "read_bytes", "write_bytes")
    assert host.numbers("/io", *names) == {"wchar": 7, "write_bytes": 4096, "rchar": 3}
    assert host.numbers("/absent", *names) == {}


@pytest.mark.parametrize("gap", [" ", "  ", "\t"])
def test_the_load_of_cpus_is_the_same_in_any_layout(tmp_path, gap):
    probe = CpuProbe(Context(Tree(str(tmp_path)), Config()))
    for ticks in (0, 1):
        rows = [("cpu ", *[9] * 10), ("cpu0", 50 * ticks, 0, 10 * ticks, 40 * ticks, *[0] * 6)]
        rows += [("cpu7", 0, 0, 0, 75 * ticks, 0, 5 * ticks, 0, 20 * ticks, 0, 0)]
        trees.write(tmp_path, {"proc/stat": "\n".join(gap.join(map(str, row)) for row in rows) + "\nintr 1 2"})
        load = probe.read(1.0)
    assert (load.cpus, load.busy, load.steal, load.irq) == ((0, 7), (0.6, 0.25), (0.0, 0.2), (0.0, 0.05))


def test_a_kept_file_follows_its_process_and_is_closed_with_it():
    before = open_files()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        file = KeptFile(Host(), f"/proc/{process.pid}/stat")
        assert [file.text().split()[0] for _ in range(2)] == [str(process.pid)] * 2
    assert (file.text(), open_files()) == (None, before)


def test_the_counters_of_a_process_are_read_once_a_tick_and_then_forgotten(monkeypatch):
    clock = [100.0]
    monkeypatch.setattr(process_io.time, "monotonic", lambda: clock[0])
    io, before = Context(Host(), Config()).shared(ProcessIo), open_files()
    first = io.of(os.getpid())["wchar"]
    Path(os.devnull).write_bytes(bytes(5000))
    assert io.of(os.getpid())["wchar"] == first
    clock[0] += 1
    assert io.of(os.getpid())["wchar"] >= first + 5000
    clock[0] += 2 * process_io.FORGET_AFTER_S
    assert (io.of(2**30), open_files()) == ({}, before)


@pytest.mark.parametrize(
    ("own_bytes", "loader_bytes", "wakeups", "running", "works"),
    [
        (10, 1 << 20, 5, 0.2, True),
        (10, 1 << 10, 5, 0.2, False),  # a poll
        (0, 1 << 20, 5, 0.2, False),  # only a helper works
        (10, 1 << 20, 0, 1.0, False),  # it spins in a collective
        (10, 1 << 20, 0, 0.0, False),  # it sleeps in one
    ],
)
def test_a_job_with_no_steps_is_at_work_only_while_each_rank_moves_data(
    tmp_path, own_bytes, loader_bytes, wakeups, running, works
):
    throughput, woken = Throughput(Context(Tree(str(tmp_path)), Config())), Wait(kind="sleep", wait_s=0.5, count=5)
    odd = rank(70, running, waits=(Wait(kind="sleep", wait_s=0.0, count=wakeups),))
    seen = []
    for second in (1, 2):
        moved = {70: own_bytes, 71: loader_bytes, 80: 1 << 20}
        files = {f"proc/{pid}/io": f"rchar: {second * size}\nwchar: 0" for pid, size in moved.items()}
        trees.write(tmp_path, files | {"proc/70/task/70/children": "71"})
        seen.append(throughput.shows_work([odd, rank(80, 0.5, waits=(woken,))], second))
    assert seen == [False, works]


def test_a_job_whose_data_keeps_stopping_is_left_in_its_pause(tmp_path):
    throughput, seen = Throughput(Context(Tree(str(tmp_path)), Config())), []
    for second in range(40):
        trees.write(tmp_path, {"proc/70/io": f"rchar: {second // 2 << 20}"})
        seen.append(throughput.shows_work([rank(70, 0.5, waits=(Wait(kind="sleep", wait_s=0.5, count=5),))], second))
    assert (seen.count(True), any(seen[12:])) == (5, False)


def test_processes_that_have_ended_are_not_kept_as_possible_servers(tmp_path):
    host, table = Tree(str(tmp_path)), ProcessTable()
    finder = ServerFinder(host, table, ProcessLocator(host, table), ProgramCache(host, table))
    table.add({pid: Stat("true", exited=True) for pid in range(100, 200)})
    process = weakref.ref(table.by_pid[100])
    assert finder.among(list(table.by_pid.values())) == []
    table.remove_dead()
    assert process() is None


def test_a_rank_that_is_exiting_keeps_its_name_and_number(tmp_path):
    host, table = Tree(str(tmp_path)), ProcessTable()
    programs = ProgramCache(host, table)
    for address, command, variables in ((4096, "python3\0train.py\0", "RANK=3\0"), (0, "", "")):
        stat = f"70 (python3) R 1{' 0' * 21}{f' {address}' * 3}{' 0' * 24}"
        trees.write(tmp_path, {"proc/70/stat": stat, "proc/70/cmdline": command, "proc/70/environ": variables})
        programs.read([process := table.refresh(host, 70)], [70])
        assert (programs.of(process).name, programs.of(process).variables) == ("train.py", {"RANK": 3})


def test_a_large_file_is_closed_and_keeps_its_sorted_symbols(monkeypatch):
    monkeypatch.setattr(elf_child, "KEEP_S", -1)
    monkeypatch.setattr(elf_child, "LARGE_FILE_FUNCTIONS", 0)
    files, before = elf_child.Files(), open_files()
    first = files.get("python", [os.open(sys.executable, os.O_RDONLY)])
    files.close_unused()
    assert open_files() == before
    assert files.get("python", [os.open(sys.executable, os.O_RDONLY)]) is first
    files.close_unused()


def test_a_named_job_that_has_ended_and_is_not_reaped_stays_gone():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as process:
        host = Host()
        probe = JobsProbe(Context(host, Config(ebpf=False), resolve_targets(host, [process.pid], []), find_jobs=False))
        assert probe.read(None).jobs
        process.kill()
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        probe._table.refresh(host, process.pid)
        seen = [bool(probe.read(1.0).jobs) for _ in range(6)]
        probe.close()
    assert seen[1:] == [False] * 5
