"""On a wide node, probes read little and still see a change. The node is a tree that poses as this machine."""

from collections import Counter

import pytest

from stallwatch.config import Config
from stallwatch.probes.cpu.clocks import ClocksProbe
from stallwatch.probes.cpu.idle import IdleProbe
from stallwatch.probes.host import Tree
from stallwatch.probes.network.rdma import RdmaProbe
from stallwatch.probes.pci.probe import PciProbe
from stallwatch.probes.probe import Context
from stallwatch.probes.storage import smart
from stallwatch.probes.storage.drives import DrivesProbe
from support.samples import cpu_load, job, rank
from support.trees import CPU, config_space, pci_switch, write

CPUS = range(128)


class Node(Tree):
    live = True

    def __init__(self, root, files):
        super().__init__(str(write(root, files)))
        self.folder, self.reads, self.context = root, Counter(), Context(self, Config())

    def data(self, path):
        self.reads[path.rpartition("/")[2]] += 1
        return super().data(path)

    def read(self, probe, files=(), times=1):
        """The last sample after a change. Only the reads of this call are counted."""
        write(self.folder, dict(files))
        self.reads.clear()
        return [sample for _ in range(times) if (sample := probe.read(1.0))][-1]


def cpufreq(**values):
    return {f"{CPU}/cpu{cpu}/cpufreq/{name}": khz for cpu in CPUS for name, khz in values.items()}


def test_clocks_are_read_for_some_busy_cpus_with_every_ranks_and_a_cap_on_all_is_seen(tmp_path):
    node = Node(tmp_path, cpufreq(scaling_cur_freq=3_000_000, scaling_max_freq=3_800_000))
    node.context.publish(cpu_load(*[0.0] * 28, *[1.0] * 100))
    node.context.publish(job(rank(cpu=77)))
    probe = ClocksProbe(node.context)
    node.read(probe)
    read = [cpu for cpu, mhz in enumerate(node.read(probe, times=3).mhz) if mhz]
    assert 77 in read and 28 <= read[0] < 64 < read[-1] and 16 <= len(read) <= 24
    assert node.reads["scaling_cur_freq"] <= 3 * 24 and node.reads["scaling_max_freq"] <= 8
    (group,) = node.read(probe, cpufreq(scaling_max_freq=1_500_000), times=3).limits
    assert (group.cpus, group.cap_mhz) == ("0-127", 1500)


def test_a_few_cpus_stand_for_all_in_the_idle_states(tmp_path):
    def states(time_us):
        files = {"state0/name": "C1", "state0/time": time_us, "state1/name": "C6", "state1/disable": 1}
        return {f"{CPU}/cpu{cpu}/cpuidle/{name}": value for cpu in CPUS for name, value in files.items()}

    node = Node(tmp_path, states(0))
    probe = IdleProbe(node.context)
    node.read(probe)
    shallow, deep = node.read(probe, states(500_000)).states
    assert (shallow.idle_s, deep.disabled_cpus) == (pytest.approx(64), 128) and node.reads["time"] <= 2 * 16


def port(number, words=0, errors=0, state="4: ACTIVE"):
    files = {"state": state, "counters/port_xmit_data": words, "counters/link_downed": 0}
    files["hw_counters/packet_seq_err"] = errors
    return {f"sys/class/infiniband/mlx5_{number}/ports/1/{name}": value for name, value in files.items()}


def test_many_ports_are_read_every_other_tick_and_an_unused_one_only_for_its_traffic(tmp_path):
    node = Node(tmp_path, {name: value for number in range(8) for name, value in port(number).items()})
    probe = RdmaProbe(node.context)
    node.read(probe, times=3)
    node.read(probe, port(0, words=10**9), times=2)
    sample = node.read(probe, port(0, words=2 * 10**9, errors=70), times=2)
    assert (sample.span_s, sample.ports[0].sent_bytes, sample.ports[0].events) == (2, 4 * 10**9, {"packet_seq_err": 70})
    assert node.reads == {"port_xmit_data": 8, "packet_seq_err": 1}
    down = node.read(probe, port(0, words=2 * 10**9, errors=70, state="1: DOWN"), times=2).ports[0]
    assert down.used and not down.active


def test_a_drive_is_asked_for_its_alarm_and_only_then_for_its_heat(tmp_path, monkeypatch):
    def refuse(controller):
        raise PermissionError

    def hwmon(celsius, alarm):
        return {
            "sys/class/nvme/nvme0/hwmon1/temp1_input": 1000 * celsius,
            "sys/class/nvme/nvme0/hwmon1/temp1_alarm": alarm,
        }

    monkeypatch.setattr(smart, "read_log", refuse)
    node = Node(tmp_path, hwmon(40, 0))
    probe = DrivesProbe(node.context)
    node.read(probe)
    assert node.read(probe).drives[0].temperature_c == 40 and node.reads == {"temp1_alarm": 1}
    assert node.read(probe, hwmon(80, 1)).drives[0].temperature_c == 80
    assert node.read(probe, hwmon(60, 0)).drives[0].temperature_c == 60
    monkeypatch.setattr(
        smart, "read_log", lambda controller: bytes([0, *(323).to_bytes(2, "little")]).ljust(512, b"\0")
    )
    assert node.read(probe).drives[0].temperature_c == 49.85 and not node.reads


def test_pci_devices_take_turns_but_a_slow_link_is_followed_and_one_silence_is_no_loss(tmp_path):
    files = {name: value for number in range(6) for name, value in pci_switch(number).items()}
    node, gpu = Node(tmp_path, files), "sys/bus/pci/devices/0000:13:00.0"
    probe = PciProbe(node.context)

    def seen(change, times):
        return next(one for one in node.read(probe, change, times).devices if one.address in gpu)

    node.read(probe, times=3)
    assert seen({f"{gpu}/current_link_speed": "2.5 GT/s PCIe"}, 3).link.speed_gts == 2.5
    assert node.reads["current_link_speed"] <= 60 + 3
    assert not seen({f"{gpu}/config": b"\xff" * 64}, 1).lost
    assert seen({}, 1).lost
    assert (
        seen({f"{gpu}/config": config_space(), f"{gpu}/current_link_speed": "32.0 GT/s PCIe"}, 1).link.speed_gts == 32
    )
