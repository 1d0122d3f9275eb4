"""Runs four PyTorch jobs on an NVIDIA GPU, and compares stallwatch's figures with CUDA events and the profiler's.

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
    from gpu import trials

    print(f"{described}, in {python}", flush=True)
    return trials.run_all(python, job_env, options.results, described)


with tempfile.TemporaryDirectory(prefix="stallwatch-gpu-") as folder:
    sys.exit(main(Path(folder)))
