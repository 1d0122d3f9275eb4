"""Scores a run of the lab, and writes docs/accuracy.md."""

from collections import defaultdict
from statistics import median

import msgspec

from lab import failures as job_failures
from lab import harmless, kernels, loaders, prices, pythons, step_times
from lab.cuda import delays as cuda
from lab.scenarios import SCENARIOS
from lab.trial import Result
from stallwatch.analyzers.registry import CASES
from support.command import PROJECT
from support.own_clock import Comparison

PAGE = PROJECT / "docs/accuracy.md"
HEALTHY_HEADING = "## Healthy programs"
MIN_NAMED_SHARE = 0.99
INTRODUCTION = """\
# Accuracy

`make lab` writes this page; [the lab](lab.md) says how. **An emulator's speed is not hardware's.** These figures show
that a fault is detected and told from its look-alikes. They say nothing of what it costs on a real node, and we wrote
both the scenarios and the cases.
"""


class Run(msgspec.Struct, kw_only=True):
    seed: int
    trials: list[Result] = []
    kernels: dict[str, list[tuple[str, float, float, float]]] = {}
    service: dict[str, dict[str, bool]] = {}
    prices: dict[str, list[tuple[float, float | None, list[str]]]] = {}
    step_times: dict[str, Comparison] = {}
    equal_losses: int = 0
    failures: dict[str, dict[str, job_failures.Result]] = {}
    """By whether a client was connected, then by play."""
    delays: dict[str, cuda.Result] = {}
    pythons: dict[str, list[tuple[str, float, float]]] = {}
    done: list[str] = []
    crashes: list[str] = []
    errors: dict[str, str] = {}
    """What could not be staged or run, and why."""

    versions: dict[str, str] = {}
    """For each step, a checksum of the product's source when it was played."""

    def forget(self, steps):
        def step_of(one):
            return one.scenario if one.loader == "auto" else f"loader.{one.loader}.{one.scenario}"

        self.trials = [one for one in self.trials if step_of(one) not in steps]
        self.done = [name for name in self.done if name not in steps]
        self.errors = {name: why for name, why in self.errors.items() if name not in steps}
        self.versions = {name: version for name, version in self.versions.items() if name not in steps}

    def played(self, *, faults):
        return [one for one in self.trials if one.loader == "auto" and bool(SCENARIOS[one.scenario].cases) == faults]


def failures(run):
    faults = run.played(faults=True)
    found = [f"{name}: {error}" for name, error in run.errors.items()]
    if sum(one.named for one in faults) < MIN_NAMED_SHARE * len(faults):
        found += [f"{one.scenario} was missed" for one in faults if not one.named]
    alarmed = [one for one in run.trials if one.loader == "auto" and one.false_alarms]
    found += [f"{one.scenario} raised {', '.join(one.false_alarms)}" for one in alarmed]
    lesser = [(one, loaders.outcome(one)) for one in run.trials if one.loader != "auto"]
    found += [f"{one.scenario} with {one.loader}: {end}" for one, end in lesser if end.startswith("WRONG")]
    found += [f"{name}: {what}" for name, rows in run.kernels.items() for what in kernels.wrong(rows)]
    found += [f"{name}: {what}" for name, rows in run.prices.items() for what in prices.wrong(name, rows)]
    found += [f"{name}: {what}" for name, one in run.step_times.items() for what in step_times.wrong(name, one)]
    played = [row for results in run.failures.values() for row in results.items()]
    found += [f"{name}: {what}" for name, result in played for what in job_failures.wrong(name, result)]
    found += [f"CUDA {name}: {what}" for name, result in run.delays.items() for what in cuda.wrong(result)]
    found += [f"Python {name}: {what}" for name, rows in run.pythons.items() for what in pythons.wrong(rows)]
    return found + [
        f"{name}: not so that {what}" for name, held in run.service.items() for what in held if not held[what]
    ]


def table(head, rows):
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in (head, ["---"] * len(head), *rows))


def _case_row(run, case):
    faults = [one for one in run.played(faults=True) if case in SCENARIOS[one.scenario].cases]
    healthy = [one for one in run.played(faults=False) if SCENARIOS[one.scenario].like == case]
    times = [one.seconds for one in faults if one.named]
    false = sum(case in one.false_alarms for one in run.trials if one.loader == "auto")
    places = dict.fromkeys("guest" if SCENARIOS[one.scenario].machine else "host" for one in faults)
    seconds = f"{median(times):.0f} s, {max(times):.0f} s" if times else "-"
    return (
        f"[`{case}`](cases.md#{case})",
        len(faults),
        len(times),
        len(faults) - len(times),
        len(healthy),
        false,
        seconds,
        " and ".join(sorted(places, reverse=True)),
    )


def _trials(run):
    faults, healthy = run.played(faults=True), run.played(faults=False)
    named, alarmed = sum(one.named for one in faults), sum(bool(one.false_alarms) for one in healthy)
    repeats = sum(one.repeats for one in (*run.trials, *run.delays.values()))
    emulated, versions = sum(bool(SCENARIOS[one.scenario].machine) for one in faults), len({*run.versions.values()})
    head = (
        "case",
        "faults",
        "named first",
        "missed",
        "twins and look-alikes",
        "false alarms",
        "time: median, worst",
        "staged on",
    )
    staged = {case for one in faults for case in SCENARIOS[one.scenario].cases}
    slips = [
        f"- `{one.scenario}`: {'; '.join(one.said or one.ends.values())}\n"
        for one in faults + healthy
        if one.false_alarms or (one in faults and not one.named)
    ]
    return [
        f"With seed {run.seed}, the right cause came first in **{named} of {len(faults)}** fault scenarios.\n"
        f"**{alarmed} of {len(healthy)}** healthy ones got a stall or risk.\n"
        f"Plays repeated because something else took the job's CPU: {repeats};"
        f" because the emulator crashed: {len(run.crashes)}.\n"
        f"Its {len(run.done)} steps were played on {'one version' if versions < 2 else f'{versions} versions'}"
        " of the product's code.\n",
        f"Of the fault scenarios, {len(faults) - emulated} ran on the host's kernel, and {emulated} in a guest whose"
        " devices are **emulated**.\nNone had [a real GPU](lab.md#on-a-real-gpu).\n",
        table(head, [_case_row(run, case) for case in CASES if case in staged]),
        "A scenario with three faults counts for each of its cases. Apart from hangs and crashes, the other"
        " [cases](cases.md) are\nproven only on simulated data or real files, as their pages say.\n",
        *(["## Misses and false alarms\n", "".join(slips)] if slips else []),
    ]


def _prices(run):
    rows = []
    for name, measured in run.prices.items():
        shape, case = prices.FAULTS[name][:2]
        cells = [f"{100 * (ours or 0):.0f} / {100 * truth:.0f}" for truth, ours, _ in measured]
        worst = max(abs((ours or 0) - truth) for truth, ours, _ in measured)
        rows.append((f"`{name}`", shape, case, *cells, f"{100 * worst:.1f}", prices.POINTS[shape]))
    note = (
        "Each cell is `lost.share`, then the truth, in percent, on the host. The truth is `1 - healthy time / faulty\n"
        "time` of a step; the healthy time is the faulty run's own CPU time plus the healthy run's waits. For PyTorch\n"
        "with no worker it is the loop's time in the DataLoader, with one worker the rise in that, and for page\n"
        "faults the loop's system time.\n"
    )
    head = ("fault", "job", "case", "weak", "medium", "strong", "worst error", "allowed")
    return ["## Costs\n", note, table(head, rows)] if rows else []


def _step_times(run):
    rows = [
        (
            f"`{name}`",
            one.counted_by,
            *(f"{1000 * seconds:.1f}" for seconds in one.medians_s),
            f"{one.median_error:.1%}",
            "not seen" if one.phase_error is None else f"{100 * one.phase_error:.1f}",
        )
        for name, one in run.step_times.items()
    ]
    head = ("job", "counted by", "own median, ms", "stated", "error", "worst phase, points")
    note = "Real loops around a small model, which sleep for the rest of each phase, against their own clocks.\n"
    unharmed = (
        f"A job under a seccomp filter had the probes attached {harmless.ROUNDS} times, and the daemon ended by SIGKILL"
        f" and SIGTERM in turn.\nIts {run.equal_losses:,} losses were those of an unwatched run.\n"
    )
    return ["## Step times\n", note, table(head, rows), *[unharmed] * bool(run.equal_losses)] if rows else []


def _hangs_and_crashes(run):
    calm, watched = (run.failures.get(mode, {}) for mode in ("calm", "watched"))

    def row(name):
        results = [one for one in (calm[name], watched.get(name)) if one]
        times = ", ".join(f"{one.seconds:g}" for one in results if one.seconds is not None)
        slips = "; ".join(what for one in results for what in job_failures.wrong(name, one))
        return f"`{name}`", job_failures.PLAYS[name].case, calm[name].rank, times, slips or "right"

    alike = [name for name in calm if not job_failures.PLAYS[name].case]
    alarmed = [name for name in alike if job_failures.wrong(name, calm[name])]
    listed = "".join(f", `{name}`" for name in alarmed)
    note = (
        "Real DDP jobs of three ranks over gloo, up to nine at once, which the daemon finds by itself. The verdict"
        " has to name the drawn rank\nalone, and its function or signal."
        " The time is with no client, and then with one.\n"
    )
    quiet = (
        f"Of {len(alike)} look-alikes, **{len(alarmed)}** got a hang or a crash{listed}."
        f" They were {', '.join(f'`{name}`' for name in alike)}.\n"
    )
    scores = table(("fault", "case", "rank", "seconds", "score"), [row(name) for name in calm if name not in alike])
    return ["## Hangs and crashes\n", note, scores, quiet] if calm else []


def _servers(run):
    added = [
        (f"`{one.scenario}`", *(f"{1000 * seconds:.0f}" for seconds in one.added_s))
        for one in run.played(faults=True)
        if one.added_s
    ]
    note = "Each fault adds latency to the mean request of a real server. The verdict may be 25% off the client.\n"
    checks = [name for name in run.done if name.startswith(("latency.", "request-time.", "server-start."))]
    passed = f"{len(checks)} more checks of servers passed.\n"
    head = ("scenario", "stated, ms", "by the client's clock, ms")
    return ["## Servers\n", note, table(head, added), *[passed] * bool(checks)] if added else []


def _delay_row(result):
    is_bound = (result.play, result.view) in cuda.UNKNOWABLE
    stated = [
        f"`{case}`, no cost" if share is None else f"`{case}` {'at most ' * is_bound}{100 * share:.0f}"
        for case, share in result.stated.items()
    ]
    return (
        f"`{result.play}`",
        result.view,
        *(f"{100 * share:.0f}" for share in (result.slack, result.delayed, result.truth)),
        ", ".join(stated) or "nothing",
        "; ".join(cuda.wrong(result)) or ("cost unknown" if is_bound else "right"),
    )


def _delays(run):
    note = (
        "**Simulated:** PyTorch's real CUDA build runs over [stand-ins](lab.md#the-simulated-gpu) for CUDA and NVML.\n"
        "Slack, delay and costs are in percent of the time. The true cost is the idle time that the\n"
        f"delay adds, by the stand-in's clock, and a stated one may be {cuda.POINTS} points off. With no utilisation"
        " and no slack, only\nan upper bound [can be known](architecture.md#does-the-gpu-wait).\n"
    )
    head = ("job", "GPU", "slack", "delay", "true cost", "stated", "score")
    rows = list(map(_delay_row, run.delays.values()))
    shown = [row for row in rows if row[-2:] != ("nothing", "right")]
    more = len(rows) - len(shown)
    quiet = f"In {more} more plays, the job was healthy or its queue hid the delay, and nothing was raised.\n"
    return ["## Host delays on a simulated GPU\n", note, table(head, shown), quiet] if rows else []


def _pythons(run):
    rows = [
        (name, *(f"{100 * ours:.1f} / {100 * theirs:.1f}" for _, ours, theirs in shares))
        for name, shares in sorted(run.pythons.items())
    ]
    note = f"Each cell is a function's share, then py-spy's in the same {pythons.SECONDS} s, in percent.\n"
    return ["## Python frames\n", note, table(("CPython", *pythons.FUNCTIONS), rows)] if rows else []


def _loaders(run):
    ends = defaultdict(dict)
    for one in run.trials:
        if one.loader != "auto":
            ends[one.scenario][one.loader] = loaders.outcome(one)
    names = ("bcc", "perf", "procfs")
    rows = [
        (f"`{name}`", SCENARIOS[name].cases[0], *(row.get(one, "-") for one in names)) for name, row in ends.items()
    ]
    note = "Each loader is forced in the config. A stall may then come as a risk. A dash was not played.\n"
    return ["## Loaders\n", note, table(("fault", "case", *names), rows)]


def _kernels(run):
    cells = {
        name: {what: f"{round(ours, 2):g} / {round(theirs, 2):g}" for what, ours, theirs, _ in rows}
        for name, rows in sorted(run.kernels.items())
    }
    columns = list(max(cells.values(), key=len, default={}))
    differ = {what for rows in run.kernels.values() for what, ours, theirs, apart in rows if apart or ours != theirs}
    shown, exact = [one for one in columns if one in differ], [one for one in columns if one not in differ]
    rows = [(name, *(row.get(what, "-") for what in shown)) for name, row in cells.items()]
    note = "Each cell is our figure, then the kernel's own account or the staged truth.\n"
    note += f"These were exactly as staged wherever they apply: {'; '.join(exact)}.\n" * bool(exact)
    return ["## Kernels\n", note, table(("kernel and cgroups", *shown), rows)]


def _service(run):
    places = defaultdict(list)
    for name, held in run.service.items():
        for what, holds in held.items():
            places[what].append(name if holds else f"**not** {name}")
    rows = [(what, "all" if names == list(run.service) else "; ".join(names)) for what, names in places.items()]
    note = f"The guests are {'; '.join(run.service)}.\n"
    return ["## Under systemd\n", note, table(("the shipped unit", "holds on"), rows)]


def markdown(run):
    errors = ["## Not run\n", "".join(f"- {name}: {why}\n" for name, why in run.errors.items())] if run.errors else []
    rest = [
        *_prices(run),
        *_step_times(run),
        *_hangs_and_crashes(run),
        *_servers(run),
        *_delays(run),
        *_pythons(run),
        *_loaders(run),
        *_kernels(run),
        *_service(run),
    ]
    return "\n".join([INTRODUCTION, *_trials(run), *errors, *rest])


def healthy_section(page):
    """Returns the last section of a page, which `make healthy` writes, or nothing if it has none."""
    return "".join(page.partition(HEALTHY_HEADING)[1:])


def with_healthy_section(page, section):
    return f"{page.partition(HEALTHY_HEADING)[0].rstrip()}\n\n{section}".rstrip() + "\n"
