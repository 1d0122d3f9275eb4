"""What a node is called, and the settings that are worth comparing with another node's."""

import re

from stallwatch.probes.host import Host

_SETTINGS = {
    "kernel": "/proc/sys/kernel/osrelease",
    "cpus": "/sys/devices/system/cpu/online",
    "numa_nodes": "/sys/devices/system/node/online",
    "numa_balancing": "/proc/sys/kernel/numa_balancing",
    "cpufreq_driver": "/sys/devices/system/cpu/cpu0/cpufreq/scaling_driver",
    "cpufreq_governor": "/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor",
    "cpuidle_driver": "/sys/devices/system/cpu/cpuidle/current_driver",
}
# The rest of a command line can hold addresses and tokens.
_TUNING_ARGUMENT = re.compile(r"(\w*iommu|idle|processor|intel_idle|\w+_pstate|pci|isolcpus|nohz_full|mitigations)\b")


def host_name(host: Host) -> str | None:
    return host.text("/proc/sys/kernel/hostname") or host.text("/etc/hostname") or None


def boot_id(host: Host) -> str | None:
    return host.text("/proc/sys/kernel/random/boot_id") or None


def configuration(host: Host) -> dict[str, str]:
    settings = {name: value for name, path in _SETTINGS.items() if (value := host.text(path))}
    if arguments := [word for word in (host.text("/proc/cmdline") or "").split() if _TUNING_ARGUMENT.match(word)]:
        settings["kernel_arguments"] = " ".join(arguments)
    return settings
