"""Where in a function a uprobe goes. One in the middle of an instruction would crash the job."""

import os
import platform

import pytest

from stallwatch.probes.bpf.uprobes import cheap_offset


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are instructions of x86-64")
@pytest.mark.parametrize(
    ("code", "passed"),
    [
        ("4155 4989d5", 0),  # push; mov
        ("f30f1efa 55", 4),  # endbr64; push
        ("488b3f 4883c710 e954ba34fb", 7),  # mov; add; jmp
        ("f30f1efa 488b3f 4883c70a e954ba34fb", 11),
        ("488b3f 4883c710 4889f8", 0),  # mov; add; mov
        ("488b3f e954ba34fb", 0),
        ("f30f", 0),
    ],
)
def test_only_known_instructions_are_passed_over(tmp_path, code, passed):
    (tmp_path / "library").write_bytes(bytes(16) + bytes.fromhex(code))
    fd = os.open(tmp_path / "library", os.O_RDONLY)
    offset = cheap_offset(fd, 16)
    os.close(fd)
    assert offset == 16 + passed
