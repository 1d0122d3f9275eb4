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
        raised="By `stallwatch analyze`: a job's first failure is one of NCCL's or RCCL's start. /dev/shm is too small;"
        " NVLS, the fabric manager or IMEX does not work; memory cannot be registered for RDMA; a network plugin or an"
        " interface is missing; two ranks use one GPU; versions do not fit; or the ranks cannot connect.",
        quiet="A warning after which that process completes its start, or the job makes steps; a connection that is"
        " refused because another rank has crashed. Running out of device memory in NCCL is `hbm-pressure`.",
        cost="A risk. It blames no rank, and never warrants a drain.",
        fix="Fix the setting, library or service that the verdict names.",
        proof="simulated",
        proof_detail="Logs written after NCCL's source and public bug reports.",
    ),
    needs_load=False,
    of_ranks=True,
    lowers=(),
    tenant_safe=True,
    cause=lambda _: "a failed start of NCCL",
)
