"""Keeps the state of the GPU probe that must outlive it, since the probe is made anew after each error."""

from subprocess import Popen

from stallwatch.probes.probe import SharedState


class GpuState(SharedState):
    """Holds the operator's pause, the child process that uses the driver, and the processes on each GPU."""

    paused_until = 0.0
    """When the latest pause ends or ended, on the monotonic clock. It is 0 if there has been none."""
    child: Popen[bytes] | None = None
    """The process that holds the accelerators' library. It outlives its probe if the driver does not let it die."""
    users: dict[int, tuple[str, ...]] | None = None
    """By PID, the GPUs on which the driver says that it computes. Empty if no process does.

    None unless a working library has listed the processes of every GPU.
    """

    def add_child(self, child: Popen[bytes]) -> None:
        self.child, self._context.helpers = child, self._context.helpers | {child.pid}

    def reap_child(self) -> bool:
        """Forgets the child if it has exited. Returns whether the driver is now free of our processes."""
        if (child := self.child) and child.poll() is not None:
            self.child, self._context.helpers = None, self._context.helpers - {child.pid}
        return self.child is None
