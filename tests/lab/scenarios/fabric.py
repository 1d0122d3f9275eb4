"""Soft-RoCE over a veth pair inside a guest."""

import subprocess

from lab.rig import CORE, OTHER
from lab.scenario import Scenario
from lab.scenarios.common import NODE
from support.command import wait_for


def link(rig, first):
    """Both ends are in one namespace, so rules ahead of the local table send the packets over the wire."""
    rig.run("modprobe -a crc32_generic veth sch_netem rdma_rxe ib_uverbs")
    rig.run(f"ip link add v{first} type veth peer name v{first + 1}")
    rig.callback(rig.run, f"rdma link del rxe{first}; rdma link del rxe{first + 1}; ip link del v{first}")
    rig.run("ip rule del pref 0 && ip rule add pref 100 table local || true")
    for end in (first, first + 1):
        rig.run(f"""
            echo 1 > /proc/sys/net/ipv4/conf/v{end}/accept_local
            echo 1 > /proc/sys/net/ipv6/conf/v{end}/disable_ipv6
            ip address add 192.0.2.{end + 1}/24 dev v{end}
            ip link set v{end} up
            ip rule add pref 10 iif lo from 192.0.2.{end + 1} table {end + 10}
            rdma link add rxe{end} type rxe netdev v{end}
        """)
        rig.callback(rig.run, f"ip rule del table {end + 10}")
    for end in (first, first + 1):
        rig.run(f"ip route replace default dev v{end} table {end + 10}")


def sends(rig):
    link(rig, 0)
    rig.run("ip link set lo up")
    # A connection gives up after seven retries, so the job starts it again, as a launcher would.
    # -D puts off its reports, for each of which a second thread spins on its CPU to measure the clock.
    test = "ib_write_bw -x 1 -s 16384 -t 8 --run_infinitely -D 3600 -F"
    script = f"""while :; do
        taskset -c {OTHER} {test} -d rxe1 & until ss -Hlt | grep -q .; do sleep 0.1; done
        {test} -d rxe0 127.0.0.1; kill -9 $!; wait
    done"""
    rig.process = rig.start("taskset", "-c", CORE, "sh", "-c", script, stdout=subprocess.DEVNULL)
    wait_for(lambda: int(rig.run("cat /sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts")) > 100)
    return rig.process


def loss(rig):
    rig.run(f"tc qdisc add dev v0 root netem loss {rig.draw('loss_pct', 1.0, 3.0)}%")
    return "loses packets"


def _flap(rig, name):
    down_s, up_s = rig.draw("down_s", 0.1, 0.4), rig.draw("up_s", 2.0, 4.0)
    rig.repeat(
        (
            lambda: rig.run(
                f"ip link set {name} down; sleep {down_s}; ip link set {name} up;"
                f" ip route replace default dev {name} table 1{name[1:]}"
            ),
            up_s,
        )
    )


def flaps(rig):
    _flap(rig, "v0")
    return "rxe", "down"


def unused_port_flaps(rig):
    link(rig, 2)
    _flap(rig, "v2")


def unequal_mtus(rig):
    link(rig, 2)
    rig.run(f"ip link set v3 mtu {rig.draw('mtu', 2000, 9000)}")
    return "v3 has MTU"


SCENARIOS = [
    Scenario("roce-loss", NODE, sends, loss, "rdma-congestion", "risk"),
    Scenario("roce-loss-from-the-start", NODE, sends, loss, "rdma-congestion", "risk", early=True),
    Scenario("port-flaps", NODE, sends, flaps, "rdma-link", "risk"),
    Scenario("unused-port-flaps", NODE, sends, unused_port_flaps, like="rdma-link", watch_s=10),
    Scenario("unequal-mtus", NODE, sends, unequal_mtus, "host-tuning", "note", early=True),
]
