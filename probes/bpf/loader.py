"""Chooses the BPF loader: libbpf where the kernel has BTF, or else bcc with the kernel's headers."""

from collections.abc import Collection, Mapping

from stallwatch.probes.bpf import kernel, libbpf
from stallwatch.probes.bpf.program import BpfProgram
from stallwatch.probes.probe import AS_ROOT, Context, Unavailable
from stallwatch.probes.processes.table import status_field

CAP_SYS_ADMIN, _CAP_PERFMON, _CAP_BPF = 1 << 21, 1 << 38, 1 << 39
_FIRST_PID_NAMESPACE = "pid:[4026531836]"


def require_bpf(context: Context, *loaders: str) -> None:
    """Raises `Unavailable` unless the config allows one of these BPF loaders and this process can use BPF."""
    host = context.host
    context.require_loader(*loaders)
    if not kernel.is_supported():
        raise Unavailable("eBPF is supported only on x86-64 and arm64")
    capabilities = int(status_field(host.text("/proc/self/status"), "CapEff") or "0", 16)
    if not (capabilities & CAP_SYS_ADMIN or (capabilities & _CAP_BPF and capabilities & _CAP_PERFMON)):
        raise Unavailable("eBPF needs CAP_BPF and CAP_PERFMON", AS_ROOT)
    if host.link("/proc/self/ns/pid") not in (None, _FIRST_PID_NAMESPACE):
        raise Unavailable("eBPF reports the host's PIDs, not this container's", "run in the host's PID namespace")


def load_with_btf(
    context: Context, name: str, sizes: Mapping[str, int], only: Collection[str] = (), target: str | None = None
) -> BpfProgram:
    """Loads a program that bcc cannot compile, so with libbpf only."""
    require_bpf(context, "libbpf")
    return libbpf.load(name, sizes, only, target)


def load(context: Context, name: str, sizes: Mapping[str, int]) -> BpfProgram:
    """Loads a program with libbpf, and falls back to bcc, as far as the config allows each."""
    require_bpf(context, "libbpf", "bcc")
    libbpf_error = None
    if context.config.loader != "bcc":
        try:
            return libbpf.load(name, sizes)
        except Unavailable as error:
            if context.config.loader == "libbpf":
                raise
            libbpf_error = Unavailable(error.reason, error.enable)
    from stallwatch.probes.bpf import bcc_loader

    try:
        return bcc_loader.load(name, sizes)
    except Unavailable as error:
        if libbpf_error is None:
            raise
        raise Unavailable(
            f"{libbpf_error.reason}, and {error.reason}", f"{libbpf_error.enable}, or {error.enable}"
        ) from None
