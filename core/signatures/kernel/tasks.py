"""Lists the signatures of hung tasks, lockups and crashes of the kernel. The stack decides the case."""

from functools import partial

from stallwatch.signatures.kernel.signature import LINUX, OLDER, KernelSignature

_TASK = "{task} was blocked for more than {seconds} s"
_STACK_END = r"</TASK>|---\[ end |blocked for more than|soft lockup|hard LOCKUP|BUG[: ]|entry_SYSCALL_64|ret_from_fork"
_kernel = partial(
    KernelSignature,
    case="kernel-fault",
    origin=f"{LINUX}kernel/{{hung_task,watchdog,panic}}.c{OLDER}",
    subject="kernel",
    remedy="Read the stack that follows it: a module in brackets names the driver to update or report. If it lasts,"
    " reboot the node.",
    verify="`sudo dmesg` shows no new one under load.",
)
_stack = partial(
    KernelSignature,
    words=(),
    within=("hung-task",),
    origin="the functions and modules in public reports",
    is_secondary=True,
    verify="`ps -eo stat,wchan,comm` shows no task that stays in state D.",
)
_remote = partial(
    _stack,
    case="remote-storage",
    owner="shared",
    remedy="If other nodes log the same, send this to whoever runs the storage. If not, look at this node's network.",
)
_in_gpu_driver = partial(
    _stack,
    case="gpu-fault",
    subject="driver",
    remedy="Look for an Xid or a reset before it, and start no more nvidia-smi or amd-smi: each would hang too. If it"
    " lasts, reboot the node.",
)


def _frame(functions: str, modules: str) -> str:
    """Returns a pattern for a frame whose function begins so, or that is in such a module. `?` marks a stale one."""
    offset = r"\+0x[0-9a-f]{1,8}/0x[0-9a-f]{1,8}"
    return rf"(?<!\? )(?<![\w.])(?:(?:{functions})[\w.]{{0,80}}{offset}|[\w.]{{1,80}}{offset} \[(?:{modules})[\] ])"


_GPU_FRAME = _frame(r"_nv\d+rm|amdgpu_|kfd_", r"nvidia\w{0,10}|amdgpu|amdttm")

SIGNATURES = (
    _remote(
        id="hung-on-nfs",
        pattern=_frame("nfs4?_|rpc_wait", r"nfs|nfsv[34]|sunrpc"),
        subject="NFS",
        what=f"{_TASK}, waiting for NFS",
    ),
    _remote(
        id="hung-on-lustre",
        pattern=_frame("ptlrpc_|cl_sync_io", "lustre|ptlrpc|obdclass|osc|mdc|lov|lmv"),
        subject="Lustre",
        what=f"{_TASK}, waiting for Lustre",
    ),
    _remote(
        id="hung-on-other-mount",
        pattern=_frame("fuse_|request_wait_answer|ceph_|cifs_", "fuse|ceph|cifs|mmfs26|mmfslinux|beegfs|wekafs\\w*"),
        subject="mount",
        what=f"{_TASK}, waiting for a FUSE or network file system",
    ),
    _in_gpu_driver(id="hung-in-gpu-driver", pattern=_GPU_FRAME, what=f"{_TASK} in the GPU's driver"),
    _stack(
        id="hung-on-disk",
        case="storage-latency",
        pattern=_frame("blk_mq_|submit_bio|jbd2_|ext4_|xfs_|xlog_|btrfs_|md_|nvme_|wbt_|rq_qos_", "xfs|raid\\d+|zfs"),
        subject="local storage",
        what=f"{_TASK}, waiting for a local drive",
        remedy="`iostat -x 1` shows whether a drive is only busy, or does not answer. Look for its errors in the log.",
    ),
    _in_gpu_driver(
        id="stuck-in-gpu-driver",
        live_s=600,
        pattern=_GPU_FRAME,
        within=("soft-lockup", "hard-lockup", "kernel-oops"),
        is_secondary=False,
        what="The kernel locked up or crashed in the GPU's driver",
    ),
    _kernel(
        id="kernel-panic",
        words=("Kernel panic - not syncing",),
        pattern=r"(?<!end )Kernel panic - not syncing: (?P<reason>.{1,100})",
        ends_jobs=True,
        what="The kernel panicked, which ended every job on the node: {reason}",
        remedy="Read the lines before it for the first error. Keep the crash dump, if kdump made one, for the vendor.",
    ),
    _kernel(
        id="hard-lockup",
        live_s=600,
        words=("Watchdog detected hard LOCKUP",),
        pattern=r"(?:(?:NMI )?watchdog: (?:CPU\d+: )?)?Watchdog detected hard LOCKUP on cpu (?P<cpu>\d+)",
        report_end=_STACK_END,
        what="CPU {cpu} locked up in the kernel, with its interrupts off",
    ),
    _kernel(
        id="kernel-oops",
        live_s=600,
        words=("BUG: kernel NULL pointer", "BUG: unable to handle ", "kernel BUG at ", "Unable to handle kernel "),
        pattern=r"BUG: (?:kernel NULL pointer|unable to handle (?:kernel|page))|kernel BUG at \S+:\d+!"
        r"|Unable to handle kernel (?:NULL pointer|paging request)",
        origin="the page fault handlers of x86 and Arm, from public reports",
        report_end=_STACK_END,
        what="The kernel hit a bug of its own or of a driver, and ended a task",
    ),
    _kernel(
        id="soft-lockup",
        live_s=600,
        words=("BUG: soft lockup",),
        pattern=r"(?:(?:NMI )?watchdog: )?BUG: soft lockup - CPU#(?P<cpu>\d+) stuck for (?P<seconds>\d+)s",
        report_end=_STACK_END,
        what="CPU {cpu} was stuck in the kernel for {seconds} s",
    ),
    _kernel(
        id="rcu-stall",
        words=("detected stalls on CPU", "detected stall on CPU"),
        pattern=r"(?:rcu: )?INFO: rcu_\w+ (?:self-)?detected stalls? on CPU",
        origin="RCU's stall detector, from public reports",
        is_secondary=True,
        what="A CPU was stuck in the kernel for long enough to stall RCU",
    ),
    _kernel(
        id="hung-task",
        words=(" blocked for more than ", " blocked in I/O wait for more than "),
        pattern=r"(?:INFO: )?task (?P<task>.{1,40}):\d+ blocked "
        r"(?:in I/O wait )?for more than (?P<seconds>\d+) seconds",
        report_end=_STACK_END,
        is_secondary=True,
        what=f"{_TASK} in the kernel",
    ),
)
