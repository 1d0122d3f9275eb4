"""Lists every case, and reads the cases' thresholds from the config."""

from importlib import import_module
from typing import Any

from stallwatch.analyzers.case import Case, Limits
from stallwatch.config import Config, ConfigError, read_section
from stallwatch.text import unknown_name

_MODULES = (
    "below_reference",
    "checkpoint_stall",
    "cpu_affinity",
    "cpu_contention",
    "cpu_frequency",
    "cpu_quota",
    "gds_fallback",
    "gpu_fault",
    "gpu_starved",
    "gpu_throttle",
    "hbm_pressure",
    "host_memory_bounce",
    "host_tuning",
    "input_bound",
    "io_throttle",
    "iommu_contention",
    "irq_saturation",
    "kernel_hotspot",
    "launch_bound",
    "memory_pressure",
    "nccl_queue_pairs",
    "nccl_socket_fallback",
    "nccl_topology_missing",
    "numa_balancing",
    "numa_misplacement",
    "pcie_acs",
    "pcie_link",
    "python_gc",
    "raid_rebuild",
    "rdma_congestion",
    "rdma_link",
    "remote_storage",
    "small_bar",
    "step_slowdown",
    "storage_contention",
    "storage_health",
    "storage_latency",
    "straggler",
)
_ALL: list[Case[Any]] = [import_module(f"stallwatch.analyzers.cases.{name}").CASE for name in _MODULES]
CASES = {case.id: case for case in _ALL}


def read_limits(config: Config) -> dict[str, Limits]:
    """Returns each case's thresholds under this config. Raises `ConfigError` if it names an unknown case."""
    for name in config.cases:
        if name not in CASES:
            raise ConfigError(f"cases.{name}: {unknown_name('case', name, CASES)}")
    for name in config.tracker.drain_cases:
        if name not in CASES:
            raise ConfigError(f"tracker.drain_cases: {unknown_name('case', name, CASES)}")
    return {
        name: read_section(case.limits, config.cases.get(name, {}), f"cases.{name}") for name, case in CASES.items()
    }
