"""One probe's failure or hang never stops another."""

import threading

import pytest

from stallwatch.config import Config, ProbeConfig
from stallwatch.daemon.sampling.scheduler import Scheduler
from stallwatch.probes.host import Host
from stallwatch.probes.probe import Context, Probe, Unavailable
from stallwatch.samples import Iommu, Missing, Pressure
from support.command import wait_for


class Steady(Probe):
    name, yields = "steady", Pressure

    def read(self, span_s):
        return Pressure(some={})


@pytest.fixture
def beside_steady():
    schedulers = []

    def start(read, **config):
        odd = type("Odd", (Probe,), {"name": "odd", "yields": Iommu, "read": read})
        settings = Config(interval_s=0.05, probes={"odd": ProbeConfig(**config)})
        schedulers.append(Scheduler([odd, Steady], Context(Host(), settings), lambda: None))
        return schedulers[-1]

    yield start
    for scheduler in schedulers:
        scheduler.close()


def collect(scheduler, enough):
    samples = []

    def poll():
        frame = scheduler.poll()
        samples.extend(frame.samples if frame else ())
        return enough(samples)

    wait_for(poll, lambda: samples)
    return samples


def of(kind, samples):
    return [sample for sample in samples if isinstance(sample, kind)]


def test_a_hung_probe_costs_one_thread_and_comes_back(beside_steady):
    release, calls = threading.Event(), []

    def read(self, span_s):
        calls.append(span_s)
        release.wait()
        return Iommu(groups={})

    scheduler = beside_steady(read, deadline_s=0.05)
    (missing,) = of(Missing, collect(scheduler, lambda samples: len(of(Pressure, samples)) >= 6))
    assert (missing.kind, len(calls)) == ("Iommu", 1) and "has not answered" in missing.reason
    assert [runner.status().state for runner in scheduler.runners] == ["hung", "ok"]
    release.set()
    collect(scheduler, lambda samples: len(of(Iommu, samples)) >= 2)


def test_a_probe_that_raises_is_made_anew(beside_steady):
    instances = []

    def read(self, span_s):
        instances.append(self)
        if len(instances) < 3:
            raise KeyError("surprise")
        return Iommu(groups={})

    samples = collect(beside_steady(read), lambda samples: of(Iommu, samples))
    assert "surprise" in of(Missing, samples)[0].reason and len(of(Pressure, samples)) >= 3
    assert len(set(instances)) == 3


def test_an_unavailable_probe_says_what_would_enable_it(beside_steady):
    def read(self, span_s):
        raise Unavailable("no such thing", "buy one")

    scheduler = beside_steady(read)
    (missing,) = of(Missing, collect(scheduler, lambda samples: len(of(Pressure, samples)) >= 4))
    assert (missing.enable, scheduler.runners[0].status().enable) == ("buy one", "buy one")


def test_each_probe_has_its_own_interval(beside_steady):
    scheduler = beside_steady(lambda self, span_s: Iommu(groups={}), interval_s=3600)
    assert len(of(Iommu, collect(scheduler, lambda samples: len(of(Pressure, samples)) >= 6))) == 1
