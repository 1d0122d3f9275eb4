"""The config takes the obvious spellings of a value, and a refusal gives the valid form."""

import pytest

from stallwatch.analyzers.registry import read_limits
from stallwatch.cli.connect import load_config
from stallwatch.errors import StallwatchError


@pytest.fixture
def load(stage):
    return lambda text: load_config(stage.config(text))


@pytest.mark.parametrize(
    ("written", "plain"),
    [
        ('store.max_mib = "1GiB"', "store.max_mib = 1024"),
        ('store.max_mib = "512 MiB"', "store.max_mib = 512"),
        ('store.max_mib = "2048"', "store.max_mib = 2048"),
        ('store.keep_days = "2 weeks"', "store.keep_days = 14"),
        ('store.calm_detail_hours = "1h30m"', "store.calm_detail_hours = 1.5"),
        ('interval_s = "500ms"', "interval_s = 0.5"),
        ('probes.rdma.interval_s = "1m"', "probes.rdma.interval_s = 60"),
        ('loader = "PROCFS"', 'loader = "procfs"'),
        ('ebpf = "no"', "ebpf = false"),
        ('tracker.min_loss_share = "10%"', "tracker.min_loss_share = 0.1"),
        ("tracker.confirm_intervals = 4.0", "tracker.confirm_intervals = 4"),
        ('tracker.drain_cases = "gpu-fault"', 'tracker.drain_cases = ["gpu-fault"]'),
    ],
)
def test_obvious_spellings(load, written, plain):
    assert load(written) == load(plain)


def test_thresholds_take_units_too(load):
    config = load('[cases]\ncpu-frequency.all_core_mhz = "3GHz"\nremote-storage.min_latency_ms = "0.5s"')
    limits = read_limits(config)
    assert (limits["cpu-frequency"].all_core_mhz, limits["remote-storage"].min_latency_ms) == (3000, 500)


@pytest.mark.parametrize(
    ("text", "form"),
    [
        ('store.max_mib = "big"', "a number of MiB that is above 0, as in max_mib = 1024.0; or a size with its unit"),
        ('store.keep_days = "1h30"', "store.keep_days: '1h30' is ambiguous; write 1h30m"),
        ('interval_s = "1h"', "seconds that is at least 0.05 and at most 10"),
        ('loader = "ebpf"', 'one of "auto", "bcc", "libbpf", "perf", "procfs"'),
        ('ebpf = "maybe"', "true or false"),
        ("tracker.min_loss_share = 5", 'at most 1, as in min_loss_share = 0.05; or a percentage, such as "5%"'),
        ("tracker.confirm_intervals = 2.5", "a whole number that is at least 1 and at most 30"),
        ("tracker.drain_cases = 3", 'a list, as in drain_cases = ["gpu-fault",'),
        ("price.currency = 3", 'in quotes, as in currency = "USD"'),
        ("capacity.storage = 6", 'storage = "6GB/s"'),
        ('capacity.net = "400G"', "400Gb/s for bits or 400GB/s for bytes"),
        ("max_mib = 100", "write max_mib below a line [store]"),
        ('[store]\nloader = "perf"', "write loader at the top of the file"),
        ("store = 3", "write a line [store]"),
        ("cases.cpu-quota = false", "write a line [cases.NAME]"),
        ("[store]\nmax_mib = 1GiB", 'write max_mib = "1GiB"'),
        ("loader: procfs", 'write loader = "procfs"'),
        ("ebpf = False\n", "write ebpf = false"),
        ("interval_s = 0,5", "write interval_s = 0.5"),
        ("ebpf = true\nebpf = true", "once"),
    ],
)
def test_a_refusal_gives_the_valid_form(load, text, form):
    with pytest.raises(StallwatchError) as refusal:
        load(text)
    assert form in str(refusal.value)
