"""Reads a node's name, its boot id, and the settings that are worth comparing with another node's."""

import re

from stallwatch.probes.host import Host

_SETTINGS = {
    "kernel": "/proc/sys/kernel/osrelease",
    "cpus": "/sys/devices/system/cpu/online",
    "smt": "/sys/devices/system/cpu/smt/control",
    "microcode": "/sys/devices/system/cpu/cpu0/microcode/version",
    "numa_nodes": "/sys/devices/system/node/online",
    "numa_balancing": "/proc/sys/kernel/numa_balancing",
    "cpufreq_driver": "/sys/devices/system/cpu/cpu0/cpufreq/scaling_driver",
    "cpufreq_governor": "/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor",
    "cpuidle_driver": "/sys/devices/system/cpu/cpuidle/current_driver",
    "clock_source": "/sys/devices/system/clocksource/clocksource0/current_clocksource",
    "bios": "/sys/class/dmi/id/bios_version",
    "model": "/sys/class/dmi/id/product_name",
    "gpu_driver": "/sys/module/nvidia/version",
    "gaudi_driver": "/sys/module/habanalabs/version",
    "mlx5_driver": "/sys/module/mlx5_core/version",
}
_FIRMWARE = {"rdma_firmware": ("/sys/class/infiniband", "fw_ver"), "nvme_firmware": ("/sys/class/nvme", "firmware_rev")}
# A command line can hold addresses and tokens, so only known tuning arguments and plain switches are kept.
_TUNING_ARGUMENT = re.compile(
    r"(\w*iommu|idle|processor|intel_idle|\w+_pstate|pcie?|pcie_\w+|isolcpus|nohz\w*|rcu_nocbs|irqaffinity|mitigations"
    r"|\w*hugepage\w*|numa\w*|spec\w+|retbleed|preempt|clocksource|tsc|cpuidle|cpufreq|max_?cpus|nr_cpus|mem"
    r"|arm[-_]smmu[\w-]*|nvme\w*\.\w+(?=\=\w{1,8}$)|swiotlb|slub_\w+|cgroup_\w+|split_lock_detect|skew_tick|k?pti|mds|l1tf|tsx|intremap"
    r"|(nvidia\w*|mlx\w+|ib_\w+|habanalabs|zswap|workqueue|rcu\w+|kvm\w*)\.\w+|acpi\w*"
    r"|(?!(quiet|splash|rhgb|ro|rw)$)[a-z_][a-z_0-9]{1,19}$|[\w.-]+=(0|1|on|off|[YNyn])$)\b"
)
_NODE_SPECIFIC_ARGUMENT = re.compile(r"([^=]*[._-])?(id|ip|node|host|rank|slot|rack|index|password|key|token|secret)=")


def host_name(host: Host) -> str | None:
    return host.text("/proc/sys/kernel/hostname") or host.text("/etc/hostname") or None


def boot_id(host: Host) -> str | None:
    return host.text("/proc/sys/kernel/random/boot_id") or None


def configuration(host: Host) -> dict[str, str]:
    """Returns the node's versions, firmware, CPU settings and kernel arguments by name, as far as they can be read."""
    settings = {name: value for name, path in _SETTINGS.items() if (value := host.text(path))}
    if (line := host.text("/proc/cmdline")) is not None:
        words = (word for word in line.partition(" -- ")[0].split() if not _NODE_SPECIFIC_ARGUMENT.match(word))
        settings["kernel_arguments"] = " ".join(filter(_TUNING_ARGUMENT.match, words))
    if system := re.search(r'^PRETTY_NAME="?([^"\n]+)', host.text("/etc/os-release") or "", re.MULTILINE):
        settings["system"] = system[1]
    for name, (folder, file) in _FIRMWARE.items():
        if versions := {version for one in host.names(folder) if (version := host.text(f"{folder}/{one}/{file}"))}:
            settings[name] = ", ".join(sorted(versions))
    return settings
