"""Finds the verdict that a stack frame of a profile belongs to, by the frames that each case declares."""

from collections.abc import Iterable

from stallwatch.analyzers.queries.python import name_of
from stallwatch.analyzers.registry import CASES
from stallwatch.schema.verdicts import Verdict
from stallwatch.text import printable


def _matches(verdict: Verdict, frame: str, is_process: bool, off_cpu: bool) -> bool:
    case = CASES.get(verdict.case)
    if case is None:  # the history may be another version's
        return False
    if is_process:
        culprit_frame = printable(verdict.culprit or "").replace(";", ":")
        return not off_cpu and case.culprit_kind == "process" and frame == culprit_frame
    if off_cpu:
        return bool(verdict.lost) and frame.startswith(case.off_cpu_frames)
    is_culprit = case.culprit_kind == "function" and verdict.culprit in (frame, name_of(frame))
    return is_culprit or frame.startswith(case.frames_by_subject.get(verdict.subject, case.on_cpu_frames))


def blamed_by(verdicts: Iterable[Verdict], frame: str, *, is_process: bool, off_cpu: bool) -> str | None:
    """Returns the case of the first verdict that a frame belongs to. Some cases, such as a quota, have no frames."""
    return next((v.case for v in verdicts if v.kind != "note" and _matches(v, frame, is_process, off_cpu)), None)
