"""A training loop, its loaders and its ranks: faults that reach it through a wait, and faults that do not."""

import os
import shutil
import subprocess
from pathlib import Path
from unittest import SkipTest

from lab.rig import CORE, OTHER
from lab.scenario import HERE, Scenario
from lab.scenarios.common import NODE
from support.command import wait_for
from support.stage import WORKLOADS


def trains(source=lambda rig: "", transform_s=0.0, **options):
    def job(rig):
        rig.cpu, rig.io, rig.panel.transform_s = rig.cgroup(), rig.cgroup("io"), transform_s
        given = {name: value(rig) if callable(value) else value for name, value in options.items()}
        return rig.train(cgroup=rig.io, source=source(rig), **given)

    return job


def loader(source=lambda rig: "", transform_s=0.008, **options):
    return trains(source, transform_s, **{"loader": "process", "loader_cpu": OTHER} | options)


def ranks(**options):
    return trains(ranks=2, cpus=f"{CORE},{OTHER}", **options)


def spinning_ranks(**options):
    """They hold no GPU, so only a launcher's variable tells that they are in lockstep."""
    return ranks(cuda=cuda, prefix=["env", "WORLD_SIZE=2"], **options)


def on_loop(rig):
    rig.disk = rig.loop_device()
    return rig.disk


def on_stacked_loop(rig):
    rig.backing = rig.loop_device()
    rig.disk = rig.loop_device(rig.backing)
    return rig.disk


def on_fuse(rig):
    if not os.path.exists("/dev/fuse"):
        raise SkipTest("needs /dev/fuse")
    rig.mount = rig.folder / "bucket"
    rig.mount.mkdir()
    rig.neighbour("serve", "fuse", rig.panel_path, rig.mount, name="slowfs")
    rig.callback(subprocess.run, ["umount", "--lazy", "--no-canonicalize", rig.mount], check=True)
    return rig.mount / "shard"


def on_a_store(rig):
    rig.neighbour("serve", "store", rig.panel_path, rig.folder / "port", name="store")
    port = (rig.folder / "port").read_text()
    rig.mount = f"127.0.0.1:{port}"
    return port


def on_nfs(rig):
    export, rig.mount = rig.folder / "export", rig.folder / "datasets"
    rig.run(f"""
        modprobe -a nfsd nfsv4 sch_netem; ip link set lo up
        mkdir -p {export} {rig.mount} /var/lib/nfs; touch /var/lib/nfs/etab
        mount -t tmpfs none {export}; truncate -s 64M {export}/shard
        mount -t nfsd none /proc/fs/nfsd
        exportfs -i -o ro,fsid=0,no_root_squash,no_subtree_check 127.0.0.1:{export}
    """)
    rig.callback(rig.run, f"rpc.nfsd 0; exportfs -ua; exportfs -f; umount /proc/fs/nfsd; umount -l {export}")
    rig.start("taskset", "-c", OTHER, "rpc.mountd", "--foreground", "-N", 3, stderr=subprocess.DEVNULL)
    rig.run(f"taskset -c {OTHER} rpc.nfsd -N 3 -G 10 -L 10 2")
    rig.run(f"for p in $(grep -lx nfsd /proc/[0-9]*/comm | cut -d/ -f3); do taskset -pc {OTHER} $p; done")
    rig.set("/sys/devices/virtual/workqueue/cpumask", f"{1 << OTHER:x}")
    options = "ro,vers=4.1,addr=127.0.0.1,clientaddr=127.0.0.1"
    rig.run(f"timeout -s KILL 60 mount -i -t nfs4 -o {options} 127.0.0.1:/ {rig.mount}")
    rig.callback(wait_for, lambda: not subprocess.run(["umount", "-i", rig.mount], capture_output=True).returncode)
    return rig.mount / "shard"


def cuda(rig):
    if not shutil.which("gcc"):
        raise SkipTest("needs gcc")
    rig.run(f"gcc -O1 -shared -fPIC -o {rig.folder}/libcuda.so.1 {Path(WORKLOADS).with_name('cuda.c')}")
    return rig.folder / "libcuda.so.1"


def slow_transform(rig):
    rig.panel.transform_s = rig.draw("transform_s", 0.03, 0.2)


def slower_transform(rig):
    rig.panel.transform_s = rig.draw("transform_s", 0.012, 0.015)


def hog_on_the_loader(rig):
    for _ in range(rig.draw("hogs", 4, 6)):
        rig.neighbour("busy", name="greedy")
    return "greedy"


def small_hog_on_the_loader(rig):
    rig.neighbour("busy", name="greedy")


def slow_disk(rig):
    rig.io.limit_io(rig.backing, "riops", rig.draw("iops", 15, 30))
    return rig.disk.name


def slow_server(rig):
    rig.panel.server_s = rig.draw("server_s", 0.03, 0.2)
    return str(rig.mount)


def slower_server(rig):
    rig.panel.server_s = rig.draw("server_s", 0.004, 0.008)


def slow_link(rig):
    rig.run(f"tc qdisc add dev lo root netem delay {rig.draw('delay_ms', 50, 150)}ms")
    rig.callback(rig.run, "tc qdisc del dev lo root")
    return f"NFS mount {rig.mount}"


def collects(rig):
    rig.panel.collect_every = rig.draw("every", 3, 15)
    return f"PID {int(rig.panel.last_rank_pid)}"


def extra_work(rig):
    rig.panel.extra_s = rig.draw("extra_s", 0.01, 0.06)
    return f"rank 1 (PID {int(rig.panel.last_rank_pid)})", "log_metrics"


def evaluation(rig):
    rig.panel.evaluates = 1


LOADER, RANKS, ON_FUSE, ON_STORE = loader(), ranks(), loader(on_fuse), trains(on_a_store, step_s=0.04)
SCENARIOS = [
    Scenario("slow-transform", HERE, LOADER, slow_transform, "input-bound", "stall", function="augment"),
    Scenario("loader-keeps-ahead", HERE, LOADER, slower_transform, like="input-bound"),
    Scenario("evaluation", HERE, LOADER, evaluation, like="input-bound", unchecked=True),
    Scenario("hog-on-the-loader", HERE, LOADER, hog_on_the_loader, "cpu-contention", "stall"),
    Scenario(
        "hog-on-a-background-thread",
        HERE,
        trains(gpu_s=0.03, background_cpu=OTHER),
        small_hog_on_the_loader,
        like="cpu-contention",
    ),
    Scenario(
        "slow-disk-of-a-loader",
        HERE,
        loader(on_stacked_loop, 0.002, loader="thread"),
        slow_disk,
        "storage-latency",
        "stall",
    ),
    Scenario("slow-fuse", HERE, ON_FUSE, slow_server, "remote-storage", "stall", words=("slowfs",)),
    Scenario("loader-hides-fuse", HERE, ON_FUSE, slower_server, like="remote-storage"),
    Scenario("slow-object-store", HERE, ON_STORE, slow_server, "remote-storage", "stall"),
    Scenario("slow-nfs", NODE, loader(on_nfs, 0.0, step_s=0.06), slow_link, "remote-storage", "stall"),
    Scenario("full-collections", HERE, ranks(heap=2_000_000), collects, "python-gc", "stall"),
    Scenario("young-garbage", HERE, trains(heap=2_000_000, garbage=1, step_s=0.002), like="python-gc"),
    Scenario("late-rank", HERE, RANKS, extra_work, "straggler", "stall"),
    Scenario("late-rank-beside-a-spin", HERE, spinning_ranks(), extra_work, "straggler", "stall"),
    Scenario("ranks-spin-for-their-gpus", HERE, spinning_ranks(gpu_s=0.03), like="straggler"),
]
