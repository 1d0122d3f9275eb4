"""What a test needs of this machine."""

import os
import shutil

import pytest

from support.stage import CPUS, has_ebpf

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
needs_ebpf = pytest.mark.skipif(not has_ebpf(), reason="needs root, BTF, libbpf and the host's PID namespace")
needs_two_cpus = pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")
