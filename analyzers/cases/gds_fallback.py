"""Detects a job that uses cuFile, but whose I/O is copied through the host's memory."""

from stallwatch.analyzers.case import CannotTell, Case, Finding, Limits, Outcome, Page
from stallwatch.analyzers.queries import environment
from stallwatch.analyzers.window import Window
from stallwatch.samples.environment import CuFile, Views

_GDSCHECK = "`/usr/local/cuda/gds/tools/gdscheck -p`"
_LOAD_DRIVER = (
    "Load nvidia-fs on the host, `sudo modprobe nvidia_fs`, and give the container /dev/nvidia-fs* and /run/udev. With"
    " CUDA 12.8 and Linux 6.2, use_pci_p2pdma in cufile.json does without it."
)
_HOW_TO_CHECK = (
    "run `stallwatch check` while the job reads, after `echo 1 > /sys/module/nvidia_fs/parameters/rw_stats_enabled`;"
    " or see whether the job still reads with allow_compat_mode set to false"
)
_UNSUPPORTED = "nvidia-fs needs NVIDIA's builds of the NVMe and NFS drivers, from its OFED or DOCA; reboot after them."


def judge(window: Window, limits: Limits) -> Outcome:
    sample = window.require_latest(Views)
    if not sample.cufile:
        return environment.no_user_outcome(window, sample, "cuFile")
    return environment.combine(sample, (_judge_cufile(window, view) for view in sample.cufile))


def _judge_cufile(window: Window, view: CuFile) -> environment.Judgement:
    if view.forced:
        why, remedy = f"{view.forced.value.partition(':')[0]} forces it", "Turn that setting off."
    elif view.no_driver:
        why, remedy = "nvidia-fs is not there", _LOAD_DRIVER
    elif view.unsupported:
        why, remedy = "no storage driver supports the direct path", f"{_LOAD_DRIVER} {_UNSUPPORTED}"
    elif view.compatible:
        why, remedy = "cuFile runs in its compatible mode", f"{_GDSCHECK} shows the missing piece. {_LOAD_DRIVER}"
    elif view.direct and view.job:  # a log or gdscheck shows only that the direct path is on offer
        return None
    else:
        reason = "nothing shows that cuFile's I/O takes the direct path, which it chooses for each file"
        return CannotTell(reason, _HOW_TO_CHECK)
    return Finding(
        subject="cuFile",
        owner="job" if view.forced else "node",
        job=environment.job_of(window, view.job),
        culprit=why,
        what=(f"{environment.job_label(window, view.job)} has its" if view.job else "Jobs have their")
        + f" cuFile I/O bounced through host memory: {why}",
        evidence=(
            *environment.cited("its log", view.compatible),
            *environment.cited("forced by", view.forced),
            *environment.cited("the driver", view.no_driver),
            *environment.cited("gdscheck", view.unsupported),
        ),
        remedy=remedy,
        verify="With allow_compat_mode set to false, the job still reads its files.",
    )


CASE = Case(
    "gds-fallback",
    Limits,
    judge,
    Page(
        title="GPUDirect Storage falls back on the CPU",
        raised="A job uses cuFile, but its data is copied through host memory. Its log says that cuFile runs in"
        " compatible mode, or a setting forces that mode, or the job can use neither the nvidia-fs driver nor P2PDMA."
        "\nIn files, it is also raised for a cufile.json that forces compatible mode, and for gdscheck output in which"
        " no storage is supported.",
        quiet="Compatible mode is allowed but not forced, or the job only links cuFile without using it, as PyTorch"
        " does."
        "\ncuFile chooses the path for each file, so a loaded driver or P2PDMA proves nothing, and the case stays"
        " unchecked. It is ruled out while nvidia-fs shows I/O and only one job has it open. That proves the direct"
        " path for at least some of that job's files.",
        cost="It is a risk: the time that it costs is not measured.",
        fix="Load the driver, or change the cuFile setting, that the verdict names.",
        proof="real file",
        proof_detail="A real cufile.log in compatible mode. A default cufile.json raises nothing. Running jobs are"
        " simulated.",
    ),
    needs_load=False,
    tenant_safe=True,
    cause=lambda _: "GPUDirect Storage falling back on the CPU",
)
