"""Runs the lab. With no pattern it runs everything, and writes docs/accuracy.md."""

import argparse
import contextlib
import hashlib
import os
import random
import re
import sys
import time
from collections import defaultdict
from fnmatch import fnmatch
from functools import partial

import msgspec

from lab import (
    failures,
    harmless,
    images,
    kernels,
    latency,
    loaders,
    prices,
    pythons,
    request_times,
    scoreboard,
    server_starts,
    service,
    step_times,
    trial,
    two_nodes,
)
from lab.cuda import delays, dry_run
from lab.cuda import hangs as cuda_hangs
from lab.guest import EmulatorCrash, Guest
from lab.machine import Machine
from lab.packages import CACHE
from lab.scenario import HERE
from lab.scenarios import SCENARIOS
from support import exchanges, fates
from support.command import PROJECT
from support.stage import CGROUPS, CPUS, clean_up_on_sigterm, has_ebpf

MAX_CRASHES = 3


class Here(contextlib.nullcontext):
    release = os.uname().release

    def __enter__(self):
        return self

    def call(self, function, *arguments):
        return function(*arguments)


def _label(place, machine):
    arch = machine.arch if machine else {"x86_64": "amd64", "aarch64": "arm64"}[os.uname().machine]
    cgroups = machine.cgroups if machine else 1 + (CGROUPS / "cgroup.controllers").exists()
    return f"{re.match(r'[0-9]+[.][0-9]+', place.release)[0]} {arch} v{cgroups}" + " host" * (machine is HERE)


def _play(name, loader, run, place, _machine, unwatched=False):
    result = msgspec.convert(place.call(trial.play, name, run.seed, loader, unwatched), trial.Result)
    run.trials.append(result)
    if loader != "auto":
        return f"{loaders.outcome(result)} {result.said or result.ends}"
    right = not result.false_alarms and (result.named or not SCENARIOS[name].cases)
    after = f" after {result.seconds} s" if result.seconds else ""
    after += ", added {} s against the client's {} s".format(*result.added_s) if result.added_s else ""
    return f"{'right' if right else 'WRONG'}{after} {result.said or result.ends}"


def _count(run, place, machine):
    rows = run.kernels[_label(place, machine)] = place.call(kernels.measure, machine is not HERE)
    return f"{_label(place, machine)}: {kernels.wrong(rows) or 'right'}"


def _price(name, run, _place, _machine):
    rows = run.prices[name] = prices.measure(name)
    return f"{prices.wrong(name, rows) or 'right'} {rows}"


def _time_steps(name, run, _place, _machine):
    compared = run.step_times[name] = step_times.measure(name)
    return f"{step_times.wrong(name, compared) or 'right'} {compared}"


def _attach_often(run, _place, _machine):
    run.equal_losses = harmless.check()
    return f"right: {run.equal_losses} equal losses"


def _fail(batch, watched, run, _place, _machine):
    results = failures.measure(list(failures.BATCHES[batch]), run.seed, watched=watched)
    run.failures.setdefault("watched" if watched else "calm", {}).update(results)
    return "".join(f"\n  {name}: {failures.wrong(name, one) or 'right'} {one}" for name, one in results.items())


def _check(check, _run, place, _machine):
    return f"right: {place.call(check)}"


def _split_job(run, _place, _machine):
    return f"right: {two_nodes.check(run.seed)}"


def _delay(name, view, run, _place, _machine):
    result = run.delays[f"{name}.{view}"] = delays.measure(name, view)
    return f"{delays.wrong(result) or 'right'} {result}"


def _hang_on_gpus(name, _run, _place, _machine):
    return f"right: {cuda_hangs.check(name)}"


def _dry_run(_run, _place, _machine):
    return dry_run.run()


def _exchange(_run, place, _machine):
    failed = place.call(exchanges.failed_checks)
    assert not failed, failed
    return f"right: {len(exchanges.CHECKS)} kinds of exchange"


def _end_processes(_run, place, _machine):
    noted = place.call(fates.noted)
    assert noted == fates.ENDS, noted
    return f"right: {len(noted)} kinds of end"


def _spy(find, run, _place, _machine):
    if not (python := find()):
        return "skipped: needs micromamba"
    rows = run.pythons[pythons.describe(python)] = pythons.measure(python)
    return f"{pythons.wrong(rows) or 'right'} {rows}"


def _serve(check, run, place, machine):
    held = place.call(check)
    run.service.setdefault(_label(place, machine), {}).update(held)
    return [what for what in held if not held[what]] or "right"


def _steps(unwatched):
    """Rows of `(machine, name, step)`."""
    for one in SCENARIOS.values():
        yield one.machine, one.name, partial(_play, one.name, "auto", unwatched=unwatched)
    for machine, name, loader in loaders.plan():
        yield machine, f"loader.{loader}.{name}", partial(_play, name, loader)
    for name in prices.FAULTS:
        yield HERE, f"price.{name}", partial(_price, name)
    for name in step_times.JOBS:
        yield HERE, f"step-time.{name}", partial(_time_steps, name)
    for name in server_starts.STARTS:
        yield HERE, f"server-start.{name}", partial(_check, partial(server_starts.check_start, name))
    yield HERE, "server-metrics.llama", partial(_check, server_starts.check_llama_metrics)
    for batch in latency.BATCHES:
        yield HERE, f"latency.{batch}", partial(_check, partial(latency.check, batch))
    for name in request_times.PLAYS:
        yield HERE, f"request-time.{name}", partial(_check, partial(request_times.check, name))
    for machine in request_times.MACHINES:
        yield machine, f"request-time.kernel.{machine.name}", _exchange
        yield machine, f"failure.kernel.{machine.name}", _end_processes
    yield HERE, "harmless", _attach_often
    for batch in failures.BATCHES:
        yield HERE, f"failure.{batch}", partial(_fail, batch, False)
    yield HERE, "failure.hangs.watched", partial(_fail, "hangs", True)
    yield HERE, "failure.two-nodes", _split_job
    for name, view in delays.STEPS:
        yield HERE, f"cuda.{name}.{view.lower()}", partial(_delay, name, view)
    for name in cuda_hangs.PLAYS:
        yield HERE, f"cuda.hang.{name}", partial(_hang_on_gpus, name)
    yield HERE, "cuda.test-gpu", _dry_run
    for version in pythons.VERSIONS:
        yield HERE, f"python.{version}", partial(_spy, partial(pythons.from_conda_forge, version))
    for number, python in enumerate(pythons.installed()):
        yield HERE, f"python.installed.{number}", partial(_spy, partial(str, python))
    yield HERE, "kernel.host", _count
    for machine in kernels.machines(len(images.archive("amd64").kernels)):
        yield machine, f"kernel.{machine.name}.v{machine.cgroups}", _count
    for machine in service.MACHINES:
        yield machine, f"service.{machine.name}", partial(_serve, service.check_unit)
    yield Machine(systemd=True), "server-metrics.service", partial(_check, server_starts.check_service)
    yield service.NO_BTF, "service.bcc", partial(_serve, service.check_fallback)


def _product_version():
    """Returns a checksum of the product's source, which a change to the tests or the docs leaves as it is."""
    files = (path for folder in ("core", "probes", "analyzers", "daemon") for path in (PROJECT / folder).rglob("*"))
    source = b"".join(path.read_bytes() for path in sorted(files) if path.suffix in (".py", ".c", ".h"))
    return hashlib.sha256(source).hexdigest()[:12]


def _run_on(machine, steps, run, save):
    """After an error the machine's state is unknown, so the rest get a new one."""
    version = _product_version()
    while steps:
        try:
            with Guest(machine) if machine else Here() as place:
                while steps:
                    (name, step), began = steps[0], time.monotonic()
                    said = step(run, place, machine)
                    print(f"{name} ({time.monotonic() - began:.0f} s): {said}", flush=True)
                    del steps[0]
                    run.done.append(name)
                    run.versions[name] = version
                    save()
        except Exception as error:
            if isinstance(error, EmulatorCrash) and run.crashes.count(steps[0][0]) < MAX_CRASHES:
                run.crashes.append(steps[0][0])
                continue
            name, _ = steps.pop(0)
            print(f"{name}: ERROR {error}", flush=True)
            run.errors[name] = f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2][:200]}"


def main():
    parser = argparse.ArgumentParser(prog="make lab ARGS=", description=__doc__)
    parser.add_argument("patterns", nargs="*", metavar="PATTERN", help="run only these, such as 'raid*' or 'kernel.*'")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="by default a new one")
    parser.add_argument("--list", action="store_true", help="print the names")
    parser.add_argument("--resume", action="store_true", help="finish the last whole run, and retry its errors")
    parser.add_argument("--update", action="store_true", help="play the patterns again within the last whole run")
    parser.add_argument("--unwatched", action="store_true", help="play scenarios with no client, so with long ticks")
    options = parser.parse_args()
    if options.unwatched and (options.update or not options.patterns):
        parser.error("--unwatched needs a pattern, and is no part of a whole run")
    chosen = [
        row for row in _steps(options.unwatched) if any(fnmatch(row[1], pattern) for pattern in options.patterns or "*")
    ]
    if not chosen:
        parser.error("nothing has such a name; see --list")
    if options.list:
        return print(*(name for _, name, _ in chosen), sep="\n")
    if any(machine is HERE for machine, _, _ in chosen) and not (has_ebpf() and len(CPUS) > 1):
        parser.error("the scenarios with no guest need root, eBPF and two CPUs")
    by_machine, run, saved = defaultdict(list), scoreboard.Run(seed=options.seed), CACHE / "last-run.json"
    if options.resume:
        if options.patterns or not saved.exists():
            parser.error("--resume takes no pattern, and needs a whole run before it")
        run = msgspec.json.decode(saved.read_bytes(), type=scoreboard.Run)
        chosen, run.errors = [row for row in chosen if row[1] not in run.done], {}
    if options.update:
        if not (options.patterns and saved.exists()):
            parser.error("--update needs a pattern, and a whole run before it")
        run = msgspec.json.decode(saved.read_bytes(), type=scoreboard.Run)
        if any(one.scenario not in SCENARIOS for one in run.trials):
            parser.error("the last run has scenarios that are not here")
        run.forget({name for _, name, _ in chosen})
    whole = options.update or not options.patterns
    for machine, name, step in chosen:
        by_machine[machine].append((name, step))
    print(f"seed {run.seed}", flush=True)
    CACHE.mkdir(exist_ok=True)
    for machine, steps in by_machine.items():
        _run_on(machine, steps, run, lambda: whole and saved.write_bytes(msgspec.json.encode(run)))
    if whole:
        saved.write_bytes(msgspec.json.encode(run))
        kept = scoreboard.healthy_section(scoreboard.PAGE.read_text())
        scoreboard.PAGE.write_text(scoreboard.with_healthy_section(scoreboard.markdown(run), kept))
    return "\n".join(scoreboard.failures(run)) or None


clean_up_on_sigterm()
sys.exit(main())
