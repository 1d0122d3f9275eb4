"""Passes signals on to a child process, and shows its stops to our own parent."""

import ctypes
import os
import signal
import subprocess
import time
from contextlib import suppress

from stallwatch.probes.host import Host
from stallwatch.probes.processes.table import status_field

CATCHABLE = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
STOP_SIGNALS = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}
STOPPED_POLL_S = 0.1
# The values of `si_code` for a signal from kill(2), and for one from sigqueue(3).
SI_USER, SI_QUEUE = 0, -1


class _GroupSignalDetector:
    """Tells whether a signal went to our whole process group, by keeping an idle process in it with all blocked.

    Nothing in a signal says who else it was sent to. One that is pending in that process too went to the whole group.
    """

    def __init__(self) -> None:
        self._seen: set[int] = set()
        self._start()

    def received_too(self, number: int) -> bool:
        """Returns whether this signal has reached the idle process since it was last asked about."""
        time.sleep(0.02)  # a sender that signals a whole cgroup reaches its processes one by one
        status = Host().text(f"/proc/{self._process.pid}/status") if self._process else None
        pending = int(status_field(status, "ShdPnd") or "0", 16)
        self._seen |= {other for other in CATCHABLE if pending >> (other - 1) & 1}
        if pending:  # pending signals cannot be cleared, so start a new process
            self.end()
            self._start()
        was_seen = number in self._seen
        self._seen &= signal.sigpending() - {number}
        return was_seen

    def end(self) -> None:
        if self._process:
            self._process.kill()
            self._process.communicate()

    def _start(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        with suppress(OSError):  # without it, every signal is passed on
            null, environment = subprocess.DEVNULL, {"PATH": f"{os.defpath}:{os.environ.get('PATH', '')}"}
            self._process = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=null, stderr=null, env=environment)


class SignalRelay:
    """Forwards to a child the signals that are sent to us. Every thread must have `CATCHABLE` blocked."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._detector = _GroupSignalDetector()
        self._waker: int | None = None

    def close(self) -> None:
        self._detector.end()

    def is_for_child(self, received: signal.struct_siginfo) -> bool:
        """Returns False for what concerns us alone: SIGCHLD from our children, and the signals that we caused."""
        is_from_our_child = received.si_signo == signal.SIGCHLD and received.si_code > SI_USER
        return not is_from_our_child and received.si_pid not in (os.getpid(), self._waker)

    def pass_on(self, received: signal.struct_siginfo) -> None:
        """Sends the signal to the child, unless it went to the whole process group and so has reached it already."""
        number = received.si_signo
        if self._detector.received_too(number) and os.getpgid(self._pid) == os.getpgrp():
            while number >= signal.SIGRTMIN and number in signal.sigpending():
                signal.sigwait({number})  # these queue up, and the detector cannot count them
            return
        opposites = STOP_SIGNALS if number == signal.SIGCONT else {signal.SIGCONT} if number in STOP_SIGNALS else set()
        if opposites & signal.sigpending():  # a later stop or continue has overruled it
            return
        if received.si_code == SI_QUEUE:  # its value lies where Python reads `si_status`
            ctypes.CDLL(None).sigqueue(self._pid, number, ctypes.c_long(received.si_status))
        else:
            with suppress(PermissionError):  # it has become another user's, as under sudo
                os.kill(self._pid, number)

    def stop_as_child_did(self, number: int) -> None:
        """Stops this process by the signal that stopped the child, so that a shell takes its terminal back.

        Returns when either of the two is continued.
        """
        if signal.SIGCONT in signal.sigpending():
            return
        try:
            self._waker = self._start_waker()
        except OSError:  # with nobody to wake us, we might never see the child end
            return
        if number == signal.SIGSTOP:
            os.kill(os.getpid(), number)
        else:
            before = signal.signal(number, signal.SIG_DFL)
            os.kill(os.getpid(), number)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
            signal.pthread_sigmask(signal.SIG_BLOCK, {number})
            signal.signal(number, before)
        os.kill(self._waker, signal.SIGKILL)
        os.waitpid(self._waker, 0)

    def _start_waker(self) -> int:
        """Starts a process that continues us once the child is no longer stopped, and returns its PID."""
        parent = os.getpid()
        if waker := os.fork():
            return waker
        try:
            os.setsid()  # out of reach of a SIGSTOP to the group
            while os.getppid() == parent:
                time.sleep(STOPPED_POLL_S)
                if not status_field(Host().text(f"/proc/{self._pid}/status"), "State").startswith("T"):
                    os.kill(parent, signal.SIGCONT)
        finally:
            os._exit(0)
