"""Starts the command for `launcher.c`. An install that has no launcher starts at `main.main`."""

import os
import sys
from contextlib import suppress
from typing import NoReturn

IGNORED_VARIABLE = "STALLWATCH_IGNORED_SIGNALS"


def main() -> NoReturn:
    """Renames the process to `stallwatch`, by which the daemon recognises our processes, and runs the command."""
    sys.argv[0] = os.path.join(os.path.dirname(sys.argv[0]), "stallwatch")
    with suppress(OSError), open("/proc/self/comm", "w") as name:
        name.write("stallwatch")

    from stallwatch.cli.main import main as run_command

    run_command()
