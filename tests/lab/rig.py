"""What a scenario works with: a stage, the dice, and a guest's emulated hardware."""

import os
import random
import signal
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path

from lab.agent import qmp
from support.command import wait_for
from support.stage import CPUS, Stage

# The lab and the daemon keep to one CPU, and the job runs on another.
CORE, OTHER = CPUS[-1], CPUS[0]


class Rig(Stage):
    def __init__(self, folder, seed):
        super().__init__(folder)
        self.dice = random.Random(seed)
        self.drawn = {}
        self.prefix = []
        """Puts a command into the namespaces that stand for the node."""

    def draw(self, name, low, high):
        value = self.dice.randint(low, high) if isinstance(low, int) else round(self.dice.uniform(low, high), 2)
        self.drawn[name] = value
        return value

    def job(self, *work, cpus=(CORE,), **options):
        self.process = self.workload(*work, cpus=cpus, **options)
        return self.process

    def train(self, cgroup=None, prefix=(), **options):
        """Starts `training.py`, and waits until it takes steps."""
        panel, pairs = self.panel, (f"{name}={value}" for name, value in options.items())
        job = self.job("trains", self.panel_path, *pairs, cgroup=cgroup, prefix=prefix)
        wait_for(lambda: panel.steps > 3 or job.poll() is not None)
        return job

    def neighbour(self, *work, name="neighbour", cpus=(OTHER,), **options):
        return self.workload(*work, name=name, cpus=cpus, **options)

    def run(self, command):
        done = subprocess.run([*self.prefix, "sh", "-ec", command], capture_output=True, text=True)
        assert not done.returncode, f"{command}: {done.stderr}"
        return done.stdout.strip()

    def set(self, path, value, back=None):
        """Only for a guest's own settings."""
        path = Path(path)
        self.callback(path.write_text, back or path.read_text())
        path.write_text(str(value))

    def repeat(self, *steps):
        """Goes round and round `(action, seconds)` until the scenario ends."""
        over = threading.Event()

        def go_round():
            while True:
                for action, seconds in steps:
                    action()
                    if over.wait(seconds):
                        return

        thread = threading.Thread(target=go_round)
        thread.start()
        self.callback(thread.join)
        self.callback(over.set)

    def namespaces(self, *kinds):
        """From now on `run` and the daemon are inside them."""
        keeper = self.neighbour("asleep", name="keeper", prefix=["unshare", *kinds])
        self.prefix = ["nsenter", f"--target={keeper.pid}", *kinds]

    def file_system(self, device, options="relatime"):
        folder = self.folder / f"on-{device.name}"
        folder.mkdir()
        self.run(f"mke2fs -qF -t ext4 -b 4096 -E nodiscard,assume_storage_prezeroed=1 {device}")
        self.run(f"mount -o {options} {device} {folder}")
        self.callback(wait_for, lambda: not subprocess.run(["umount", folder], capture_output=True).returncode)
        return folder

    def controller(self, serial):
        """Drives get their names in the order in which they answer."""
        self.run("modprobe nvme")

        def find():
            drives = Path("/sys/class/nvme").iterdir()
            return next(
                (d for d in drives if any(d.glob("nvme*n1")) and (d / "serial").read_text().strip() == serial), None
            )

        return wait_for(find)

    def nvme(self, serial="a"):
        device = Path("/dev") / f"{self.controller(serial).name}n1"
        wait_for(device.exists)
        return device

    def cap_drive(self, serial, *, iops=0, bps=0):
        """In the emulator: the guest sees only a slower drive."""
        fixed = {"device": f"drive-{serial}", "iops_rd": 0, "iops_wr": 0, "bps_rd": 0, "bps_wr": 0}
        qmp("block_set_io_throttle", iops=iops, bps=bps, **fixed)
        self.callback(qmp, "block_set_io_throttle", iops=0, bps=0, **fixed)

    def slow_the_iommu(self):
        """The emulator then logs what its IOMMU does, which takes time, as a trap to a hypervisor would."""
        arm = ("smmuv3_cmdq_*", "smmuv3_*_mmio", "smmuv3_inv_*", "smmuv3_*range_inval", "smmu_iotlb_inv_*")
        for name in arm if os.uname().machine == "aarch64" else ("vtd_inv_*", "vtd_reg_*"):
            qmp("trace-event-set-state", name=name, enable=True)
            self.callback(qmp, "trace-event-set-state", name=name, enable=False)

    @contextmanager
    def paused(self):
        """QEMU is apt to crash a kernel that patches its code for a probe while another CPU runs through it."""
        groups = [process.pid for process in self._processes if process.poll() is None]
        for group in groups:
            os.killpg(group, signal.SIGSTOP)
        yield
        for group in groups:
            os.killpg(group, signal.SIGCONT)

    def keep_off_the_job(self):
        self.callback(os.sched_setaffinity, 0, os.sched_getaffinity(0))
        os.sched_setaffinity(0, {OTHER})
