"""How fast `analyze` reads logs and in how much memory, beside a Python loop that only counts their lines."""

import argparse
import random
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from commands import COUNT_LINES, measured

from harness import STALLWATCH
from support import job_files

MB = 10**6


def nccl(n: int) -> str:
    """Nothing but NCCL's lines, a fifth of them channels between nodes."""
    rank, who = n % 512, f"node-{n % 64}:{1000 + n % 512}:{n % 9973} [{n % 8}] NCCL INFO"
    if n % 100 == 0:
        return f"{who} comm 0x{n:x} rank {rank} nranks 512 cudaDev {n % 8} busId 7000 - Init COMPLETE\n"
    if n % 5 == 1:
        return f"{who} Channel {n % 32:02}/0 : {rank}[1] -> {n % 509}[0] [receive] via NET/IB/{n % 8}/GDRDMA\n"
    return f"{who} AllReduce: opCount {n:x} sendbuff 0x{n * 4096:x} count {n % 4099} datatype 7 op 0 [nranks=512]\n"


def kernel(n: int) -> str:
    """A storm of Xids in every tenth line."""
    if n % 10 == 0:
        words = f"NVRM: Xid (PCI:0000:{n % 7:02x}:00): 13, pid={n % 9973}, name=python, Graphics Exception: ESR 0x{n:x}"
    else:
        words = f"audit: type=1400 audit({n}.114:63): apparmor=STATUS operation=profile_replace pid={n % 9973}"
    return f"Dec 25 01:{n // 60 % 60:02}:{n % 60:02} node-1 kernel: [{n / 7:.6f}] {words}\n"


def training(n: int) -> str:
    return nccl(n) if n % 1000 == 1 else f"[rank{n % 8}]: step {n} | loss {1 / (n + 1):.6f} | lr 3e-4 | 412.6 ms/step\n"


def ranks(n: int) -> str:
    """A job of 4,096 ranks under `srun -l` and torchrun, which log NCCL's start and then their steps."""
    rank, step = n % 4096, n // 4096
    if step == 0:
        return f"{rank // 8:3}: {job_files.launcher('Setting OMP_NUM_THREADS environment variable')}" * (rank % 8 == 0)
    if step < 30:
        return f"{rank // 8:3}: {nccl(n)}"
    clock = f"2026-12-25 01:{step // 60 % 60:02}:{step % 60:02},{n % 1000:03}"
    return f"{rank // 8:3}: [rank{rank}]: {clock} - INFO - step {step} | loss {1 / (n + 1):.6f} | 412.6 ms/step\n"


def crash() -> str:
    """How that job ends: one rank raises, the others time out, and 512 launchers report it."""
    logs = [job_files.labelled(" 17: ", job_files.traceback(job_files.CUDA_OOM, 139))]
    logs += (job_files.labelled(f"{rank // 8:3}: ", job_files.timeout(rank)) for rank in range(4096) if rank != 139)
    reports = (job_files.torchrun({0: -6}, 8, base=8 * node, host=f"gpu{node}") for node in range(512))
    return "".join([*logs, *(job_files.labelled(f"{node:3}: ", report) for node, report in enumerate(reports))])


def tracebacks(n: int) -> str:
    """Nothing but the same traceback of 20 frames from each of 16,384 ranks, whose lines are mixed node by node."""
    node, row, local = n // (8 * 42), n // 8 % 42, n % 8
    if row in (0, 41):
        text = job_files.CUDA_OOM if row else "Traceback (most recent call last):"
    elif row % 2:
        text = f'  File "/opt/venv/lib/python3.11/site-packages/torch/nn/layer{row}.py", line {row}, in forward'
    else:
        text = f"    return self._call_impl_{row}(*args, **kwargs)"
    return f"{node % 2048:4}: [rank{(8 * node + local) % 16384}]: {text}\n"


def short_tracebacks(n: int) -> str:
    """As many errors as fit, which passes the limit on them."""
    return str(job_files.traceback(f"KeyError: {n % 100}", n % 4096))


def perf_script(n: int) -> str:
    dice = random.Random(n % 50_000)
    frames = (
        f"\tffffffff81{dice.randrange(1 << 24):06x} f_{dice.randrange(3)}+0x1c ([kernel.kallsyms])\n" for _ in range(12)
    )
    return f"python {n % 97} [{n % 64:03}] {n / 7:.6f}:   1000 cycles:P: \n{''.join(frames)}\n"


def write_log(path: Path, line: Callable[[int], str], size_bytes: int) -> None:
    """Of 100 MB that differ, repeated."""
    lines, written = list[str](), 0
    while written < min(size_bytes, 100 * MB):
        lines.append(line(len(lines)))
        written += len(lines[-1])
    with path.open("w") as file:
        for _ in range(round(size_bytes / written)):
            file.writelines(lines)
        file.write(crash() if line is ranks else "")


def timed(*command: object) -> tuple[float, float]:
    """Seconds of CPU time, start included, and the peak of its resident memory in MiB."""
    return measured(*command)[:2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    kinds = {line.__name__: line for line in (nccl, kernel, training, ranks, tracebacks, short_tracebacks, perf_script)}
    parser.add_argument("--kinds", nargs="+", choices=kinds, default=list(kinds))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        for line in (kinds[name] for name in options.kinds):
            for megabytes in options.megabytes:
                write_log(path := Path(folder, "log"), line, megabytes * MB)
                ours_s, mib = timed(STALLWATCH, "analyze", path)
                peer_s, _ = timed(sys.executable, "-c", COUNT_LINES, path)
                print(
                    f"{line.__name__:<17}{megabytes:>5} MB: {path.stat().st_size / MB / ours_s:4.0f} MB/s,"
                    f" {mib:3.0f} MiB, {ours_s / peer_s:4.1f} times the loop's CPU time",
                    flush=True,
                )


if __name__ == "__main__":
    main()
