"""Tells a GPU that works from one that reads busy while a collective on it only waits."""

from stallwatch.samples.devices import Gpu

BUSY_SHARE = 0.8
# A collective that waits holds up to a quarter of the SMs, moves nothing and draws little.
WAITING_SM_SHARE, WAITING_MEMORY_SHARE, WAITING_POWER_SHARE = 0.25, 0.05, 0.35


def only_waits(
    gpu: Gpu,
    sm_share: float = WAITING_SM_SHARE,
    memory_share: float = WAITING_MEMORY_SHARE,
    power_share: float = WAITING_POWER_SHARE,
) -> bool:
    """Tells whether a GPU reads busy while its power, memory traffic and SM activity are under these shares."""
    low_power = gpu.power_w and gpu.limit_w and gpu.power_w <= power_share * (gpu.default_limit_w or gpu.limit_w)
    if not low_power or (gpu.utilisation or 0) < BUSY_SHARE or set(gpu.reasons or ()) - {"idle"}:
        return False
    if gpu.sm_active is None:
        return gpu.memory_active is not None and gpu.memory_active <= memory_share / 5
    return gpu.sm_active <= sm_share and (gpu.memory_active or 0) <= memory_share
