"""Detects an RDMA port in use that flaps, takes errors or runs slower than its siblings."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from stallwatch.analyzers.case import CannotTell, Case, Finding, Limits, Outcome, Page, fact, lacks
from stallwatch.analyzers.queries.evidence import port_source
from stallwatch.analyzers.window import Window
from stallwatch.config import Count
from stallwatch.samples import Nics, Rdma, RdmaPort
from stallwatch.text import count, figure

DOWNS = ("link_downed", "link_down_events_phy")
RETRAINS = "link_error_recovery"
# A port that is down for this long is not just retraining.
DOWN_S = 10.0
# If this many physical ports are in use and all of them go down, the switch is at fault.
MIN_PORTS_FOR_SWITCH = 3
_COUNTERS = "`sudo perfquery -x` or `ethtool -S` twice, a minute apart under load"


class PortLimits(Limits, frozen=True):
    """Sets how many link errors a port may have."""

    # They must come in the last minute, in three readings or more. A healthy link takes a stray error now and then.
    min_errors: Count = 10


def judge(window: Window, limits: PortLimits) -> Outcome:
    latest = window.require_latest(Rdma)
    used = [port for port in latest.ports if port.used]
    if not used and any(port.source for port in latest.ports):
        return CannotTell("nothing shows which RDMA ports are used", f"add the output of {_COUNTERS}")
    if not used:
        return CannotTell("no RDMA port has carried traffic", "look again under load", idle=True)
    if _is_healthy(window, latest):
        return []
    past, readings = _history(window, used)
    drops = {port.name: _drops(past[port.name], readings[port.name]) for port in used}
    # The virtual functions of one port share its cable.
    cables = max(len({port.parent for port in used if port.parent}), sum(not port.parent for port in used))
    switch = cables >= MIN_PORTS_FOR_SWITCH and all(drops.values())
    checked = (
        _flapping(window, port, drops[port.name], switch)
        or _errors(window, port, readings[port.name], limits)
        or _slower(port, latest.ports)
        for port in used
    )
    if findings := list(filter(None, checked)):
        return findings
    if unseen := next((port for port in used if port.down_because == "parent unseen"), None):
        return CannotTell(
            f"the virtual function {unseen.name} is down, and its physical function's port cannot be seen",
            "run stallwatch in the host's network namespace",
        )
    if any(readings.values()):
        return []
    if any(port.source for port in used):
        return CannotTell("the ports are up, but no link errors can be counted", f"add the output of {_COUNTERS}")
    if window.snapshots and len(window.series(Rdma)) > 1:
        return CannotTell("the used ports have no link counters that work")
    return lacks(window, Rdma) if len(window.series(Rdma)) < 10 else CannotTell("the ports have no link counters")


def _has_link(port: RdmaPort) -> bool:
    """Tells whether nothing shows the port's physical link to be down. A virtual function goes down with its pod."""
    return port.active or port.down_because in ("released", "parent unseen")


def _is_healthy(window: Window, latest: Rdma) -> bool:
    """Tells quickly whether all is well: the link counters work and stand still, and each kind of port has one rate."""
    used = {port.name for port in latest.ports if port.used}
    past = [port for sample in window.series(Rdma) for port in sample.ports if port.name in used]
    if any(port.link_events or not port.active for port in past) or all(port.link_events is None for port in past):
        return False
    rates = {(port.kind, port.rate_gbps) for port in latest.ports if port.active}
    nics = (nic for sample in window.series(Nics) for nic in sample.nics)
    return len(rates) == len(dict(rates)) and not any(nic.link_events for nic in nics)


def _history(window: Window, ports: list[RdmaPort]) -> tuple[dict[str, list[bool]], dict[str, list[dict[str, int]]]]:
    """Returns, by port, whether it was up in each sample of the last minute, and the readings of its link counters."""
    past: defaultdict[str, list[bool]] = defaultdict(list)
    readings: defaultdict[str, list[dict[str, int]]] = defaultdict(list)
    for reading in (port for sample in window.series(Rdma) for port in sample.ports):
        past[reading.name].append(_has_link(reading))
        if reading.link_events is not None:
            readings[reading.name].append(reading.link_events)
    for nic in (nic for sample in window.series(Nics) for nic in sample.nics if nic.link_events):
        for port in (port for port in ports if nic.name in port.netdevs):
            readings[port.name].append(nic.link_events)
    return past, {port.name: readings[port.name] for port in ports}


def _drops(up: list[bool], readings: list[dict[str, int]]) -> int:
    """Counts how often a port went down. Its state and two counters can each show the same drop, so the most counts."""
    seen = 0 if all(up) else max(not up[-1], sum(before and not after for before, after in pairwise(up)))
    return max(seen, *(sum(reading.get(name, 0) for reading in readings) for name in DOWNS))


def _flapping(window: Window, port: RdmaPort, drops: int, switch: bool) -> Finding | None:
    if not drops:
        return None
    state = f"went down {count(drops, 'time')}" if _has_link(port) or drops > 1 else "was in use, and is down"
    recent = (one for sample in window.last(Rdma, DOWN_S) for one in sample.ports if one.name == port.name)
    transient = any(map(_has_link, recent)) and drops < 2
    errors = {name: rise for name, rise in (port.link_events or {}).items() if name not in DOWNS and window.snapshots}
    finding = _finding(port, state, {"link down": drops, **errors}, "times", shared=switch, inconclusive=transient)
    past = (one for sample in window.series(Rdma) for one in sample.ports if one.name == port.name)
    if any(one.down_because == "set down" for one in past):
        interface = port.netdevs[0] if port.netdevs else "INTERFACE"
        return replace(
            finding,
            owner="node",
            inconclusive=True,
            what=f"{finding.what}: its interface was set down",
            remedy=f"If that was not meant, find what did it, and run `sudo ip link set {interface} up`.",
        )
    if port.down_because == "disabled":
        return replace(
            finding,
            inconclusive=True,
            what=f"{finding.what}: it is disabled",
            remedy="If that was not meant, see that its cable is plugged in, and enable it with `sudo ibportstate`.",
        )
    if drops < 2 and port.down_because == "no subnet manager":
        return replace(
            finding,
            owner="shared",
            what=f"RDMA port {port.name} has a link, and waits for the subnet manager",
            remedy="Send this to whoever runs the fabric; `sudo sminfo` shows whether a subnet manager answers.",
        )
    return finding


def _errors(window: Window, port: RdmaPort, readings: list[dict[str, int]], limits: PortLimits) -> Finding | None:
    errors = sum(map(Counter, filter(None, readings)), Counter[str]())
    repeated = window.snapshots or sum(map(bool, readings)) > 2
    if not repeated or (errors.total() < limits.min_errors and errors[RETRAINS] < 2):
        return None
    return _finding(port, f"takes link errors ({errors.most_common(1)[0][0]})", dict(errors.most_common()), "errors")


def _slower(port: RdmaPort, ports: Sequence[RdmaPort]) -> Finding | None:
    rates = Counter(one.rate_gbps for one in ports if one.active and one.kind == port.kind and one.rate_gbps)
    usual = max(rates, key=lambda rate: (rates[rate], rate), default=0.0)
    if not (port.active and port.rate_gbps) or port.rate_gbps >= usual:
        return None
    state = f"runs at {figure(port.rate_gbps)} Gb/s, and its siblings at {figure(usual)}"
    # Several at the same lower rate may be another network, such as the one for storage.
    facts = {"rate": port.rate_gbps, "its siblings' rate": usual}
    return _finding(port, state, facts, "Gb/s", advice=rates[port.rate_gbps] > 1, inconclusive=True)


def _finding(
    port: RdmaPort,
    state: str,
    facts: dict[str, float],
    unit: str,
    *,
    shared: bool = False,
    advice: bool = False,
    inconclusive: bool = False,
) -> Finding:
    device = "DEVICE" if " " in port.name else port.name.rpartition(":")[0] or port.name
    repair = f"Reseat, clean or replace its cable and transceivers; `mlxlink -d {device} -m -c` shows the signal."
    return Finding(
        subject=port.name,
        owner="shared" if shared else "node",
        culprit=port.name,
        what=f"RDMA port {port.name} {state}",
        evidence=tuple(fact(name, value, unit, port_source(port)) for name, value in facts.items()),
        remedy="Every used port was hit, so send this to whoever runs the switch." if shared else repair,
        verify=f"`ibstat {device}` shows the port active at its full rate, and its error counters stand still.",
        symptoms=() if advice else (("rdma-congestion", port.name),),
        advice=advice,
        inconclusive=inconclusive,
    )


CASE = Case(
    "rdma-link",
    PortLimits,
    judge,
    Page(
        title="An RDMA link is faulty",
        raised="An RDMA port that has carried traffic in the last hour is down, or went down in the last minute. Or it"
        " keeps getting link errors, or runs at a lower rate than the other ports of its kind."
        "\nThat usually warrants a drain. It does not if the port dropped once and is back, was set down or disabled,"
        " or waits for the subnet manager. A lower rate does not, because it may be by design. If three or more"
        " physical ports are in use and all of them drop, the switch is blamed instead of the node."
        "\nIn `ibstat` output, an InfiniBand port counts as used if it has a LID. Errors in `perfquery` output need"
        " two readings. In a kernel log, failed firmware and a flapping link warrant a drain, and overheating and"
        " cable errors are reported too. In a job's log, it is raised without a drain for a port that went down, or"
        " for a completion error that no rank's death came before.",
        quiet="The port is unused or was never cabled, or it has only a stray error. Counters that no longer rise, are"
        " saturated or have been reset do not count. A virtual function may go down while its physical port stays up,"
        " as when its pod ends. If several ports run at the same lower rate, it is a note.",
        cost="It is a risk. A rank spins while it waits for the network, and that cannot be told from useful work.",
        fix="Check the cable, the transceivers and the switch's port.",
        proof="lab",
        proof_detail="A Soft-RoCE port that flaps or stays down. Soft-RoCE has no physical layer, so link errors,"
        " rates and virtual functions are simulated.",
    ),
    of_node=True,
    tenant_safe=True,
    idles_gpus=True,
    lowers=("net",),
    breaks=("network",),
    cause=lambda one: f"a faulty RDMA link ({one.subject})",
)
