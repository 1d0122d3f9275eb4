"""The small readers and formats."""

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stallwatch import wire
from stallwatch.config import Config
from stallwatch.probes.cpu import clock_meters
from stallwatch.probes.files.procfs.diskstats import parse_diskstats
from stallwatch.probes.files.procfs.mdstat import parse_mdstat
from stallwatch.probes.files.procfs.numa_maps import parse_private_bytes
from stallwatch.probes.files.procfs.procstat import parse_cpu_ticks
from stallwatch.probes.host import Host
from stallwatch.probes.probe import Context
from stallwatch.probes.processes.table import ProcessTable, Stat, parse_stat, with_descendants
from stallwatch.probes.storage.latency_baseline import LatencyBaseline
from stallwatch.probes.symbols.kallsyms import KernelSymbols
from stallwatch.samples import Transfers
from stallwatch.util import histogram
from stallwatch.util.cpulist import format_cpulist, parse_cpulist

seeded = settings(derandomize=True, deadline=None, database=None)
WORDS = [
    "md0",
    ":",
    "active",
    "[2/1]",
    "recovery",
    "=",
    "9.5%",
    "\n",
    "cpu1",
    "7",
    "N0=3",
    "(x)",
    "R",
    "sda[0](F)",
    "²",
    "-",
]


@seeded
@given(st.sets(st.integers(0, 300)))
def test_a_cpu_list_reads_back(cpus):
    assert parse_cpulist(format_cpulist(cpus)) == cpus


@seeded
@given(st.lists(st.sampled_from(WORDS) | st.text(max_size=3), max_size=60).map(" ".join))
def test_parsers_give_sane_values_for_any_text(text):
    assert all(array.missing >= 0 for array in parse_mdstat(text, "") or ())
    assert all(size >= 0 for size in parse_private_bytes(text).values())
    assert parse_cpu_ticks(text).keys().isdisjoint(parse_diskstats(text))
    assert parse_stat(text) is None or ")" in text


@seeded
@given(st.lists(st.text(), max_size=5), st.integers(1, 9))
def test_frames_survive_any_chunking(messages, size):
    stream, buffer, bodies = b"".join(wire.encode(wire.Refused(text)) for text in messages), bytearray(), []
    for start in range(0, len(stream), size):
        buffer += stream[start : start + size]
        while (body := wire.take_message(buffer, 1 << 20)) is not None:
            bodies.append(msgspec.msgpack.decode(body)["message"])
    assert bodies == messages


def test_a_process_name_cannot_shift_the_fields():
    stat = parse_stat("7 (a) Z 9 (b) S 3 4 4 0 -1 64 12 0 0 0 5 6 0 0 20 0 1 0 777 0 88" + " 0" * 14 + " 2 0")
    assert stat == Stat("a) Z 9 (b", 3, 4, 64, 777, False, 12, 88, 11, 2, kernel_ticks=6)


def test_orphans_stay_in_their_tree_and_a_reused_pid_does_not():
    table = ProcessTable()
    table.add({12: Stat("worker", 11), 11: Stat("launcher", 10), 10: Stat("job", 1), 13: Stat("old", 10)})
    table.mark_dead(11)
    table.remove_dead()
    table.add({13: Stat("stranger", 1, started=99)})
    assert sorted(with_descendants([table.by_pid[10]])) == [10, 12]


def test_kernel_symbols_with_modules_out_of_order():
    lines = [
        b"1000 T first",
        b"1ff0 t __pfx_second",
        b"2000 t second",
        b"2800 D data",
        b"9000 t late\t[zfs]",
        b"5000 t early\t[nvme]",
    ]
    symbols = KernelSymbols(lines)
    names = [symbols.name(address) for address in (0xFFF, 0x1FF8, 0x2900, 0x5004, 0x9000, 0x900000)]
    assert names == ["[unknown]", "first", "second", "early [nvme]", "late [zfs]", "[unknown]"]
    assert not KernelSymbols([b"0000000000000000 T hidden"])


def test_every_kernel_symbol_of_a_long_list_is_found():
    symbols = KernelSymbols(b"%x %c f%d" % (16 * number, b"tDT"[number % 3], number) for number in range(1, 5000))
    functions = [number for number in range(1, 5000) if number % 3 != 1]
    assert [symbols.name(16 * number + 1) for number in functions] == [f"f{number}" for number in functions]
    assert [name in symbols for name in ("f2", "f4998", "f4", "f")] == [True, True, False, False]


def test_quantiles_fall_inside_their_bucket():
    fast, slow = 16 * 8 + 4, 24 * 8  # 98 to 106 microseconds, and 16.8 to 18.9 ms
    counts = {fast: 990, slow: 10}
    assert histogram.quantile_s(counts, 0.5) == pytest.approx(102e-6, rel=0.01)
    assert histogram.quantile_s(counts, 0.999) == pytest.approx(18.7e-3, rel=0.01)
    assert histogram.quantile_s({}, 0.5) is None


def test_a_disks_past_is_kept_by_load_and_outlasts_a_fault():
    def learn(requests, kib, ms):
        reads = Transfers(requests=requests, size_bytes=requests * kib << 10, latency_s=requests * ms / 1000)
        return past.learn(reads, Transfers(), 1.0)

    past = LatencyBaseline()
    assert learn(9000, 4, 0.1) is None and learn(1000, 1024, 0.9) is None
    assert learn(9000, 4, 0.1) == pytest.approx(1e-4)
    assert [learn(50, 4, 20) for _ in range(60)][-1] < 3e-4


def test_the_busy_clock_is_the_tsc_rate_times_aperf_over_mperf(monkeypatch):
    counts = iter([(0, 0, 0), (4 * 10**9, 15 * 10**8, 10**9)])
    monkeypatch.setattr(clock_meters.perf, "interruptible_cpus", lambda context: [3])
    monkeypatch.setattr(clock_meters.perf, "open_event", lambda *_, **__: -1)
    monkeypatch.setattr(clock_meters.perf, "read_group", lambda leader: next(counts))
    meter = clock_meters.MsrMeter(Context(Host(), Config()), 9)
    assert (meter.read([3], None), meter.read([3], 2.0)) == ({}, {3: 3000})
