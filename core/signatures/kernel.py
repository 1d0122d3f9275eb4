"""Lists the signatures of the kernel's log."""

from stallwatch.signatures.signature import Signature

SIGNATURES: tuple[Signature, ...] = ()
