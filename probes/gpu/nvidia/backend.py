"""Looks for NVIDIA's library and GPUs, and turns NVML's error codes into advice."""

import os

from stallwatch.probes.devices.accelerators import NVIDIA_PROC_DIR, PCI, nvidia_gpus
from stallwatch.probes.gpu.backend import Backend
from stallwatch.probes.probe import Unavailable

LIBRARY = "libnvidia-ml.so.1"
_NO_PERMISSION, _NO_DRIVER, _NO_LIBRARY, _VERSION_MISMATCH = 4, 9, 12, 18
_ADVICE = {
    _NO_PERMISSION: "let this user open /dev/nvidia*",
    _NO_DRIVER: "load the nvidia module",
    _NO_LIBRARY: f"install the driver's {LIBRARY}, or mount it into this container",
    _VERSION_MISMATCH: "finish the driver's upgrade: reload the module, or reboot",
}


class NvidiaBackend(Backend):
    """Serves any live node that has NVML, from which all its readings come."""

    vendor, source, library_module, loader = "NVIDIA", "NVML", "nvidia/nvml", "nvml"

    def detect(self) -> bool:
        host = self.host
        if host.live and self._has_library():
            return True
        if not host.live and (nvidia_gpus(host) or host.names(NVIDIA_PROC_DIR)):
            raise Unavailable("a copied tree has no NVML", "give `stallwatch analyze` the output of `nvidia-smi -q`")
        if nvidia_gpus(host):
            raise Unavailable(f"no {LIBRARY}", _ADVICE[_NO_LIBRARY])
        return False

    def explain(self, error: str, code: int | None) -> Unavailable | None:
        if code in (_NO_DRIVER, _NO_LIBRARY) and self.host.exists(PCI) and not nvidia_gpus(self.host):
            return None
        return Unavailable(f"NVML: {error}", _ADVICE.get(code or 0))

    def _has_library(self) -> bool:
        """Looks for the library's file, since trying to load it would cost the start of a Python process."""
        folders = (*os.environ.get("LD_LIBRARY_PATH", "").split(":"), "/usr/lib", "/usr/lib64")
        folders += (f"/usr/lib/{os.uname().machine}-linux-gnu",)
        listed = LIBRARY.encode() in (self.host.data("/etc/ld.so.cache") or b"")
        return listed or any(self.host.exists(f"{folder}/{LIBRARY}") for folder in folders if folder)
