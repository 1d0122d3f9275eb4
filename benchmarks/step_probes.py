"""How much the step probes slow a real PyTorch job: pairs of short runs of one process, with and without them."""

import argparse
import statistics
import subprocess
import time
from pathlib import Path

from harness import median_with_interval
from stallwatch.config import Config
from stallwatch.probes.bpf import maps
from stallwatch.probes.bpf.loader import load_with_btf
from stallwatch.probes.bpf.uprobes import Uprobes
from stallwatch.probes.host import Host
from stallwatch.probes.probe import Context
from stallwatch.probes.steps.attachment import TORCH_LIBRARY, TORCH_TARGETS

PYTHON = Path(__file__).parent.parent / ".lab/frameworks/bin/python"
# For each line that it reads, it trains for so many steps, and prints the median time of one.
JOB = """
import ctypes, statistics, sys, time, torch
from torch import nn
ctypes.CDLL(None).mallopt(-1, 1 << 30), ctypes.CDLL(None).mallopt(-3, 32 << 20)
torch.set_num_threads(1)
model = nn.Sequential(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
images = torch.utils.data.TensorDataset(torch.rand(1, 3, 32, 32).expand(10**7, 3, 32, 32))
optimizer, batches = torch.optim.AdamW(model.parameters()), iter(torch.utils.data.DataLoader(images, int(sys.argv[1])))
def step():
    began = time.perf_counter()
    model(next(batches)[0]).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    return time.perf_counter() - began
for line in sys.stdin:
    print(statistics.median(step() for _ in range(int(line))), flush=True)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=400)
    parser.add_argument("--batch", type=int, default=24, help="sets the length of a step")
    options = parser.parse_args()
    context = Context(Host(), Config())
    program, command = load_with_btf(context, "steps", {}), [str(PYTHON), "-c", JOB, str(options.batch)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        probes = Uprobes(context, program, job.pid, TORCH_LIBRARY, TORCH_TARGETS)
        program.map(maps.TIMED).set(job.pid, 1)

        def step_s(probed: bool) -> float:
            assert job.stdin and job.stdout
            probes.want(TORCH_TARGETS if probed else ())
            while not probes.is_settled:
                time.sleep(0.005)
            assert len(probes.attached) == probed * len(TORCH_TARGETS), probes.error
            time.sleep(0.05)  # the same pause before each run
            print(5, file=job.stdin, flush=True)
            return float(job.stdout.readline())

        step_s(False)
        pairs = [{probed: step_s(probed) for probed in (n % 2 == 0, n % 2 == 1)} for n in range(options.pairs)]
    middle, low, high = (ratio - 1 for ratio in median_with_interval([pair[True] / pair[False] for pair in pairs]))
    print(
        f"steps of {1000 * statistics.median(pair[False] for pair in pairs):.1f} ms: median {middle:+.2%}"
        f" (95% interval {low:+.2%} to {high:+.2%}), {len(pairs)} pairs"
    )


if __name__ == "__main__":
    main()
