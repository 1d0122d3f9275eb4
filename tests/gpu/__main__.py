"""Checks stallwatch's figures and verdicts on an NVIDIA GPU.

Four PyTorch jobs compare its figures with CUDA events and the profiler's. As root, eight ordinary programs then run,
first healthy and then with a fault.

It installs nothing. It needs the driver, stallwatch's dependencies in this Python, and PyTorch for CUDA in the Python
that GPU_PYTHON names, by default the first that is found. Root adds eBPF.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from gpu import needs

NOT_RUN = 2


def _variable(text):
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name, value


def main(scratch):
    parser = argparse.ArgumentParser(prog="make test-gpu ARGS=", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="run only these jobs and programs")
    parser.add_argument("--results", type=Path, default=needs.PROJECT / "gpu-results", metavar="FOLDER")
    parser.add_argument("--job-env", type=_variable, action="append", default=[], metavar="NAME=VALUE")
    options, missing = parser.parse_args(), []
    job_env = os.environ | dict(options.job_env)
    try:
        needs.use_stallwatch(scratch)
        needs.require_nvml()
    except needs.Missing as error:
        missing.append(error)
    try:
        python, described = needs.find_torch(job_env)
    except needs.Missing as error:
        missing.append(error)
    try:
        if not missing:
            options.results.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=options.results).close()
    except OSError as error:
        missing.append(f"{options.results} cannot be written: {error.strerror}.\n  Give ARGS=--results=FOLDER.")
    if missing:
        print("make test-gpu cannot run.", *missing, sep="\n", file=sys.stderr)
        return NOT_RUN
    from gpu import scenarios, trials

    known = [one.name for one in (*trials.TRIALS, *scenarios.SCENARIOS)]
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"there is no {unknown[0]}; choose from {', '.join(known)}")
    print(f"{described}, in {python}", flush=True)
    names, results, tables = options.names or known, options.results.resolve(), []
    if jobs := [one for one in trials.TRIALS if one.name in names]:
        tables.append(trials.run_all(jobs, python, job_env, results, described))
    if programs := [one for one in scenarios.SCENARIOS if one.name in names]:
        skipped = "The programs were skipped: they need root.\n", bool(jobs)
        tables.append(skipped if os.geteuid() else scenarios.run_all(programs, python, job_env, results))
    text = "\n".join(table for table, _ in tables)
    (results / "table.txt").write_text(f"{described}\n{text}")
    print(f"\n{text}\nThe logs, traces, histories and NVML's raw answers are in {results}.")
    return int(not all(is_right for _, is_right in tables))


with tempfile.TemporaryDirectory(prefix="stallwatch-gpu-") as folder:
    sys.exit(main(Path(folder)))
