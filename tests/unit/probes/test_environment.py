"""Reading a process's environment from its memory, which may hold anything."""

import ctypes
import os

import pytest

from stallwatch.probes.jobs.environment.process import current_environment


def test_what_a_process_has_set_is_read(monkeypatch):
    monkeypatch.setenv("NCCL_ALGO", "Tree")
    address = ctypes.addressof(ctypes.c_void_p.in_dll(ctypes.CDLL(None), "environ"))
    assert b"NCCL_ALGO=Tree" in current_environment(os.getpid(), address).split(b"\0")


@pytest.mark.parametrize("table", [0, 8, 2**63, 2**64 - 1])
def test_a_table_that_points_nowhere_gives_nothing(table):
    pointer = ctypes.c_uint64(table)
    assert current_environment(os.getpid(), ctypes.addressof(pointer)) is None
