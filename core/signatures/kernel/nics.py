"""Lists the signatures of RDMA NICs that fail. The daemon reads their ports' states and counters instead."""

from functools import partial

from stallwatch.signatures.kernel.signature import ADDRESS, LINUX, OLDER, KernelSignature

# The function, its line and a PID may follow the address, or else the interface's name.
_MLX5 = rf"mlx5_core {ADDRESS}.{{1,80}}?"
_UP = rf"{_MLX5}Link up"
_nic = partial(
    KernelSignature,
    case="rdma-link",
    origin=f"{LINUX}drivers/net/ethernet/mellanox/mlx5/core/{{health,events,cmd,en_main}}.c{OLDER}",
    subject="{address}",
    remedy="Power-cycle the node, and update the NIC's firmware. If it comes back, have the card replaced.",
    verify="`ibstat` shows the port active, and `sudo dmesg` no new error of {address}.",
)
_cable = partial(
    _nic, remedy="Have its cable and both transceivers cleaned, reseated or replaced. `mlxlink -d {address} -m` helps."
)
_link = partial(
    _cable,
    words=(": Link down", ": Link up", ": firmware version: "),
    pattern=rf"mlx5_core {ADDRESS}:? (?P<interface>[\w.-]{{1,16}}): Link down",
    settle_s=300,
    begun_by=rf"{_MLX5}firmware version: ",
)

SIGNATURES = (
    _nic(
        id="mlx5-firmware-failed",
        words=("health compromised", ": Fatal error ", "health recovery ", "health revovery ", "Health issue observed"),
        pattern=rf"{_MLX5}(?:device's health compromised|Fatal error \d+ detected|health recovery failed"
        r"|Health issue observed, .{1,60}severity\([0-2]\))",
        severity="drain",
        ended_by=rf"{_MLX5}health re[cv]overy succe",
        ending="the driver has reset it since",
        ends_jobs=True,
        what="The firmware of the NIC {address} failed",
    ),
    _link(
        id="mlx5-link-flaps",
        severity="drain",
        min_count=3,
        apart_s=0.001,
        what="The link of {interface} ({address}) goes down again and again",
    ),
    _nic(
        id="mlx5-hot",
        words=("High temperature on sensors", "Cable error, High Temperature", ": High temperature"),
        pattern=rf"{_MLX5}(?:High temperature on sensors|Cable error, High Temperature|synd 0x\w+: High temperature)",
        what="The NIC {address} or its transceiver is too hot",
        remedy="Check the fans and the air flow over the card. `mget_temp -d {address}` shows its temperature.",
    ),
    _cable(
        id="mlx5-cable-error",
        words=("Cable error, ", ": Link up"),
        pattern=rf"{_MLX5}Cable error, (?P<error>Bad or shorted cable|Bus stuck|Power budget exceeded|No EEPROM"
        r"|One or more network ports have been powered down)",
        ended_by=_UP,
        ending="its link has come up since",
        what="The NIC {address} reports a cable error: {error}",
    ),
    _link(
        id="mlx5-link-down",
        ended_by=_UP,
        ending="it has come up again",
        what="The link of {interface} ({address}) went down",
    ),
    _nic(
        id="mlx5-command-timeout",
        words=("Will cause a leak of a command resource",),
        pattern=rf"{_MLX5}\(0x\w+\) (?:Async, )?timeout\. Will cause a leak",
        what="The firmware of the NIC {address} does not answer its driver",
    ),
    _nic(
        id="efa-command-timeout",
        words=("didn't send any completion for admin cmd",),
        pattern=rf"\befa {ADDRESS}.{{1,40}}?The device didn't send any completion for admin cmd",
        origin=f"{LINUX}drivers/infiniband/hw/efa/efa_com.c",
        what="The EFA device {address} does not answer its driver",
        remedy="Stop and start the instance, which moves it to another host.",
    ),
    _nic(
        id="bnxt-firmware-stall",
        words=("FW STALL Detected",),
        pattern=rf"bnxt_(?:en|re) {ADDRESS}.{{1,80}}?FW STALL Detected",
        origin=f"{LINUX}drivers/infiniband/hw/bnxt_re/qplib_rcfw.c",
        what="The firmware of the NIC {address} does not answer its driver",
    ),
)
