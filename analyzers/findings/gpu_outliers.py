"""Compares the GPUs in one reading with each other, for summaries such as nvidia-smi's table, which give no reasons."""

from collections.abc import Sequence
from statistics import median

from stallwatch.analyzers.queries.gpus import is_loaded
from stallwatch.samples.devices import Gpu
from stallwatch.text import MIB

FULL_SHARE, BUSY_SHARE, IDLE_SHARE = 0.99, 0.9, 0.05
# A process that has opened a GPU holds more than this. An empty GPU may read busy while its driver starts.
CONTEXT_BYTES = 200 * MIB
# The ranks of one job hold about as much memory, and were started together.
LIKE_MEMORY_SHARE, MAX_PID_GAP = 0.2, 1000
# Under this share of their power limit, busy GPUs wait for an idle one that holds a good part of what they do.
LOW_POWER_SHARE, HELD_MEMORY_SHARE = 0.45, 0.25
MIN_WORKING_SIBLINGS = 3
# A hot GPU must also have its power or clock well under its siblings'. A very hot one need not.
HOT_C, HOTTER_BY_C, SLOWED_SHARE = 83, 12, 0.85
VERY_HOT_C, FAR_HOTTER_BY_C = 90, 20


def siblings_of(gpu: Gpu, gpus: Sequence[Gpu]) -> list[Gpu]:
    """Returns the other GPUs of its model. A table cuts long names, so their memory must be equal too."""
    return [one for one in gpus if one is not gpu and (one.name, one.memory_bytes) == (gpu.name, gpu.memory_bytes)]


def _is_empty(gpu: Gpu) -> bool:
    return gpu.used_bytes is not None and gpu.used_bytes < CONTEXT_BYTES


def _draws_under(gpu: Gpu, share: float) -> bool:
    return bool(gpu.power_w and gpu.limit_w and gpu.power_w <= share * gpu.limit_w)


def seems_to_spin(gpu: Gpu, power_share: float) -> bool:
    """Tells whether a GPU reads fully busy with no sign of work, by its power or its memory traffic alone."""
    if gpu.sm_active is not None or (gpu.utilisation or 0) < FULL_SHARE or _is_empty(gpu):
        return False
    if gpu.memory_active is None:
        return _draws_under(gpu, power_share)
    return gpu.memory_active == 0 and not gpu.limit_w


def idle_among_busy(gpus: Sequence[Gpu]) -> list[Gpu]:
    """Returns the few idle GPUs that seem to be of the same job as the busy ones.

    A job that uses fewer GPUs leaves the others empty, and another job's GPU holds other processes and amounts.
    """
    busy = [gpu for gpu in gpus if (gpu.utilisation or 0) >= BUSY_SHARE and not _is_empty(gpu)]
    resting = (gpu for gpu in gpus if gpu.utilisation is not None and gpu.utilisation <= IDLE_SHARE)
    idle = [gpu for gpu in resting if not _is_empty(gpu) and _is_of_job(gpu, siblings_of(gpu, busy))]
    others_wait = all(_draws_under(gpu, LOW_POWER_SHARE) for gpu in busy)
    return idle if len(idle) * (1 if others_wait else MIN_WORKING_SIBLINGS) <= len(busy) else []


def _is_of_job(gpu: Gpu, busy: Sequence[Gpu]) -> bool:
    pids = [pid for one in busy for pid in one.pids or ()]
    if not busy or (pids and not any(abs(own - pid) <= MAX_PID_GAP for own in gpu.pids or () for pid in pids)):
        return False
    others_wait = all(_draws_under(one, LOW_POWER_SHARE) and (one.utilisation or 0) >= FULL_SHARE for one in busy)
    held = median(one.used_bytes or 0 for one in busy)
    if gpu.used_bytes is None or not held:
        return others_wait and len(busy) >= MIN_WORKING_SIBLINGS
    if others_wait:
        return gpu.used_bytes >= HELD_MEMORY_SHARE * held
    return len(busy) >= MIN_WORKING_SIBLINGS and abs(gpu.used_bytes - held) <= LIKE_MEMORY_SHARE * held


def usual(siblings: Sequence[Gpu], field: str) -> float | None:
    """Returns the median of a figure over the GPUs that have it. One alone does not show what is usual."""
    values = [value for one in siblings if (value := getattr(one, field))]
    return median(values) if len(values) > 1 else None


def is_held_by_heat(gpu: Gpu, gpus: Sequence[Gpu]) -> bool:
    """Tells whether a busy GPU is far hotter than its busy siblings, and slower or at a heat that slows any."""
    loaded = [one for one in siblings_of(gpu, gpus) if is_loaded(one)]
    now_c, usual_c = gpu.temperature_c or 0, usual(loaded, "temperature_c")
    if not (is_loaded(gpu) and usual_c) or now_c < max(HOT_C, usual_c + HOTTER_BY_C):
        return False
    figures = ((getattr(gpu, field), usual(loaded, field)) for field in ("power_w", "sm_mhz"))
    is_slowed = any(own and others and own <= SLOWED_SHARE * others for own, others in figures)
    return is_slowed or now_c >= max(VERY_HOT_C, usual_c + FAR_HOTTER_BY_C)
