"""Compiles and loads a BPF program with bcc, as the child process of `bcc_loader.py`.

It runs under the distribution's Python, which may be old and has no stallwatch.
"""

import array
import json
import socket
import sys
import traceback


def main() -> int:
    """Loads the first variant that compiles, and sends the descriptors of its functions and maps to the parent."""
    from bcc import BPF

    request = json.load(sys.stdin)
    kinds = {"raw_tp": BPF.RAW_TRACEPOINT, "perf_event": BPF.PERF_EVENT}
    for flags in request["variants"]:
        try:
            module = BPF(text=request["text"], cflags=flags)
        except Exception:  # bcc raises nothing narrower
            traceback.print_exc()
            continue
        fds = [module.load_func(name, kinds[kind]).fd for name, kind in request["functions"]]
        fds += [module[name].map_fd for name in request["maps"]]
        with socket.socket(socket.AF_UNIX, fileno=int(sys.argv[1])) as channel:
            channel.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds))])
        return 0
    return 1


if __name__ == "__main__":
    sys.exit(main())
