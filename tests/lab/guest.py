"""Boots a guest, and calls functions in it. It has no network: a serial port leads to `agent.py`."""

import contextlib
import json
import re
import socket
import subprocess
import tempfile
from pathlib import Path

from lab import images
from lab.machine import qemu_arguments
from lab.packages import CACHE

PATIENCE_S = 600
BOOT_S = 150


class GuestError(RuntimeError):
    pass


class EmulatorCrash(GuestError):
    """QEMU can go on running a breakpoint that the kernel has just taken out of code that it patched.

    Now and then it also hangs in a boot, before anything of ours has run.
    """


class _Channel:
    """JSON lines on one end of a socket pair. QEMU gets the other."""

    def __init__(self, stack):
        ours, self.theirs = map(stack.enter_context, socket.socketpair())
        self._socket, self._lines = ours, stack.enter_context(ours.makefile())

    def send(self, **message):
        self._socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self, timeout_s=PATIENCE_S):
        self._socket.settimeout(timeout_s)
        if line := self._lines.readline():
            return json.loads(line)
        raise ConnectionError("QEMU has ended")


class Guest(contextlib.ExitStack):
    def __init__(self, machine, *more_disks):
        super().__init__()
        self.machine, self._more_disks = machine, more_disks
        self.release = list(images.archive(machine.arch, machine.suite).kernels.values())[machine.kernel]

    def __enter__(self):
        try:
            self._boot()
        except BaseException:
            self.close()
            raise
        return self

    def call(self, function, *arguments):
        """Runs a function of the lab there. Its arguments and its result travel as JSON."""
        self._agent.send(module=function.__module__, function=function.__name__, arguments=arguments)
        while "qmp" in (reply := self._receive()):
            self._agent.send(**self._qmp(reply["qmp"], reply["arguments"]))
        if "error" in reply:
            raise GuestError(reply["error"])
        return reply["result"]

    def _boot(self):
        arch = self.machine.arch
        kernel = images.kernel(arch, self.release, self.machine.suite)
        disks = images.root_disk(arch, self.release if self.machine.bcc else None), images.product_disk(arch)
        folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="stallwatch-lab-")))
        self._console, self._agent, self._monitor = folder / "console", _Channel(self), _Channel(self)
        command = [*qemu_arguments(self.machine, folder), "-kernel", kernel / "vmlinuz", "-initrd", kernel / "initrd"]
        for number, disk in enumerate((*disks, *self._more_disks)):
            command += ["-drive", f"if=none,id=disk{number},file={disk},format=raw,snapshot=on"]
            command += ["-device", f"virtio-blk-pci,bus=pcie.0,drive=disk{number}"]
        fds = self._agent.theirs.fileno(), self._monitor.theirs.fileno()
        command += ["-chardev", f"socket,id=agent,fd={fds[0]}", "-device", "virtio-serial-pci,bus=pcie.0"]
        command += ["-device", "virtserialport,chardev=agent", "-serial", "stdio"]
        command += ["-chardev", f"socket,id=monitor,fd={fds[1]}", "-mon", "monitor,mode=control"]
        with self._console.open("w") as console:
            qemu = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=console, stderr=console, pass_fds=fds)
        self.callback(qemu.wait)
        self.callback(qemu.kill)
        self._agent.theirs.close()
        self._monitor.theirs.close()
        self._receive(booting=True)
        self._qmp("qmp_capabilities", {})

    def _receive(self, *, booting=False):
        try:
            return self._agent.receive(BOOT_S if booting else PATIENCE_S)
        except OSError as error:
            console = self._console.read_text(errors="replace")
            (CACHE / "last-console").write_text(console)
            crashed = (booting and isinstance(error, TimeoutError)) or re.search(r"\bint3: 0000", console)
            kind = EmulatorCrash if crashed else GuestError
            raise kind(f"{console[-8000:]}\n{error}") from None

    def _qmp(self, command, arguments):
        self._monitor.send(execute=command, arguments=arguments)
        while not {"return", "error"} & (reply := self._monitor.receive()).keys():
            pass
        return reply
