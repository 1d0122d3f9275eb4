"""Lists the signatures of the output of diagnostic tools."""

from stallwatch.signatures.signature import Signature

SIGNATURES: tuple[Signature, ...] = ()
