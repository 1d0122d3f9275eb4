"""Runs in a guest: calls the functions that `guest.py` names, and lets them give QEMU commands."""

import importlib
import json
import threading
import traceback
from functools import cache
from pathlib import Path

from support.command import wait_for

_lock = threading.Lock()


@cache
def _port():
    return wait_for(lambda: next(Path("/dev").glob("vport*"), None)).open("r+b", buffering=0)


def _exchange(**message):
    with _lock:
        rest, line = json.dumps(message).encode() + b"\n", b""
        while rest:
            rest = rest[_port().write(rest) :]
        while not line.endswith(b"\n"):
            line += _port().read(1 << 16)
        return json.loads(line)


def qmp(command, **arguments):
    reply = _exchange(qmp=command, arguments=arguments)
    assert "return" in reply, reply
    return reply["return"]


def serve():
    reply = {"ready": True}
    while True:
        request = _exchange(**reply)
        try:
            function = getattr(importlib.import_module(request["module"]), request["function"])
            reply = {"result": function(*request["arguments"])}
        except Exception:
            reply = {"error": traceback.format_exc()}


if __name__ == "__main__":
    importlib.import_module("lab.agent").serve()  # the same module, and so the same port, that scenarios import
