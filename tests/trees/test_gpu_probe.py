"""What the `gpu` probe makes of NVML's answers, read by read. Every GPU here is simulated, by the stand-in library."""

import pytest

from stallwatch.config import Config
from stallwatch.probes.gpu.probe import GpuProbe
from stallwatch.probes.host import Host
from stallwatch.probes.probe import Context
from support import nvml
from support.command import wait_for
from support.nvml import ADDRESSES

NO_PERMISSION = 4


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return nvml.build(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def driver(library, tmp_path, monkeypatch):
    driver = nvml.Driver(library, tmp_path / "nvml-state")
    for name, value in driver.variables.items():
        monkeypatch.setenv(name, value)
    return driver


@pytest.fixture
def start(driver):
    """Starts the probe, once the test has set up the driver."""
    probes = []

    def start():
        probes.append(GpuProbe(Context(Host(), Config())))
        return probes[-1]

    yield start
    for probe in probes:
        probe.close()
        probe.context.close()


def reading(probe):
    return wait_for(lambda: (sample := probe.read(1.0)) and not sample.hang and sample)


@pytest.mark.parametrize(
    ("second_gpu", "users"),
    [
        ({}, {}),
        ({"pid": 77}, {77: (ADDRESSES[1],)}),
        ({"pid": 77, "instances": 2}, {77: (ADDRESSES[1],)}),
        ({"pids_error": NO_PERMISSION}, None),
        ({"pids_error": NO_PERMISSION, "instances": 2}, None),
        ({"error": NO_PERMISSION}, None),
    ],
)
def test_the_users_of_the_gpus_are_known_only_while_every_gpu_lists_its_processes(driver, start, second_gpu, users):
    driver.set(1, **second_gpu)
    probe = start()
    assert probe.context.gpu_users is None
    reading(probe)
    assert probe.context.gpu_users == users
    probe.close()
    assert probe.context.gpu_users is None
