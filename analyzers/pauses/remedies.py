"""Says what to do about a thread that is stuck, by what it waits for."""

_BY_WAIT = {
    "lock": "Find who holds that lock in `stallwatch stacks`; two threads may each hold what the other needs.",
    "gil": "The call that holds the GIL has to return or release it.",
    "loader": "Find in `stallwatch stacks` what the loader's workers do.",
    "file": "Check the server or the device behind that file. The job goes on once it answers.",
    "flush": "Check the server or the device behind that file. The job goes on once it answers.",
    "socket": "Check that peer, and give the call a timeout.",
    "stopped": "`kill -CONT` lets that process go on. Find out who stopped it.",
    "dead": "The job's output or `dmesg` tells why that process died.",
    "driver": "Look for an Xid in `dmesg`, and whether `nvidia-smi` answers.",
    "gpu": "A kernel does not end. Look for an Xid in `dmesg`. With none, `CUDA_LAUNCH_BLOCKING=1` shows which line"
    " launches it.",
    "exit": "Look for an exception in its output. Python does not exit while a thread without `daemon=True` runs, or"
    " a multiprocessing queue has unread data.",
    "running": "See whether that loop can end.",
}


def remedy_for_wait(doing: str) -> str:
    return _BY_WAIT.get(doing, "Read its stack in `stallwatch stacks`.")
