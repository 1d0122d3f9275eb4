"""`stallwatch slurm`."""

import os
import pwd
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import click
from msgspec.structs import replace

from stallwatch import wire
from stallwatch.cli.options import FILE, json_option, socket_option
from stallwatch.cli.render import explained_lines, job_lines, labelled, paragraph, to_json
from stallwatch.client import Client
from stallwatch.errors import StallwatchError, reason
from stallwatch.schema.verdicts import Answer, Verdict
from stallwatch.text import duration, figure, percent, printable

ASK_S = 1.2


@click.group()
def slurm() -> None:
    """Tell a Slurm job's owner what it lost."""


def _cause(verdict: Verdict) -> str:
    unpriced = "advice" if verdict.kind == "note" else "cost not measured"
    cost = f"{figure(verdict.lost.seconds)} s lost" if verdict.lost else unpriced
    rows = (paragraph("  what", verdict.summary), paragraph("  next", verdict.remedy))
    return "\n".join((f"{verdict.kind.upper()} {verdict.case}  {cost}, owner: {verdict.owner}", *rows))


def summary_text(answer: Answer, number: str) -> str:
    jobs = answer.signals.jobs or ()
    watched_s, lost_s = sum(job.watched_s for job in jobs), sum(job.lost_s for job in jobs)
    lost = f"lost {duration(lost_s)} ({percent(lost_s / watched_s)})" if lost_s else "had no stall"
    head = f"Job {number} on {printable(answer.host)} {lost} in the {duration(watched_s)} that stallwatch watched it."
    unseen = ", ".join(one.case for one in answer.unjudged)
    rest = labelled({"Time": job_lines(jobs), "Symptoms": explained_lines(answer), "Unseen": [unseen]})
    return "\n\n".join(filter(None, (head, *map(_cause, answer.verdicts), rest))) + "\n"


def _account(number: str, socket: str | None) -> Answer:
    with Client(socket or wire.DEFAULT_SOCKET, timeout_s=ASK_S) as client:
        return client.account(f"slurm:{number}")


@slurm.command()
@click.argument("job", envvar="SLURM_JOB_ID", type=click.IntRange(0))
@socket_option
@json_option
def summary(job: int, socket: str | None, as_json: bool) -> None:
    """Print what a running or lately ended job lost on this node, in words that name nobody else."""
    answer = _account(str(job), socket)
    click.echo(to_json(answer) if as_json else summary_text(answer, str(job)).rstrip())


def _become(uid: int, gid: int) -> str | None:
    """For good, so that no link or folder of the user's can lead root anywhere. Returns their home."""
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


def _leave(folder: Path, files: Sequence[tuple[str, bytes]]) -> None:
    with suppress(FileExistsError):
        folder.mkdir(0o700)
    opened = os.open(folder, os.O_DIRECTORY | os.O_NOFOLLOW)
    if os.fstat(opened).st_uid != os.geteuid():
        raise PermissionError("it is somebody else's")
    for name, data in files:
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW | os.O_NONBLOCK
        with open(os.open(name, flags, 0o600, dir_fd=opened), "wb") as file:
            file.write(data)


def _failures(places: Sequence[Path], name: str, files: Sequence[tuple[str, bytes]]) -> Iterator[str]:
    """Of the places before the first that takes the files."""
    for place in places:
        try:
            return _leave(place / name, files)
        except OSError as error:
            yield f"{place / name}: {reason(error)}"


@slurm.command()
@click.option("--job", envvar="SLURM_JOB_ID", type=click.IntRange(0), required=True, help="Or SLURM_JOB_ID.")
@click.option("--uid", envvar="SLURM_JOB_UID", type=click.IntRange(0), required=True, help="Or SLURM_JOB_UID.")
@click.option("--gid", envvar="SLURM_JOB_GID", type=click.IntRange(0), required=True, help="Or SLURM_JOB_GID.")
@click.option("--dir", "folder", metavar="DIR", envvar="STALLWATCH_SUMMARY_DIR", type=FILE, help="Try this first.")
@socket_option
def epilog(job: int, uid: int, gid: int, folder: Path | None, socket: str | None) -> None:
    """Leave the summary in stallwatch-JOB/, in the job's working folder or else its owner's home.

    Give Slurm deploy/slurm/epilog, which calls this and never fails.
    """
    answer = _account(str(job), socket)
    node = os.path.basename(os.environ.get("SLURMD_NODENAME") or answer.host)
    answer = replace(answer, host=node)
    files = [
        (f"{node}.txt", summary_text(answer, str(job)).encode()),
        (f"{node}.json", f"{to_json(answer)}\n".encode()),
    ]
    places = [Path(one) for one in (folder, os.environ.get("SLURM_JOB_WORK_DIR"), _become(uid, gid)) if one]
    if len(failures := list(_failures(places, f"stallwatch-{job}", files))) == len(places):
        raise StallwatchError(f"cannot leave the summary of job {job}: {'; '.join(failures) or 'give --dir'}")
