"""Answers the cases' questions about accelerators."""

from stallwatch.analyzers.case import CannotTell, Unjudgeable
from stallwatch.analyzers.window import Window
from stallwatch.samples import Job
from stallwatch.samples.devices import Gpu, Gpus

LOADED_SHARE = 0.5


def require_gpus(window: Window) -> list[Gpu]:
    """Returns the accelerators that answer, or ends the case with why there are none."""
    latest = window.require_latest(Gpus)
    if latest.hang:
        raise Unjudgeable(CannotTell("the driver does not answer", "see dmesg", probe_down=True))
    if not (gpus := [gpu for gpu in latest.gpus if not gpu.lost]):
        raise Unjudgeable(CannotTell("no GPU answers"))
    return gpus


def gpu_at(sample: Gpus | None, address: str) -> Gpu | None:
    return next((gpu for gpu in sample.gpus if gpu.address == address), None) if sample else None


def past_readings(window: Window, address: str) -> list[Gpu]:
    """Returns all of a GPU's readings in the window, oldest first."""
    return [gpu for sample in window.series(Gpus) if (gpu := gpu_at(sample, address))]


def recent_readings(window: Window, address: str) -> list[Gpu]:
    """Returns a GPU's readings in the intervals that confirm a state, or none until there are enough."""
    readings = [gpu_at(sample, address) for sample in window.recent(Gpus)]
    return [gpu for gpu in readings if gpu] if all(readings) else []


def shared_gpus(window: Window, job: Job) -> list[Gpu]:
    """Returns the job's GPUs on which it takes turns with a process of another job."""
    addresses = sorted({address for rank in job.ranks for address in rank.accelerators})
    own = filter(None, (gpu_at(window.latest(Gpus), address) for address in addresses))
    return [gpu for gpu in own if gpu.slices is None and not gpu.serves_only(job.pids)]


def is_loaded(gpu: Gpu) -> bool:
    activity = [gpu.utilisation, gpu.sm_active, *(part.sm_active for part in gpu.slices or ())]
    return max(share or 0.0 for share in activity) >= LOADED_SHARE


def title(gpu: Gpu) -> str:
    """Names an accelerator for a sentence, as in `GPU 3 (0000:5d:00.0)`."""
    if gpu.address.startswith("GPU"):
        return gpu.address if gpu.index is not None else "A GPU"
    kind = "Gaudi" if gpu.make == "gaudi" else "GPU"
    return f"{kind} {gpu.address}" if gpu.index is None else f"{kind} {gpu.index} ({gpu.address})"


def selector(address: str) -> str:
    """Returns the argument of `nvidia-smi -i` that selects a GPU."""
    return address.removeprefix("GPU ")
