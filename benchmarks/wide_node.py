"""The daemon's cost on a made-up node of 256 CPUs, 8 GPUs, 16 ports and 32 disks, by its number of threads.

The threads, and the disks as loop devices, are real. The rest is simulated. The node exporter reads the real machine,
as a yardstick for its speed.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from harness import CLIENTS, connected, daemon, exporter, running
from meters import bpf_s, children_mib, cpu_s, memory_mib, timing_bpf
from stallwatch import Client
from support import nvml
from support.stage import Stage
from wide_tree import DRIVES, GPUS, PORTS, WideTree

# The last minute of samples is then whole, and has been summed up once.
WARM_UP_S = 65
ROUND_S = 12
# At this rate the job's 0.8 of a CPU gives as many samples as 64 busy CPUs of 256 do by default. The job has
# two real CPUs while the simulated ones idle, which is not to count as a narrow mask.
CONFIG = "profile.hz = 190\ncases.cpu-affinity.max_cpus = 1\nbudget.period_s = 10\nbudget.cpu_share = {}"


def run_for(tree: WideTree, scrape: Callable[[], None], seconds: int) -> None:
    began = time.monotonic()
    for second in range(1, seconds + 1):
        tree.advance()
        scrape()
        time.sleep(max(0.0, began + second - time.monotonic()))


def require_all_seen(client: Client) -> None:
    signals = client.check().signals
    ranks = max((len(job.ranks) for job in signals.jobs or ()), default=0)
    seen = ranks, len(signals.gpus or ()), len(signals.rdma or ()), min(DRIVES, len(signals.disks or ()))
    if seen != (GPUS, GPUS, PORTS, DRIVES):
        sys.exit(f"The daemon sees only a part of the node: {seen} ranks, GPUs, ports and disks.")


def measure(stage: Stage, disks: list[str], threads: int, options: argparse.Namespace) -> float:
    folder = Path(stage.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm")))
    tree, driver = WideTree(folder), nvml.Driver(nvml.build(stage.folder), folder / "nvml")
    driver.set(count=GPUS)
    state = tempfile.mkdtemp(dir=stage.folder)
    prefix = [*tree.prefix, "env", *(f"{name}={value}" for name, value in driver.variables.items())]
    job = [sys.executable, str(Path(__file__).with_name("wide_job.py")), str(threads), *disks]
    started = daemon(state, prefix=prefix, config=CONFIG.format(options.budget))
    with (
        started as ours,
        connected(options.client, f"{state}/socket"),
        running(*job, stdout=subprocess.PIPE) as launcher,
        exporter() as (peer, scrape),
    ):
        assert launcher.stdout
        for gpu in range(GPUS):
            driver.set(gpu, pid=int(launcher.stdout.readline()))
        run_for(tree, scrape, WARM_UP_S)
        costs, peer_s = [], cpu_s(peer)
        for _ in range(options.rounds):
            before = cpu_s(ours), bpf_s(ours)
            run_for(tree, scrape, ROUND_S)
            costs.append(((cpu_s(ours) - before[0]) / ROUND_S, (bpf_s(ours) - before[1]) / ROUND_S))
        theirs = (cpu_s(peer) - peer_s) / (options.rounds * ROUND_S)
        memory = f"{memory_mib(ours):.1f} MiB, and {children_mib(ours):.1f} MiB in children"
        with Client(f"{state}/socket") as client:
            require_all_seen(client)
            memory += f"; {shedding}" if (shedding := client.status().shedding) else ""
    (own, programs), totals = map(statistics.mean, zip(*costs, strict=True)), [sum(cost) for cost in costs]
    print(
        f"{threads} threads: {own + programs:.2%} of a core (rounds from {min(totals):.2%} to {max(totals):.2%}),"
        f" of it {programs:.2%} in BPF; {(own + programs) / theirs:.2f} times the node exporter; {memory}",
        flush=True,
    )
    return float((own + programs) / theirs)


def main() -> None:
    most = min(50_000, int(Path("/proc/sys/kernel/pid_max").read_text()) // 6250 * 5000)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({most // 10, 5000, most}))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--budget", type=float, default=1.0, help="budget.cpu_share; by default nothing is shed")
    for kind, meaning in CLIENTS.items():
        parser.add_argument(f"--{kind}", dest="client", action="store_const", const=kind, help=meaning)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder, Stage(Path(folder)) as stage, timing_bpf():
        disks = [str(stage.loop_device()) for _ in range(DRIVES)]
        costs = [measure(stage, disks, threads, options) for threads in options.threads]
    print(f"{options.threads[-1] / options.threads[0]:g} times the threads: {costs[-1] / costs[0]:.1f} times the cost")


if __name__ == "__main__":
    main()
