"""Describes a job whose NCCL cannot start. The signatures in `signatures/jobs/nccl_start.py` raise it."""

from stallwatch.analyzers.case import CannotTell, Case, Limits, NotApplicable, Outcome, Page
from stallwatch.analyzers.findings.rank_states import is_of_files, require_ranks
from stallwatch.analyzers.window import Window
from stallwatch.samples.devices import Gpus
from stallwatch.schema.verdicts import NO_FILE

FILES = "the job's log, with `NCCL_DEBUG=INFO`"


def judge(window: Window, limits: Limits) -> Outcome:
    if is_of_files(window):
        return [] if require_ranks(window, FILES).has_started_nccl else CannotTell(NO_FILE, f"add {FILES}")
    if (missing := window.missing(Gpus)) and missing.absent:
        return NotApplicable()
    return CannotTell("only a job's log shows it", "give that to `stallwatch analyze`")


CASE = Case(
    "nccl-init-failure",
    Limits,
    judge,
    Page(
        title="NCCL cannot start",
        raised="Only `stallwatch analyze` raises it, when the first failure in a job's log comes while NCCL or RCCL"
        " starts. The verdict names the cause."
        "\nIt knows these causes: /dev/shm is too small. NVLS, Fabric Manager or IMEX does not work. Memory cannot be"
        " registered for RDMA. A network plugin or an interface is missing. Two ranks use the same GPU. Versions do"
        " not match. The ranks cannot connect to each other.",
        quiet="After a warning, the process still finishes starting NCCL, or the job makes steps. A connection that is"
        " refused because another rank has crashed is reported as that crash. If NCCL runs out of GPU memory, that is"
        " reported as `hbm-pressure`.",
        cost="It is a risk. It blames no rank, and never warrants a drain.",
        fix="Fix the setting, library or service that the verdict names.",
        proof="simulated",
        proof_detail="Logs that we wrote from NCCL's source code and from public bug reports.",
    ),
    needs_load=False,
    of_ranks=True,
    lowers=(),
    tenant_safe=True,
    cause=lambda _: "a failed start of NCCL",
)
