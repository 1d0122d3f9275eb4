"""Finds the files that container runtimes mask, where the pod has mounted the host's own.

Kubernetes and Docker put an empty file over `/proc/interrupts`, and an empty folder over each CPU's `thermal_throttle`.
"""

from stallwatch.probes.host import Host
from stallwatch.probes.probe import Unavailable

HOST_MOUNTS = "/host"
INTERRUPTS = "/proc/interrupts"


def read_interrupts(host: Host) -> str | None:
    """Returns the text of `/proc/interrupts`. It is empty if the file is masked, and None if there is no such file."""
    text = host.text(INTERRUPTS)
    return (host.text(HOST_MOUNTS + INTERRUPTS) or "") if text == "" else text


def hidden(what: str, mount: str) -> Unavailable:
    """Returns the limit of a probe that finds `what` masked. `mount` is the host's path that would show it."""
    return Unavailable(f"this container hides {what}", f"mount the host's {mount} at {HOST_MOUNTS}{mount}")
