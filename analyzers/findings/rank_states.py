"""Gives the cases on hangs and crashes the states of a job's ranks."""

from stallwatch.analyzers.case import CannotTell, Unjudgeable
from stallwatch.analyzers.window import Window
from stallwatch.samples.ranks import RankStates
from stallwatch.schema.verdicts import NO_FILE


def require_ranks(window: Window, files: str) -> RankStates:
    """Returns the latest states, or ends the case with a request for the `files` that would show them."""
    if job := window.latest(RankStates):
        return job
    raise Unjudgeable(CannotTell(NO_FILE, f"add {files}"))


def is_of_files(window: Window) -> bool:
    """Tells whether a job's files are being judged. Otherwise it is a live node, which `analyzers/pauses/` judges."""
    return bool(window.latest(RankStates) or window.missing(RankStates))
