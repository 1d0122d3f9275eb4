"""The files that the manual's examples name, all simulated."""

import gzip
import shutil
import tarfile

from support import files, job_files, pauses, trace_files, trees
from support.cluster import node, ranks, samples, save
from support.command import PROJECT
from support.history import CALM, THROTTLED, Recorder
from support.job_errors import started

DEMO = PROJECT / "cli/demo.rec"


def nccl_test(busbw):
    ranks = [f"#  Rank {rank} Group 0 Pid {70 + rank} on gpu-17 device {rank} [0x1{rank}] H100" for rank in range(8)]
    figures = f"{8 * 2**30 / busbw * 1.75 / 1e3:.0f} {busbw / 1.75:.2f} {busbw:.2f} 0"
    lines = [
        "# Collective test starting: all_reduce_perf",
        "# nThread 1 nGpus 8 minBytes 8 maxBytes 8589934592 step: 2(factor) warmup iters: 5 iters: 20",
        "# Using devices",
        *ranks,
        "#       size count type redop root time algbw busbw #wrong time algbw busbw #wrong",
        f"  8589934592 2147483648 float sum -1 {figures} {figures}",
        "# Out of bounds values : 0 OK",
        f"# Avg bus bandwidth    : {busbw}",
    ]
    return "\n".join(lines) + "\n"


def write_examples(folder):
    kernel_log = files.dmesg(files.xid(79, "GPU has fallen off the bus."))
    texts = {"train.log": files.nccl(*files.channels("Socket/0")), "dmesg.txt": kernel_log}
    trees.write(folder, texts | {"good.log": nccl_test(470), "new.log": nccl_test(300)})
    (folder / "dumps").mkdir()
    for name, dump in job_files.dumps(job_files.waiting(9), job_files.done(8)).items():
        (folder / "dumps" / name).write_bytes(dump)
    (folder / "nvidia-bug-report.log.gz").write_bytes(gzip.compress((files.smi() + kernel_log).encode()))
    for step, name in enumerate(("before", "after")):
        uptime = {"proc/uptime": f"{5000 + trees.APART_S * step}.00 1.00"}
        trees.write(folder / name, uptime | trees.load([1.0])(step) | trees.process(70, cpus="0")(step))
    with tarfile.open(folder / "sosreport-gpu17.tar.xz", "w:xz", preset=0) as archive:
        archive.add(folder / "after", "sosreport")
        archive.add(folder / "dmesg.txt", "sosreport/dmesg")
    for name, played in {"good.rec": [CALM], "slow.rec": [THROTTLED], "job.rec": samples(busy=2, drives=2)}.items():
        with Recorder(folder / name) as recorder:
            recorder.play(8, *played)
    shutil.copy(DEMO, folder)
    save(folder / "answers", **dict.fromkeys(("gpu1", "gpu2", "gpu3", "gpu4"), node(busy=2, drives=2)))
    return folder


def _write_failed_job(folder):
    """A job of 16 ranks on two nodes. Rank 9 fails when its GPU falls off the bus, and the others time out."""
    starts = (started(rank, f"gpu{17 + rank // 8}", 16, f"{0x3B + rank % 8:x}000") for rank in range(16))
    job_log = (
        *starts,
        job_files.traceback("RuntimeError: CUDA error: unspecified launch failure", 9),
        job_files.timeouts(*(rank for rank in range(16) if rank != 9)),
        job_files.torchrun({1: 1}, base=8, host="gpu18"),
    )
    kernel_log = f"Jan  5 02:59:59 gpu18 kernel: {files.xid(79, 'GPU has fallen off the bus.')}\n"
    trees.write(folder, {"job.log": "".join(job_log), "kern.log": kernel_log})


def _write_hang(path):
    """A recording of four ranks, of which rank 2 waits for a lock and the others for rank 2."""
    states = (pauses.snapshot(2, "lock", pauses.LOCKED) if rank == 2 else pauses.waiting(rank) for rank in range(4))
    with Recorder(path) as recorder:
        pauses.paused(*states, player=recorder)


def _write_fleet(folder):
    """Eight nodes' answers. A CPU quota holds up two nodes, and another has an odd kernel argument."""
    usual, throttled = node(drives=2), node(ranks(waits=0.0, quota=0.3), drives=2)
    odd = usual | {"configuration": usual["configuration"] | {"kernel_arguments": "iommu.strict=1"}}
    answers = {f"gpu{number}": usual for number in range(1, 9)}
    save(folder, **answers | {"gpu3": throttled, "gpu4": throttled, "gpu7": odd})


def write_shown_examples(folder):
    """Adds the files whose output the manual shows to those of `write_examples`."""
    write_examples(folder)
    _write_failed_job(folder)
    _write_hang(folder / "hang.rec")
    _write_fleet(folder / "nodes")
    (folder / "trace.json").write_text(trace_files.Job().steps(trace_files.loads, 5).text())
    return folder
