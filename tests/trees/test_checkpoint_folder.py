"""Which of the files that a real process writes give the folder of its checkpoints."""

import os

import pytest

from stallwatch.config import Config
from stallwatch.probes.host import Host
from stallwatch.probes.probe import Context
from stallwatch.probes.steps.writes import WRITING_BYTES, WriteWatcher
from support.samples import rank


@pytest.mark.skipif(not os.path.exists("/proc/self/io"), reason="the kernel does not count a process's writes")
@pytest.mark.parametrize(
    ("name", "is_named"), [("run/3.pt", True), ("torchinductor_alice/a.so", False), (".triton/cache/b.cubin", False)]
)
def test_a_log_or_a_compilers_cache_is_not_named(tmp_path, name, is_named):
    path = tmp_path / name
    path.parent.mkdir(parents=True)
    with (tmp_path / ".log").open("w"):
        watcher = WriteWatcher(Context(Host(), Config(interval_s=1e-6)), os.getpid())
        watcher.read(rank(), made_steps=True)
        with path.open("wb", buffering=0) as file:
            file.write(bytes(2 * WRITING_BYTES))
            watcher.read(rank(), made_steps=False)
    assert watcher.folder == (str(path.parent) if is_named else None)
