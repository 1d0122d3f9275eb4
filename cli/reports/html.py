"""Fills the HTML templates. A page holds all that it needs, and its content security policy lets it load nothing."""

import base64
import hashlib
from collections.abc import Sequence
from importlib import resources

import jinja2
from markupsafe import Markup

from stallwatch.cli import render, stack_text, step_text
from stallwatch.cli.flames import svg
from stallwatch.cli.flames.difference import difference_graph
from stallwatch.cli.reports import changes, fleet
from stallwatch.cli.reports.cover import NO_COVER, Cover
from stallwatch.cli.reports.incident import OVERVIEW_COLUMNS, Incident
from stallwatch.cli.reports.steps import HOST_TIME
from stallwatch.cli.reports.timeline import Track
from stallwatch.daemon.history.excerpt import Excerpt
from stallwatch.schema.differences import Difference
from stallwatch.schema.fleets import Fleet
from stallwatch.text import percent, printable, step_time
from stallwatch.util import request_text
from stallwatch.version import VERSION

MAX_IN_FULL, MAX_BARS, MAX_LISTED = 8, 12, 300


def _read_resource(name: str) -> str:
    return resources.files("stallwatch.cli.reports").joinpath(name).read_text(encoding="utf-8")


def _as_text(value: object) -> object:
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _with_commands(text: str) -> Markup:
    """Escapes the text, and turns what stands in backquotes into `<code>`."""
    parts = printable(text).split("`")
    return Markup("").join(Markup("<code>{}</code>").format(p) if index % 2 else p for index, p in enumerate(parts))


def _outline(track: Track, *, filled: bool) -> str:
    """Returns a track as an SVG path in a box of 1000 by 100: its line, or with `filled` the area under it."""
    parts, full = [], track.full
    for run in track.points:
        points = [f"{1000 * x:.1f} {98 - 94 * min(1.0, value / full):.1f}" for x, value in run]
        left, right = 1000 * run[0][0], 1000 * run[-1][0]
        parts.append(f"M{left:.1f} 100L{'L'.join(points)}L{right:.1f} 100Z" if filled else f"M{'L'.join(points)}h0.5")
    return "".join(parts)


def _render_page(template: str, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_read_resource),
        autoescape=True,
        finalize=_as_text,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"commands": _with_commands, "percent": percent, "outline": _outline}
    environment.filters["step_time"] = step_time
    environment.filters["svg"] = lambda graph: Markup(svg.inline(graph))
    script = svg.script()
    return environment.get_template(template).render(
        style=Markup(_read_resource("page.css") + svg.STYLE),
        script=Markup(script),
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        version=VERSION,
        render=render,
        request_text=request_text,
        stack_text=stack_text,
        step_text=step_text,
        host_time=HOST_TIME,
        max_in_full=MAX_IN_FULL,
        max_listed=MAX_LISTED,
        max_bars=MAX_BARS,
        overview_columns=OVERVIEW_COLUMNS,
        flame_reading=svg.READING,
        **values,
    )


def incident_page(incident: Incident, cover: Cover = NO_COVER) -> str:
    return _render_page("incident.html", incident=incident, answer=incident.answer, cover=cover)


def fleet_page(found: Fleet, incidents: Sequence[Incident], cover: Cover = NO_COVER) -> str:
    return _render_page("fleet.html", fleet=found, incidents=incidents, wording=fleet, cover=cover)


def changes_page(compared: Difference, a: Excerpt, b: Excerpt) -> str:
    watched_s, pairs = (a.watched_s, b.watched_s), {}
    if a.on_cpu and b.on_cpu:
        pairs["On a CPU"] = (a.on_cpu, b.on_cpu)
    if a.off_cpu and b.off_cpu and any(waits := changes.changed_waits(a.off_cpu, b.off_cpu, watched_s)):
        pairs["Off the CPU: the waits that changed"] = waits
    graphs = {title: difference_graph(*pair, watched_s) for title, pair in pairs.items()}
    return _render_page("changes.html", difference=compared, changes=changes, graphs=graphs)
