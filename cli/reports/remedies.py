"""Gives a verdict's remedy without the commands that can no longer be run. A PID may have gone to another process."""

import re
from collections.abc import Callable

from stallwatch.analyzers.registry import CASES
from stallwatch.cli.reports.aftermath import Aftermath
from stallwatch.schema.verdicts import Verdict

LEFT_OUT = "Commands for the processes of that time are left out."
_COMMAND = re.compile(r"`([^`]+)`")
_SENTENCE = re.compile(r"(?:`[^`]*`|[^`])+?(?:[.?!](?= )|$)")
_PIDS = re.compile(r"--pid (\d+)|^(?:taskset|chrt) .* (\d+)$|^for p in ([\d ]+);")
_ON_THE_JOB = ("stallwatch stacks", "stallwatch fleet --job", "kill ")
_ON_A_CGROUP = re.compile(r"/(?:cpu|io|blkio|memory)\.[\w.]+'?$")


def pids_in(command: str) -> list[int]:
    """Returns the processes that a command names."""
    return [int(pid) for groups in _PIDS.findall(command) for pid in " ".join(groups).split() if len(pid) < 10]


def _without(text: str, is_stale: Callable[[str], bool]) -> str:
    """Drops the sentences that have a stale command. Of `Do this: COMMAND`, the words are kept."""
    if not any(map(is_stale, _COMMAND.findall(text))):
        return text
    kept = []
    for sentence in map(str.strip, _SENTENCE.findall(text)):
        stale = next((found for found in _COMMAND.finditer(sentence) if is_stale(found[1])), None)
        if not stale:
            kept.append(sentence)
        elif (words := sentence[: stale.start()]).endswith(": "):
            kept.append(f"{words[:-2]}.")
    return " ".join(kept)


def actions(verdict: Verdict, aftermath: Aftermath) -> list[tuple[str, str]]:
    """Returns the labels and texts of a verdict's remedy and of its check.

    Once a cause is over, no process of that time is taken to be there. A cgroup is there as long as its job is.
    """
    is_over, is_job_gone = verdict.state == "closed", aftermath.is_job_gone(verdict.job)

    def is_stale(command: str) -> bool:
        if (pids := pids_in(command)) or command.startswith(_ON_THE_JOB):
            return is_over or is_job_gone or any(map(aftermath.has_process_ended, pids))
        return is_job_gone and bool(_ON_A_CGROUP.search(command))

    name = verdict.culprit or ""
    given = verdict.remedy.replace(name, name.replace("`", "'"))  # a backquote would pair with a command's
    if verdict.stacks and (is_over or is_job_gone):
        given = given.replace("`stallwatch stacks`", "the stacks below")
    if (remedy := _without(given, is_stale)) != given:
        general = case.page.fix if (case := CASES.get(verdict.case)) else ""
        remedy = f"{remedy or general} ({LEFT_OUT})".strip()
    if is_over and verdict.lost:
        return [("If it returns", remedy)]
    verify = _without(verdict.verify, is_stale)
    return [("Next", remedy), *([("Verify", verify)] if verify else [])]
