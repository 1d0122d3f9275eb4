"""Ends small processes in several ways, and tells what `exits.bpf.c` has noted of each."""

import subprocess
import sys
from contextlib import closing

from stallwatch.probes.bpf import libbpf, maps
from stallwatch.probes.hangs.exits import HOOKS

PRELUDE = "import ctypes, faulthandler, os, resource, signal, threading; "
PRELUDE += "resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); input(); "
SEND = "os.kill(os.getpid(), signal.SIGQUIT)"
# Each program, with whether it crashes and its status as `wait` gives it.
ENDS = {
    "ctypes.string_at(0)": [True, 11],
    "faulthandler.enable(); ctypes.string_at(0)": [True, 11],
    "threading.Thread(target=os.abort).start()": [True, 6],
    f"signal.signal(signal.SIGQUIT, print); {SEND}": [False, 0],
    f"signal.signal(signal.SIGQUIT, signal.SIG_IGN); {SEND}": [False, 0],
    "os.kill(os.getpid(), signal.SIGKILL)": [False, 9],
    "os._exit(3)": [False, 3 << 8],
}


def noted():
    """Returns what `ENDS` should equal."""
    with closing(libbpf.load("exits", {})) as program:
        for hook in HOOKS:
            program.attach(hook)
        fates, found = program.map(maps.FATES), {}
        for code in ENDS:
            with subprocess.Popen([sys.executable, "-c", PRELUDE + code], stdin=subprocess.PIPE) as process:
                fates.set(process.pid, maps.Fate())
                process.communicate(b"\n")
            fate = dict(fates.items())[process.pid]
            found[code] = [0 < fate.crashed_ns <= fate.ended_ns, fate.code]
        return found
