"""Reads the statistics of a real veth, in a network namespace of its own."""

import subprocess
import sys

from support.marks import needs, needs_root

SCRIPT = """
import errno, os, sys
from stallwatch.probes.network.driver_statistics import DriverStatistics

def error_of(interface):
    try:
        DriverStatistics(interface, bool).read()
    except OSError as error:
        return errno.errorcode[error.errno]

statistics = DriverStatistics("v0", bool)
os.system("ip link add v0 numrxqueues 1 numtxqueues 1 type veth peer name v1")
assert 0 < len(statistics.read()) < 100
os.system("ip link del v0; ip link add v0 index 70 numrxqueues 512 numtxqueues 512 type veth peer name v1 index 71")
counters = statistics.read()
assert len(counters) > 1500 and (counters["peer_ifindex"], counters["rx_queue_511_drops"]) == (71, 0)
assert (error_of("lo"), error_of("gone")) == ("ENOTSUP", "ENODEV")
assert "pyroute2.ethtool.ioctl" in sys.modules and "pyroute2.netlink" not in sys.modules
"""


@needs_root
@needs("ip")
def test_counters_may_grow_to_thousands_and_most_of_pyroute2_stays_unloaded():
    done = subprocess.run(["unshare", "--net", sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
