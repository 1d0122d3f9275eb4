"""Implements `stallwatch silence`, which adds, lists and removes the daemon's silences."""

import click

from stallwatch import wire
from stallwatch.cli.options import complete_case, duration_option, json_option, known_case, socket_option
from stallwatch.cli.render import to_json
from stallwatch.cli.stderr import warn
from stallwatch.client import Client
from stallwatch.schema.verdicts import Silence
from stallwatch.text import printable


@click.command()
@click.argument("case_argument", metavar="[CASE]", required=False, shell_complete=complete_case)
@click.option("--case", metavar="CASE", shell_complete=complete_case, help="The same as the CASE argument.")
@click.option("--subject", help="Only verdicts on this subject, such as md0.")
@click.option("--job", help="Only verdicts on this job, such as slurm:8812.")
@click.option("--reason", help="Why the verdict is silenced.")
@duration_option("--for", "duration", help="How long, such as 2h or 7d.")
@click.option("--list", "listing", is_flag=True, help="List the silences, as with no arguments.")
@click.option("--remove", metavar="ID", help="End a silence.")
@socket_option
@json_option
def silence(
    case_argument: str | None,
    case: str | None,
    subject: str | None,
    job: str | None,
    reason: str | None,
    duration: float | None,
    listing: bool,
    remove: str | None,
    socket: str | None,
    as_json: bool,
) -> None:
    """Stop a known verdict from raising alerts for a time.

    A silenced verdict is still shown, but does not change the exit status. It takes root and a running daemon.
    """
    if case and case_argument and case != case_argument:
        raise click.UsageError("give one case")
    case = case or case_argument
    adding = any((case, subject, job, reason, duration))
    if adding + listing + bool(remove) > 1:
        raise click.UsageError("add, list or remove: one at a time")
    if adding and not ((case or subject or job) and reason and duration):
        raise click.UsageError("a silence needs a case, --subject or --job, with --reason and --for")
    if case:
        known_case(case)
    with Client(socket or wire.DEFAULT_SOCKET) as client:
        if reason and duration:
            added = client.silence(reason=reason, duration_s=duration, case=case, subject=subject, job=job)
            if error := client.status().store_error:
                warn(f"a restart of the daemon may end this silence, since its state folder cannot be written: {error}")
            click.echo(to_json(added) if as_json else _silence_line(added))
            return
        if remove:
            client.unsilence(remove)
        silences = client.silences()
        click.echo(
            to_json({"silences": silences}) if as_json else "\n".join(map(_silence_line, silences)) or "No silences."
        )


def _silence_line(entry: Silence) -> str:
    fields = {"case": entry.case, "subject": entry.subject, "job": entry.job}
    matches = ", ".join(f"{name} {value}" for name, value in fields.items() if value)
    return printable(f"{entry.id}  {matches}  until {entry.until}  {entry.reason}")
