"""Detects an RDMA port whose pauses, waits, loss or retransmits are high for its traffic."""

from collections.abc import Iterator
from math import inf
from typing import NamedTuple

from stallwatch.analyzers.case import CannotTell, Case, Finding, Limits, Outcome, Page, fact, lacks
from stallwatch.analyzers.queries.evidence import port_source
from stallwatch.analyzers.window import Window
from stallwatch.config import Count, Positive, Share
from stallwatch.samples import Nics, Rdma, RdmaPort
from stallwatch.schema.verdicts import Evidence, Owner

LOSS = (
    *("packet_seq_err", "out_of_sequence", "local_ack_timeout_err", "roce_adp_retrans", "port_xmit_discards"),
    *("rcvd_seq_err", "out_of_seq_request", "rx_drops", "retrans_pkts", "retrans_timeout_events"),
)
NOTIFICATIONS = ("rp_cnp_handled", "np_cnp_sent", "np_ecn_marked_roce_packets")
NO_BUFFERS = ("out_of_buffer", "rnr_nak_retry_err")
MIN_WAIT_TICKS = 1_000_000  # some milliseconds
PACKET_BYTES = 4096  # the largest, so that a guess at the packet count errs low
_PFC = "Check that PFC and ECN are on for the RDMA priority on every hop (`mlnx_qos -i NIC`, and the switches)."
_FABRIC = "Send this verdict to whoever runs the fabric."
TEXTS: dict[str, tuple[str, Owner, str]] = {
    "paused": ("is paused by the network", "shared", f"The far side sends the pauses. {_FABRIC} {_PFC}"),
    "pausing": (
        "pauses the network, as it cannot keep up",
        "node",
        "This NIC sends the pauses: check its PCIe link (`lspci -vv`), ACS, and the NUMA node of the buffers.",
    ),
    "loss": ("loses packets", "shared", f"{_FABRIC} {_PFC} Loss on one port alone points to its cable."),
    "wait": (
        "waits for credits to send",
        "shared",
        f"The switch holds it back. {_FABRIC} Ask for the hot link, and whether adaptive routing is on.",
    ),
    "marked": ("is slowed by congestion notifications", "shared", f"A queue on the path is full. {_FABRIC} {_PFC}"),
    "buffers": ("finds no receive buffers posted", "job", "The receiver posts buffers too late: check its CPU."),
}


class CongestionLimits(Limits, frozen=True):
    """Sets how many congestion events a port may have for its traffic."""

    # The least number of packets in an interval. With fewer, the port is idle.
    min_packets: Count = 100
    min_events: Count = 10
    # Each loss resends a whole window, so one in ten thousand packets already shows.
    min_loss_share: Share = 0.0001
    min_notification_share: Share = 0.01
    min_paused_share: Share = 0.05
    # Pause frames per packet, for a NIC that counts the frames but not their time.
    min_pause_frame_share: Share = 0.001
    # Ticks of port_xmit_wait for each four bytes sent. A healthy H100 port's lifetime ratio is 0.00001.
    min_wait_ticks_per_word: Positive = 0.005
    # Ticks between two readings of perfquery whose count of the traffic is saturated: some tenths of a second.
    min_wait_ticks_alone: Count = 100_000_000
    # At this share of the line rate, back pressure is only the link being full.
    full_rate_share: Share = 0.8


class Symptom(NamedTuple):
    """Holds one sign of congestion. Its `kind` is a key of `TEXTS`."""

    kind: str
    evidence: Evidence


def judge(window: Window, limits: CongestionLimits) -> Outcome:
    samples = window.require_recent(Rdma)
    nic_samples = window.recent(Nics)
    if len(nic_samples) == 1 and not window.snapshots:  # a wide node's are far apart, and one may hold a mere burst
        nic_samples = list(window.series(Nics))[-2:]
    findings, judged = [], False
    paused = {nic.name for sample in nic_samples[-1:] for nic in sample.nics if nic.pauses}
    for port in samples[-1].ports:
        judged = judged or (port.events is not None and _packets(port) >= limits.min_packets)
        symptoms = []
        if not (paused.isdisjoint(port.netdevs) or _at_full_rate(port, samples[-1].span_s, limits)):
            packets_per_s = _packets(port) / (samples[-1].span_s or 1)
            symptoms += _lasting([list(_pause_symptoms(port, one, packets_per_s, limits)) for one in nic_samples])
        if port.events and any(_port_symptoms(port, samples[-1].span_s, limits)):
            series = ((past, one.span_s) for one in samples for past in one.ports if past.name == port.name)
            symptoms += _lasting([list(_port_symptoms(past, span_s, limits)) for past, span_s in series])
        if symptoms:
            findings.append(_finding(port, symptoms, samples[-1].span_s))
    if findings or judged:
        return findings
    if any(port.source for port in samples[-1].ports):
        counters = "`sudo perfquery -x` or `ethtool -S` twice, a minute apart under load"
        return CannotTell("no rise in the ports' traffic is shown", f"add the output of {counters}")
    if window.snapshots and len(window.series(Rdma)) == 1:
        return lacks(window, Rdma)
    if any(_packets(port) >= limits.min_packets for port in samples[-1].ports):
        return CannotTell("the busy ports have no congestion counters that work")
    return CannotTell("no RDMA traffic", "look again under load", idle=True)


def _lasting(intervals: list[list[Symptom]]) -> list[Symptom]:
    """Returns the latest symptoms, of the kinds that every interval showed."""
    kinds = [{symptom.kind for symptom in symptoms} for symptoms in intervals]
    return [symptom for symptom in intervals[-1] if all(symptom.kind in seen for seen in kinds)] if intervals else []


def _packets(port: RdmaPort) -> int:
    return port.packets or ((port.sent_bytes or 0) + (port.received_bytes or 0)) // PACKET_BYTES


def _at_full_rate(port: RdmaPort, span_s: float | None, limits: CongestionLimits) -> bool:
    if not span_s or not port.rate_gbps:
        return False
    gbps = 8 * max(port.sent_bytes or 0, port.received_bytes or 0) / span_s / 1e9
    return gbps >= limits.full_rate_share * port.rate_gbps


def _port_symptoms(port: RdmaPort, span_s: float | None, limits: CongestionLimits) -> Iterator[Symptom]:
    events, packets = port.events or {}, _packets(port)
    if not events:
        return
    source, full = port_source(port), _at_full_rate(port, span_s, limits)
    for kind, names, least in (
        ("loss", LOSS, limits.min_loss_share),
        ("marked", () if full else NOTIFICATIONS, limits.min_notification_share),
        ("buffers", NO_BUFFERS, limits.min_notification_share),
    ):
        for name in names:
            if packets >= limits.min_packets and events.get(name, 0) >= max(limits.min_events, least * packets):
                yield Symptom(kind, fact(name, 1e6 * events[name] / packets, "per million packets", source))
    ticks = events.get("port_xmit_wait", 0)
    words = max(1, (port.sent_bytes or 0) / 4)
    least_ticks = max(MIN_WAIT_TICKS, limits.min_wait_ticks_per_word * words)
    if not full and port.sent_bytes is not None and ticks >= least_ticks:
        yield Symptom("wait", fact("port_xmit_wait", ticks / words, "ticks per word sent", source))
    elif port.source and port.sent_bytes is None and ticks >= limits.min_wait_ticks_alone:
        yield Symptom("wait", fact("port_xmit_wait", ticks, "ticks between the readings", source))


def _pause_symptoms(port: RdmaPort, sample: Nics, packets_per_s: float, limits: CongestionLimits) -> Iterator[Symptom]:
    nics = [nic for nic in sample.nics if nic.name in port.netdevs]
    # Between two files the time is unknown, and frames are judged by the packets alone.
    span_s = sample.span_s or 1
    least_frames_per_s = limits.min_pause_frame_share * packets_per_s if packets_per_s >= limits.min_packets else inf
    for nic in (nic for nic in nics if sample.span_s or nic.source):
        pauses = nic.pauses or {}
        timed = bool(sample.span_s) and any(name.endswith("_duration") for name in pauses)
        source = nic.source or f"ethtool -S {nic.name}"
        for name, rise in pauses.items():
            kind, rate = "paused" if name.startswith("rx") else "pausing", rise / span_s
            if name.endswith("_duration"):
                if timed and rate / 1e6 >= limits.min_paused_share:
                    yield Symptom(kind, fact(name, min(100.0, rate / 1e4), "% of the time", source))
            elif not timed and rise >= limits.min_events and rate >= least_frames_per_s:
                per_packet = fact(name, 1e6 * rate / packets_per_s, "per million packets", source)
                yield Symptom(kind, fact(name, rate, "frames/s", source) if sample.span_s else per_packet)


def _finding(port: RdmaPort, symptoms: list[Symptom], span_s: float | None) -> Finding:
    kinds = list(dict.fromkeys(symptom.kind for symptom in symptoms))
    _, owner, remedy = TEXTS[kinds[0]]
    evidence = [symptom.evidence for symptom in symptoms]
    if span_s and port.sent_bytes is not None:
        evidence.append(fact("sending", 8 * port.sent_bytes / span_s / 1e9, "Gb/s", port_source(port)))
    return Finding(
        subject=port.name,
        owner=owner,
        what=f"RDMA port {port.name} {' and '.join(TEXTS[kind][0] for kind in kinds[:2])}",
        evidence=tuple(evidence),
        remedy=remedy,
        verify=f"{symptoms[0].evidence.name} stops rising under the same traffic.",
    )


CASE = Case(
    "rdma-congestion",
    CongestionLimits,
    judge,
    Page(
        title="The RDMA fabric is congested",
        raised="A busy RDMA port keeps showing too many signs of congestion for its traffic. The signs are lost or"
        " retransmitted packets, congestion notifications, waits for send credits, pause frames and missing receive"
        " buffers. For pause frames, the verdict says which side sends them."
        "\nPlain `perfquery` may not be able to count the traffic, because its counters saturate. Then port_xmit_wait"
        " must rise by at least 100 million ticks between two readings.",
        quiet="The counters are high but no longer rise, have been reset, or are saturated. Notifications, waits and"
        " pauses are normal on a port that runs at 80% of its line rate or more. The retries that Soft-RoCE makes on a"
        " clean link are ignored.",
        cost="It is a risk. A rank spins while it waits for the network, and that cannot be told from useful work.",
        fix="Check PFC and ECN on every hop, and the routing. If the NIC sends the pauses, look at its host.",
        proof="lab",
        proof_detail="Soft-RoCE with and without packet loss. Soft-RoCE has no pauses, waits or notifications, so"
        " those are simulated. The thresholds have not been tried on a real fabric.",
    ),
    of_node=True,
    idles_gpus=True,
    lowers=("net",),
    cause=lambda one: f"congestion at RDMA port {one.subject}",
)
