"""Defines the signature of an error in a job's log, which also tells how the error ranks among the job's others."""

from dataclasses import dataclass

from stallwatch.samples.ranks import EndCause
from stallwatch.signatures.signature import Signature

PUBLIC_REPORTS = "public bug reports"


@dataclass(frozen=True, kw_only=True)
class JobSignature(Signature):
    """Describes one kind of error. `{error}` in its sentences is the error's text, and `{host}` its host."""

    cause: EndCause
    subject: str = "job"
    verify: str = "The job gets past that point."
    names_rank: bool = True
    """`what` follows the name of the rank at fault. Otherwise it is a sentence, and no rank is blamed."""
    needs_exception: bool = False
    """Its words are common enough to count only in an exception."""
    may_follow: bool = False
    """Another rank's death causes it too, so it is the first failure only if the log shows no other."""
    outlasts_steps: bool = False
    """It is a risk even if the job went on."""
    what_with_no_device: str | None = None
    """It takes the place of `what` where an older version's message names no device."""
    is_generic: bool = False
    """It tells only that something failed, so a more telling line of the same message takes its place."""
    raised_under: frozenset[str] = frozenset()
    """An error of the collective library that has no signature gets this one, if raised under such a function."""
