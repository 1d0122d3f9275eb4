"""Implements `stallwatch explain`, which shows a case's page or lists the cases."""

import click

from stallwatch.cli.options import complete_case, json_option, known_case
from stallwatch.cli.render import paragraph, to_json


@click.command()
@click.argument("case", required=False, shell_complete=complete_case)
@json_option
def explain(case: str | None, as_json: bool) -> None:
    """Describe one kind of fault (a case), or list them all."""
    from stallwatch.analyzers.registry import CASES
    from stallwatch.cli.pages import page_json, sections

    if case is None:
        listing = "\n".join(f"{name:<{2 + max(map(len, CASES))}}{entry.page.title}" for name, entry in CASES.items())
        click.echo(to_json({"cases": list(map(page_json, CASES.values()))}) if as_json else listing)
        return
    found = CASES[known_case(case)]
    if as_json:
        click.echo(to_json(page_json(found)))
        return
    click.secho(f"{case}: {found.page.title}", bold=True)
    for label, text in sections(found):
        click.echo("\n" + paragraph(label, text, 12))
