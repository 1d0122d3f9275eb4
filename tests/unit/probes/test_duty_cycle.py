"""When a sampling window of a disk's requests is enough, and how it is scaled up."""

import pytest

from stallwatch.probes.bpf.maps import IssuerTotal
from stallwatch.probes.storage.disk_latency import DiskTrace
from stallwatch.probes.storage.duty_cycle import FULL_TRACE_TICKS, DutyCycle
from stallwatch.samples import Disk, Issuer, Transfers
from support.samples import fed, job, loader, rank


def disk(requests, mean_s=0.0001, seen_mean_s=None):
    """`requests` is by PID."""
    issuers = tuple(
        Issuer(pid=pid, name="x", requests=count, size_bytes=4096 * count, latency_s=count * (seen_mean_s or mean_s))
        for pid, count in requests.items()
    )
    total = sum(requests.values())
    return Disk(name="nvme0n1", kind="nvme", reads=Transfers(requests=total, latency_s=total * mean_s), issuers=issuers)


FLOOD, WAITS = disk({9: 50_000}), job(rank(running=0.5, disk=0.5)).jobs


@pytest.mark.parametrize(
    ("disks", "jobs", "sampling"),
    [
        pytest.param([FLOOD], job(rank()).jobs, True, id="a neighbour floods, and the job does not wait"),
        pytest.param([disk({70: 50_000})], WAITS, True, id="the job floods"),
        pytest.param([FLOOD, disk({1: 5}, 0.003)], (), True, id="logs go to another disk"),
        pytest.param([disk({70: 5000})], WAITS, False, id="no flood"),
        pytest.param([disk({9: 50_000, 70: 200})], WAITS, False, id="the job waits with few requests"),
        pytest.param([FLOOD], job(fed(loader(0.5, running=0.5, disk=0.5))).jobs, False, id="so does its loader"),
        pytest.param([disk({70: 50_000}), disk({70: 20}, 0.02)], WAITS, False, id="a second disk is slow"),
        pytest.param([disk({70: 50_000}, 0.005)], WAITS, False, id="the flooded disk is slow"),
        pytest.param([disk({70: 50_000}, 0.001, 0.0001)], WAITS, False, id="it stalls between windows"),
    ],
)
def test_a_sampling_window_has_to_show_whatever_could_cause_a_verdict(disks, jobs, sampling):
    duty_cycle = DutyCycle()
    duty_cycle.update(disks, jobs, 1.0)
    assert duty_cycle.sampling is sampling


def test_a_job_that_reads_in_bursts_is_traced_whole_after_one_miss():
    duty_cycle, seen, states = DutyCycle(), disk({9: 50_000, 70: 2000}), []
    for _ in range(FULL_TRACE_TICKS + 2):
        duty_cycle.update([FLOOD if duty_cycle.sampling else seen], WAITS, 1.0)
        states.append(duty_cycle.sampling)
    assert states == [True, *[False] * FULL_TRACE_TICKS, True]


def test_a_sampling_window_is_scaled_to_what_the_disk_counted():
    def issuers(factor):
        reader = IssuerTotal(40 * factor, 4000 * factor, 80 * factor, b"reader")
        return [(7, reader), (8, IssuerTotal(10 * factor, 500 * factor, 50 * factor, b"writer"))]

    window = DiskTrace({100: 30, 120: 10}, {130: 10}, issuers(1))
    whole = DiskTrace({100: 300, 120: 100}, {130: 100}, issuers(10))
    assert window.scaled(400, 100) == whole
    assert DiskTrace({}, {}, []).scaled(5, 0) == window.scaled(0, 0) == DiskTrace({}, {}, [])
