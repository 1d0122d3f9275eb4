"""Puts the samples of one node's files together for the cases, and their answers together for the user."""

from collections.abc import Iterator, Sequence

from msgspec import json
from msgspec.structs import replace

from stallwatch.analyzers.registry import CASES
from stallwatch.probes.files.devices import ethtool
from stallwatch.probes.files.log_times import is_later
from stallwatch.probes.files.reader import Reading
from stallwatch.probes.files.system.kernel_messages import KernelReading
from stallwatch.probes.registry import PROBES
from stallwatch.samples import AnySample, Frame, Missing
from stallwatch.samples.devices import DeviceEvent, Gpus, KernelLog
from stallwatch.samples.environment import Views
from stallwatch.schema.verdicts import NO_FILE, Answer, Input, Unchecked, Verdict, worst_first
from stallwatch.text import some_of
from stallwatch.util.ids import id_of

TREE = "copied /proc and /sys"
MAX_EVIDENCE = 16
ON_THE_NODE = "`stallwatch check` on the node, while the job runs"
SMI = "`nvidia-smi -q`, while the job runs"
DMESG = "`sudo dmesg`"
LSPCI = "`sudo lspci -vvv`"
NCCL = "the job, run with `NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=INIT,ENV,NET,GRAPH`"
PERF = "`sudo perf record -ag sleep 10; sudo perf script`"
TURBOSTAT = "`sudo turbostat sleep 10`, while the job runs"
WRAPPED = "the lines of its file are wrapped"
# A job's log tells of all its nodes.
OF_JOBS = ("host-memory-bounce", "nccl-queue-pairs", "nccl-socket-fallback", "nccl-topology-missing")
# By sample, the command whose output has it.
SOURCES = {
    "Gpus": SMI,
    "KernelLog": DMESG,
    "Pci": LSPCI,
    "Views": NCCL,
    "Profile": PERF,
    "Clocks": TURBOSTAT,
    "Raid": "`cat /proc/mdstat`",
    "Drives": "`sudo smartctl -j -a /dev/nvme0`",
    "Rdma": "`ethtool -S NIC` twice, some seconds apart under load",
}
# For the kinds that were given, what adds most to them: the kind that it would be, and how to get it.
FOLLOW_UPS = (
    (("nccl-tests", "NCCL topology", "ibstat"), "NCCL log", NCCL),
    (("cufile.json", "gdscheck"), "cufile.log", "`cat cufile.log`, in the job's working directory"),
    (("iostat -x", "mountstats", "Lustre statistics", "/proc/mdstat", "NVMe SMART log"), "recording", ON_THE_NODE),
    ((), "nvidia-smi -q", SMI),
    ((), "kernel log", DMESG),
    ((), "lspci", LSPCI),
    ((), "NCCL log", NCCL),
    ((), "perf script", PERF),
)


def most_helpful(inputs: Sequence[Input]) -> str:
    kinds = {one.kind.removesuffix(" -x") if "smi" in one.kind else one.kind for one in inputs}
    if sum(float(one.facts["readings"]) for one in inputs if one.kind == "ethtool -S") == 1:
        return f"the output of {SOURCES['Rdma']}"
    wanted = (how for given, kind, how in FOLLOW_UPS if kind not in kinds and (not given or kinds & set(given)))
    return f"the output of {next(wanted, ON_THE_NODE)}"


def _lacking(kind: str) -> Missing:
    enable = f"add the output of {SOURCES[kind]}" if kind in SOURCES else "run `stallwatch check` beside the job"
    return Missing(kind=kind, reason=NO_FILE, enable=enable)


def _joined(sets: list[list[AnySample]]) -> list[list[AnySample]]:
    """Makes one sample of those that tell of different things."""
    views = [sample for samples in sets for sample in samples if isinstance(sample, Views)]
    cards = [sample for samples in sets for sample in samples if isinstance(sample, Gpus)]
    gpus = tuple(gpu for sample in cards for gpu in sample.gpus)
    joined: list[AnySample] = []
    if views:
        lists = {
            name: sum((getattr(one, name) for one in views), ()) for name in ("collectives", "cufile", "topologies")
        }
        joined.append(replace(views[0], **lists))
    if cards and len({gpu.address for gpu in gpus}) == len(gpus):
        joined.append(replace(cards[0], gpus=gpus, unlisted=max(one.unlisted for one in cards)))
    kinds = tuple(map(type, joined))
    return [joined, *([sample for sample in samples if not isinstance(sample, kinds)] for samples in sets)]


def _dated(log: KernelLog, logs: list[KernelLog]) -> KernelLog:
    """A node's old logs hold faults that another log shows to be of an earlier boot."""

    def is_old(event: DeviceEvent) -> bool:
        booted = [other for other in logs if other is not log and other.has_boot]
        again = any(
            (one.address, one.kind, one.code) == (event.address, event.kind, event.code) and not one.before_restart
            for other in booted
            for one in other.events
        )
        # A boot with no wall time is from the kernel's own buffer, which is always the latest.
        since = (is_later(other.boot_time, event.time) or (event.time and other.boot_time is None) for other in booted)
        return event.before_restart or (not again and any(since))

    return replace(log, events=tuple(replace(event, before_restart=is_old(event)) for event in log.events))


def _samples_of(reading: Reading, readings: Sequence[Reading]) -> list[AnySample]:
    """Returns the reading's samples. A kernel log is dated by those others whose lines are labelled like its own."""
    if not isinstance(reading, KernelReading) or reading.label is None:
        return reading.samples
    alike = (other for other in readings if isinstance(other, KernelReading) and other.label == reading.label)
    logs = [sample for other in alike for sample in other.samples if isinstance(sample, KernelLog)]
    return [_dated(one, logs) if isinstance(one, KernelLog) else one for one in reading.samples]


def rounds(tree: Frame, readings: Sequence[Reading]) -> Iterator[tuple[AnySample, ...]]:
    """A case sees one sample of each type. So the fullest of each are judged together, and then each other in turn."""
    statistics = [
        one for reading in readings if isinstance(reading, ethtool.EthtoolReading) for one in reading.statistics
    ]
    of_files = [samples for reading in readings for samples in (_samples_of(reading, readings), *reading.repeats)]
    of_files.append(ethtool.compare(statistics))
    sets = _joined(
        [
            [sample for sample in tree.samples if not isinstance(sample, Missing)],
            *([replace(sample, clock=tree.clock) for sample in samples] for samples in of_files),
        ]
    )
    fullest: dict[str, AnySample] = {probe.yields.__name__: _lacking(probe.yields.__name__) for probe in PROBES}
    fullest |= {sample.kind: sample for sample in tree.samples if isinstance(sample, Missing)}
    for samples in sorted(sets, key=lambda samples: len(json.encode(samples))):
        fullest |= {type(sample).__name__: sample for sample in samples}
    if tree.samples:  # of a tree's probes, some have nothing to say at the first reading
        said = {sample.kind if isinstance(sample, Missing) else type(sample).__name__ for sample in tree.samples}
        fullest = {kind: one for kind, one in fullest.items() if kind in said or not isinstance(one, Missing)}
    yield tuple(fullest.values())
    for samples in sets:
        if any(fullest[type(sample).__name__] is not sample for sample in samples):
            yield tuple((fullest | {type(sample).__name__: sample for sample in samples}).values())


def _merged(answers: Sequence[Answer], verdicts: Sequence[Verdict], ruled_out: set[str], absent: set[str]) -> Answer:
    raised = {verdict.case for verdict in verdicts}
    reasons = {entry.case: entry for answer in reversed(answers) for entry in answer.unchecked}
    return replace(
        answers[0],
        host=some_of(dict.fromkeys(answer.host for answer in answers)),
        verdicts=worst_first(verdicts),
        ruled_out=tuple(case for case in CASES if case in ruled_out - raised),
        not_applicable=tuple(case for case in CASES if case in absent - ruled_out - raised),
        unchecked=tuple(reasons[case] for case in CASES if case in reasons.keys() - ruled_out - absent - raised),
    )


def of_one_node(answers: Sequence[Answer]) -> Answer:
    """What any of its files settles is settled, and a fault that two of them show is one verdict."""
    verdicts: dict[tuple[str, str], Verdict] = {}
    for verdict in worst_first(verdict for answer in answers for verdict in answer.verdicts):
        name = id_of(verdict.id, verdict.summary)
        first = verdicts.setdefault((verdict.case, verdict.summary), replace(verdict, id=name))
        more = [one for one in verdict.evidence[:1] if one not in first.evidence]
        if more and len(first.evidence) < MAX_EVIDENCE:
            verdicts[verdict.case, verdict.summary] = replace(first, evidence=(*first.evidence, *more))
    ruled_out = {case for answer in answers for case in answer.ruled_out}
    return _merged(answers, list(verdicts.values()), ruled_out, set(answers[0].not_applicable))


def settled_only_by(trusted: Answer, answer: Answer) -> Answer:
    """Returns the answer, with a case unchecked where it takes a wrapped file to rule it out.

    `trusted` is the answer without such files.
    """
    settled = {*trusted.ruled_out, *trusted.not_applicable}
    doubted = [case for case in (*answer.ruled_out, *answer.not_applicable) if case not in settled]
    wrapped = (Unchecked(case, WRAPPED, "save it with its lines unbroken") for case in doubted)
    return replace(
        answer,
        ruled_out=tuple(case for case in answer.ruled_out if case in settled),
        not_applicable=tuple(case for case in answer.not_applicable if case in settled),
        unchecked=(*answer.unchecked, *wrapped),
    )


def of_nodes(answers: Sequence[Answer]) -> Answer:
    """A case that is unchecked on any of them is unchecked, but a job's log need not be among each node's files."""
    unseen = [{entry.case for entry in answer.unchecked if entry.reason == NO_FILE} for answer in answers]
    seen_by_some = set(OF_JOBS) - set.intersection(*unseen)
    answers = [
        replace(answer, unchecked=tuple(one for one in answer.unchecked if one.case not in cases & seen_by_some))
        for answer, cases in zip(answers, unseen, strict=True)
    ]
    unchecked = {entry.case for answer in answers for entry in answer.unchecked}
    ruled_out = {case for answer in answers for case in answer.ruled_out} - unchecked
    absent = {case for answer in answers for case in answer.not_applicable} - unchecked
    return _merged(answers, [verdict for answer in answers for verdict in answer.verdicts], ruled_out, absent)
