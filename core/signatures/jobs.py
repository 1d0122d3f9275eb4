"""Lists the signatures of a job's log."""

from stallwatch.signatures.signature import Signature

SIGNATURES: tuple[Signature, ...] = ()
