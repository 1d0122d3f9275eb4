"""What the daemon leaves out to stay cheap, and that its answers hold without it."""

import json
import os
import statistics
import subprocess
import sys
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pytest

from stallwatch import Client, StallwatchError
from stallwatch.daemon.history.reader import open_history
from stallwatch.daemon.history.storefile import STORE_NAME
from stallwatch.probes.host import Host
from stallwatch.probes.memory.page_poll import poll_pages
from stallwatch.probes.storage.duty_cycle import FLOOD_PER_S
from support.command import stallwatch, wait_for
from support.faults import Witness
from support.marks import needs, needs_ebpf

pytestmark = needs_ebpf
# Its pool sleeps until a line comes. Then one of its threads works.
POOL = """
import sys, threading, time
gate = threading.Semaphore(0)
def work():
    gate.acquire()
    while True: sum(range(1000))
for _ in range(300):
    threading.Thread(target=work, daemon=True).start()
print(flush=True)
for line in sys.stdin:
    gate.release()
"""


def fio(stage, disk, *options):
    job = [f"--filename={disk}", "--rw=randread", "--direct=1", "--ioengine=libaio", "--iodepth=8", "--thread"]
    command = ("fio", "--name=read", *job, "--time_based", "--output-format=json", *options)
    return stage.start(*command, stdout=subprocess.PIPE)


def test_over_its_budget_it_says_so_and_verdicts_go_on(stage):
    node = Witness(stage, "budget.cpu_share = 0.0001\nbudget.period_s = 0.2")
    node.until(lambda answer: "every 0.4 s" in (answer.shedding or ""))
    node.verdicts_flow()
    node.nothing_is_lost()
    for command in ("status", "check"):
        assert "over its budget of 0.01%" in " ".join(stallwatch(command, "--socket", stage.socket).stdout.split())
    assert "a quarter of the rate" in node.daemon.log.read_text()


def test_ticks_are_long_while_nothing_changes_unless_a_client_follows_them(stage):
    cgroup = stage.cgroup()
    job = stage.workload("busy", cgroup=cgroup)
    config = "interval_s = 0.2\ntracker.close_after_s = 0.5\ncases.cpu-contention.enabled = false"
    daemon = stage.daemon("--config", stage.config(config), "--pid", job.pid)

    def stored():
        with suppress(StallwatchError), open_history(stage.folder / "state" / STORE_NAME) as history:
            return [tick for segment in history.segments for tick in history.ticks(segment)]
        return []

    def is_calm():
        return [tick.frame.tick_s for tick in stored()[-3:]] == [0.6] * 3

    wait_for(is_calm, stored)
    cgroup.limit_cpu(0.3)
    wait_for(lambda: "open stall cpu-quota" in daemon.log.read_text(), daemon.log.read_text)

    def stalled():
        return [tick for tick in stored() if any(v.case == "cpu-quota" and v.state == "open" for v in tick.verdicts)]

    wait_for(lambda: stalled() and is_calm(), stored)
    ticks = stalled()
    assert {tick.frame.tick_s for tick in ticks[1:4]} == {None}
    assert next(v for v in ticks[-1].verdicts if v.case == "cpu-quota").lost.share == pytest.approx(0.7, abs=0.12)
    with Client(stage.socket) as client:
        news = (verdict.state for verdict in client.watch() if verdict.case == "cpu-quota")
        assert next(news) == "open"
        ticks_before = len(stored())
        wait_for(lambda: len(stored()) > ticks_before + 10 and is_calm(), stored)
        cgroup.limit_cpu(None)
        assert "closed" in news
    with Client(stage.socket) as client:
        spans = [answer.signals.span_s for answer in islice(client.follow(), 15)]
    assert statistics.median(spans) == pytest.approx(0.2, abs=0.1)


def test_a_thread_of_an_idle_pool_is_dropped_and_counted_again_when_it_wakes(stage):
    stage.daemon("--config", stage.config("interval_s = 0.2"))
    job = stage.start(sys.executable, "-c", POOL, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    job.stdout.readline()
    with Client(stage.socket) as client, Client(stage.socket) as onlooker:
        client.track(pids=[job.pid])

        def sleepers():
            return sum(client.flame(0.6, off_cpu=True).values()) / 0.6e6

        wait_for(lambda: sleepers() > 100)
        wait_for(lambda: sleepers() < 3)
        os.write(job.stdin.fileno(), b"\n")
        ranks = (one.ranks for answer in onlooker.follow() for one in answer.signals.jobs if one.id == f"pid:{job.pid}")
        wait_for(lambda: any(r.tid != job.pid and r.ledger.running + r.ledger.cpu_wait > 0.9 for r in next(ranks)))


@needs("fio")
def test_a_busy_issuers_requests_are_thinned_and_still_add_up(stage):
    disk = stage.loop_device()
    stage.daemon()
    with Client(stage.socket) as client, Client(stage.socket) as onlooker:
        client.begin()
        reader = fio(stage, disk, "--runtime=3", f"--rate_iops={FLOOD_PER_S // 2}")
        theirs = json.loads(reader.communicate()[0])["jobs"][0]["read"]
        ticks = onlooker.follow()
        next(ticks)
        wait_for(lambda: not next(d for d in next(ticks).signals.disks if d.name == disk.name).iops)
        ours = next(signal for signal in client.end().signals.disks if signal.name == disk.name)
    if theirs["iops"] < 2000:
        pytest.skip("the loop device is too slow for its requests to be thinned")
    assert (
        ours.issuers[0].pid == reader.pid and sum(one.requests for one in ours.issuers[1:]) < theirs["total_ios"] / 50
    )
    assert ours.issuers[0].requests == pytest.approx(theirs["total_ios"], rel=0.2)
    assert ours.issuers[0].size_bytes == 4096 * ours.issuers[0].requests


def test_a_poll_of_pages_finds_what_is_touched_and_not_what_is_only_mapped(stage):
    touch = """
import mmap
idle, used = (mmap.mmap(-1, size << 20, flags=mmap.MAP_PRIVATE) for size in (600, 200))
used[::4096] = bytes(200 << 8)
input("ready\\n")
"""
    job = stage.start(sys.executable, "-c", touch, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    job.stdout.readline()
    if not os.path.exists(f"/proc/{job.pid}/numa_maps"):
        pytest.skip("the kernel has no NUMA support")
    assert sum(poll_pages(Host(), job.pid).values()) == pytest.approx(205 << 20, rel=0.1)


@needs("fio")
def test_a_flood_is_only_sampled_and_then_all_is_traced_again(stage):
    disk = stage.loop_device()
    stage.daemon()
    reader = fio(stage, disk, "--runtime=600")

    def is_glimpsing():
        return "flood" in (next(one for one in client.status().probes if one.name == "block").reason or "")

    def rate():
        return next((one.iops for one in next(ticks).signals.disks or () if one.name == disk.name), 0)

    with Client(stage.socket) as client, Client(stage.socket) as onlooker:
        ticks = onlooker.follow()
        wait_for(rate)
        if min(rate(), rate()) < 2 * FLOOD_PER_S:
            pytest.skip("the loop device is too slow for a flood")
        wait_for(lambda: rate() and is_glimpsing())
        client.begin()
        rates = [rate() for _ in range(3)]
        ours = next(signal for signal in client.end().signals.disks if signal.name == disk.name)
        assert ours.issuers[0].pid == reader.pid and ours.read.p50_ms > 0
        total = int(Path(f"/sys/block/{disk.name}/stat").read_text().split()[0])
        assert 2 * min(rates) < ours.issuers[0].requests <= total
        stage.stop(reader)
        reader.stdout.close()
        wait_for(lambda: not rate() and not is_glimpsing())
        client.begin()
        subprocess.run(["dd", f"if={disk}", "of=/dev/null", "iflag=direct", "bs=4k", "count=7"], capture_output=True)
        wait_for(rate)
        wait_for(lambda: not rate())
        ours = next(signal for signal in client.end().signals.disks if signal.name == disk.name)
        assert [one.requests for one in ours.issuers if one.name == "dd"] == [7]
