"""Implements `stallwatch slurm`, which tells a Slurm job's owner what the job lost on this node."""

import os
import pwd
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import click
from msgspec.structs import replace

from stallwatch import wire
from stallwatch.cli.options import FILE, json_option, socket_option
from stallwatch.cli.render import explained_lines, job_lines, labelled, paragraph, to_json
from stallwatch.cli.step_text import step_lines, what_rows
from stallwatch.client import Client
from stallwatch.errors import StallwatchError, reason
from stallwatch.schema.verdicts import Answer, Verdict
from stallwatch.text import duration, figure, percent, printable
from stallwatch.util.request_text import request_lines

TIMEOUT_S = 1.2


@click.group()
def slurm() -> None:
    """Tell a Slurm job's owner what it lost."""


def _verdict_text(verdict: Verdict) -> str:
    unmeasured = "advice" if verdict.kind == "note" else "cost not measured"
    cost = f"{figure(verdict.lost.seconds)} s lost" if verdict.lost else unmeasured
    rows = (paragraph(f"  {label}", text) for label, text in (*what_rows(verdict), ("next", verdict.remedy)))
    return "\n".join((f"{verdict.kind.upper()} {verdict.case}  {cost}, owner: {verdict.owner}", *rows))


def summary_text(answer: Answer, number: str) -> str:
    """Formats the summary that the job's owner gets."""
    jobs = answer.signals.jobs or ()
    watched_s, lost_s = sum(job.watched_s for job in jobs), sum(job.lost_s for job in jobs)
    lost = f"lost {duration(lost_s)} ({percent(lost_s / watched_s)})" if lost_s else "had no stall"
    head = f"Job {number} on {printable(answer.host)} {lost} in the {duration(watched_s)} that stallwatch watched it."
    unchecked = ", ".join(one.case for one in answer.unjudged)
    figures = {"Requests": request_lines(jobs), "Steps": step_lines(jobs), "Time": job_lines(jobs)}
    rest = labelled({**figures, "Symptoms": explained_lines(answer), "Unseen": [unchecked]})
    return "\n\n".join(filter(None, (head, *map(_verdict_text, answer.verdicts), rest))) + "\n"


def _fetch_account(number: str, socket: str | None) -> Answer:
    with Client(socket or wire.DEFAULT_SOCKET, timeout_s=TIMEOUT_S) as client:
        return client.account(f"slurm:{number}")


@slurm.command()
@click.argument("job", envvar="SLURM_JOB_ID", type=click.IntRange(0))
@socket_option
@json_option
def summary(job: int, socket: str | None, as_json: bool) -> None:
    """Print what a running or recent job lost on this node. It names no other job or user."""
    answer = _fetch_account(str(job), socket)
    click.echo(to_json(answer) if as_json else summary_text(answer, str(job)).rstrip())


def _switch_user(uid: int, gid: int) -> str | None:
    """Becomes the user for good, so that no link or folder of theirs can misdirect root. Returns their home."""
    user = None
    with suppress(KeyError):
        user = pwd.getpwuid(uid)
    if os.geteuid() != uid:
        try:
            os.setgroups(os.getgrouplist(user.pw_name, gid) if user else [gid])
            os.setresgid(gid, gid, gid)
            os.setresuid(uid, uid, uid)
        except OSError as error:
            raise StallwatchError(f"cannot act as user {uid}: {reason(error)}") from None
    return user.pw_dir if user else None


def _write_files(folder: Path, files: Sequence[tuple[str, bytes]]) -> None:
    """Writes the files into a folder that must be the current user's own, and follows no symbolic link."""
    with suppress(FileExistsError):
        folder.mkdir(0o700)
    opened = os.open(folder, os.O_DIRECTORY | os.O_NOFOLLOW)
    if os.fstat(opened).st_uid != os.geteuid():
        raise PermissionError("it is somebody else's")
    for name, data in files:
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW | os.O_NONBLOCK
        with open(os.open(name, flags, 0o600, dir_fd=opened), "wb") as file:
            file.write(data)


@slurm.command()
@click.option(
    "--job",
    envvar="SLURM_JOB_ID",
    type=click.IntRange(0),
    required=True,
    help="The job's number; by default SLURM_JOB_ID.",
)
@click.option(
    "--uid",
    envvar="SLURM_JOB_UID",
    type=click.IntRange(0),
    required=True,
    help="Its owner's user id; by default SLURM_JOB_UID.",
)
@click.option(
    "--gid",
    envvar="SLURM_JOB_GID",
    type=click.IntRange(0),
    required=True,
    help="Its owner's group id; by default SLURM_JOB_GID.",
)
@click.option(
    "--dir",
    "folder",
    metavar="DIR",
    envvar="STALLWATCH_SUMMARY_DIR",
    type=FILE,
    help="Write the summary under this folder if possible.",
)
@socket_option
def epilog(job: int, uid: int, gid: int, folder: Path | None, socket: str | None) -> None:
    """Leave the summary in stallwatch-JOB/, in the job's working folder or else its owner's home.

    Give Slurm deploy/slurm/epilog, which calls this and never fails.
    """
    answer = _fetch_account(str(job), socket)
    node = os.path.basename(os.environ.get("SLURMD_NODENAME") or answer.host)
    answer = replace(answer, host=node)
    files = [
        (f"{node}.txt", summary_text(answer, str(job)).encode()),
        (f"{node}.json", f"{to_json(answer)}\n".encode()),
    ]
    places = [Path(one) for one in (folder, os.environ.get("SLURM_JOB_WORK_DIR"), _switch_user(uid, gid)) if one]
    failures = []
    for target in (place / f"stallwatch-{job}" for place in places):
        try:
            return _write_files(target, files)
        except OSError as error:
            failures.append(f"{target}: {reason(error)}")
    raise StallwatchError(f"cannot leave the summary of job {job}: {'; '.join(failures) or 'give --dir'}")
