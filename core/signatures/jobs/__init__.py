"""Lists the signatures of a job's log. Of several that match one line, the first counts."""

from stallwatch.signatures.jobs import devices, fabric, memory, nccl_start, others
from stallwatch.signatures.jobs.signature import JobSignature

SIGNATURES: tuple[JobSignature, ...] = (
    *devices.SIGNATURES,
    *fabric.SIGNATURES,
    *memory.SIGNATURES,
    *nccl_start.SIGNATURES,
    *others.SIGNATURES,
)
BY_ID = {one.id: one for one in SIGNATURES}
