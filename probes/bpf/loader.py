"""Chooses how a BPF program is loaded: by libbpf against BTF, or else by bcc against the kernel's headers."""

from collections.abc import Collection, Mapping

from stallwatch.probes.bpf import kernel, libbpf
from stallwatch.probes.bpf.program import Program
from stallwatch.probes.probe import AS_ROOT, Context, Unavailable
from stallwatch.probes.processes.table import status_field

CAP_SYS_ADMIN, _CAP_PERFMON, _CAP_BPF = 1 << 21, 1 << 38, 1 << 39
_FIRST_PID_NAMESPACE = "pid:[4026531836]"


def _require_bpf(context: Context, *loaders: str) -> None:
    host = context.host
    context.require_loader(*loaders)
    if not kernel.is_supported():
        raise Unavailable("eBPF is supported only on x86-64 and arm64")
    held = int(status_field(host.text("/proc/self/status"), "CapEff") or "0", 16)
    if not (held & CAP_SYS_ADMIN or (held & _CAP_BPF and held & _CAP_PERFMON)):
        raise Unavailable("eBPF needs CAP_BPF and CAP_PERFMON", AS_ROOT)
    if host.link("/proc/self/ns/pid") not in (None, _FIRST_PID_NAMESPACE):
        raise Unavailable("eBPF reports the host's PIDs, not this container's", "run in the host's PID namespace")


def load_with_btf(
    context: Context, name: str, sizes: Mapping[str, int], only: Collection[str] = (), target: str | None = None
) -> Program:
    """For a program that bcc cannot compile."""
    _require_bpf(context, "libbpf")
    return libbpf.load(name, sizes, only, target)


def load(context: Context, name: str, sizes: Mapping[str, int]) -> Program:
    _require_bpf(context, "libbpf", "bcc")
    first = None
    if context.config.loader != "bcc":
        try:
            return libbpf.load(name, sizes)
        except Unavailable as why:
            if context.config.loader == "libbpf":
                raise
            first = Unavailable(why.reason, why.enable)
    from stallwatch.probes.bpf import bcc_loader

    try:
        return bcc_loader.load(name, sizes)
    except Unavailable as why:
        if first is None:
            raise
        raise Unavailable(f"{first.reason}, and {why.reason}", f"{first.enable}, or {why.enable}") from None
