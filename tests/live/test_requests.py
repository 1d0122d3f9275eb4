"""The requests probe on the real kernel. The lab has the whole range of times, llama.cpp, and older kernels."""

import pytest

from lab import request_times
from support import exchanges
from support.marks import needs_ebpf

pytestmark = needs_ebpf


@pytest.fixture(scope="module")
def wire():
    with exchanges.Wire() as wire:
        yield wire


@pytest.mark.parametrize("name", exchanges.CHECKS)
def test_exchange(wire, name):
    exchanges.CHECKS[name](wire)


def test_a_real_server_is_found_and_timed_as_by_its_clients_clock(stage):
    assert not request_times.wrong(request_times.compare(stage, "uvicorn-workers"))
