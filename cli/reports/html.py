"""Fills the templates. A page holds all that it needs, and its policy lets it load nothing."""

import base64
import hashlib
from collections.abc import Sequence
from importlib import resources

import jinja2
from markupsafe import Markup

from stallwatch.cli import render
from stallwatch.cli.flames import svg
from stallwatch.cli.flames.difference import difference
from stallwatch.cli.reports import changes, fleet
from stallwatch.cli.reports.incident import Incident
from stallwatch.cli.reports.timeline import Track
from stallwatch.daemon.history.excerpt import Excerpt
from stallwatch.schema.differences import Difference
from stallwatch.schema.fleets import Fleet
from stallwatch.text import percent, printable
from stallwatch.version import VERSION

MOST_IN_FULL, MOST_LISTED = 30, 300


def _source(name: str) -> str:
    return resources.files("stallwatch.cli.reports").joinpath(name).read_text(encoding="utf-8")


def _as_text(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _with_commands(text: str) -> Markup:
    parts = printable(text).split("`")
    return Markup("").join(Markup("<code>{}</code>").format(p) if index % 2 else p for index, p in enumerate(parts))


def _outline(track: Track, *, filled: bool) -> str:
    """An SVG path in a box of 1000 by 100."""
    parts = []
    for run in track.points:
        points = [f"{1000 * x:.1f} {98 - 94 * min(1.0, value / track.full):.0f}" for x, value in run]
        left, right = 1000 * run[0][0], 1000 * run[-1][0]
        parts.append(f"M{left:.1f} 100L{'L'.join(points)}L{right:.1f} 100Z" if filled else f"M{'L'.join(points)}h0.5")
    return "".join(parts)


def _page(template: str, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_source),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"commands": _with_commands, "percent": percent, "outline": _outline}
    environment.filters["svg"] = lambda graph: Markup(svg.inline(graph))
    script = svg.script()
    return environment.get_template(template).render(
        style=Markup(_source("page.css") + svg.STYLE),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        version=VERSION,
        render=render,
        most_in_full=MOST_IN_FULL,
        most_listed=MOST_LISTED,
        **values,
    )


def incident_page(incident: Incident) -> str:
    return _page("incident.html", incident=incident, answer=incident.answer)


def fleet_page(found: Fleet, incidents: Sequence[Incident]) -> str:
    return _page("fleet.html", fleet=found, incidents=incidents, words=fleet)


def changes_page(compared: Difference, a: Excerpt, b: Excerpt) -> str:
    pairs = {"On a CPU": (a.on_cpu, b.on_cpu), "Off the CPU: where the jobs waited": (a.off_cpu, b.off_cpu)}
    graphs = {
        title: difference(before, after, (a.watched_s, b.watched_s))
        for title, (before, after) in pairs.items()
        if before and after
    }
    return _page("changes.html", difference=compared, changes=changes, graphs=graphs)
