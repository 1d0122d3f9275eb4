"""Implements `stallwatch place`, which ranks nodes by how well the next job would fit on them."""

import time
from collections.abc import Callable, Iterator

import click

from stallwatch.cli.nodes.options import RemoteOptions, remote_options
from stallwatch.cli.options import NAME, Command, duration_option, json_option, range_options
from stallwatch.cli.progress_bar import progress, reading
from stallwatch.cli.render import labelled, paragraph, table, to_json
from stallwatch.cli.stderr import warn
from stallwatch.errors import StallwatchError
from stallwatch.schema.fleets import remarks_of
from stallwatch.schema.placements import Placement
from stallwatch.schema.resources import UNITS, Amounts, amount_text, parse_amounts
from stallwatch.schema.verdicts import unix_time
from stallwatch.text import duration as duration_text
from stallwatch.text import some_of
from stallwatch.util.times import Range

MAX_LISTED = 12
FRESH_S = 900.0


def _parse_amounts(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> list[Amounts]:
    """Parses each `--future` by itself, and merges the repeats of any other flag into one."""
    try:
        return list(map(parse_amounts, values if param.name == "futures" or not values else [",".join(values)]))
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _amounts_option(*names: str, help: str) -> Callable[[Command], Command]:
    return click.option(*names, metavar="AMOUNTS", multiple=True, callback=_parse_amounts, help=help)


def _recorded_need(path: str, wanted: str | None) -> Amounts:
    """Returns the resources that a job used, from the recording or answer that `--like` names."""
    from stallwatch.analyzers.cluster.placement import need_of
    from stallwatch.analyzers.cluster.stragglers import find_job
    from stallwatch.cli.nodes.files import read_named_node

    with reading(path):
        answer = read_named_node(path)
    jobs = [job for job in answer.signals.jobs or () if job.usage]
    job = find_job(answer, wanted) if wanted else jobs[0] if len(jobs) == 1 else None
    if not job or not job.usage:
        choices = f"; choose with --job from {some_of((one.id for one in jobs), 8)}" if jobs else ""
        shown = f"no job {wanted}" if wanted else f"{len(jobs)} jobs"
        raise StallwatchError(f"{path} shows what {shown} took{choices}")
    return need_of(job)


def _text_blocks(found: Placement, wanted: int) -> Iterator[str]:
    """Yields the paragraphs of the text output. An empty one is to be left out."""
    yield click.style(paragraph("", f"{found.summary}.", 0), bold=True)
    if shown := found.ranking[: max(wanted, MAX_LISTED)]:
        names = [name for name in UNITS if any(one.left.get(name) or found.need.get(name) for one in shown)]
        rows = (
            (one.node, *(amount_text(name, one.left[name]) if name in one.left else "-" for name in names), one.reason)
            for one in shown
        )
        rest = len(found.ranking) - len(shown)
        more = f"\nand {rest} more" if rest else ""
        yield "What each would have left, the best first:\n" + table(("node", *names, "why"), rows) + more
    by_dimension: dict[str | None, list[tuple[str, str]]] = {}
    for one in found.refused:
        by_dimension.setdefault(one.dimension, []).append((one.node, one.reason))
    for name, pairs in by_dimension.items():
        if len({why for _, why in pairs}) > 4:  # too many different reasons to list
            pairs[:] = [(node, f"short of {name}" if name else "a fault warrants a drain") for node, _ in pairs]
    refusals = [remark for pairs in by_dimension.values() for remark in remarks_of(pairs)]
    lines = {
        "Refused": [f"{one.nodeset}: {one.reason}" for one in refusals],
        "Unknown": [f"{one.nodeset}: {one.reason}" for one in found.unanswered],
        "Remarks": [f"{one.nodeset}: {one.reason}" for one in found.remarks],
    }
    if stranded := found.stranded_gpus:
        lines["Stranded"] = [f"{stranded:.1f} free GPUs of these nodes, which future jobs cannot use as it is"]
    yield labelled(lines, 10)
    yield f"sbatch --nodes={wanted} --nodelist={found.nodelist}" if found.nodelist else ""


@click.command()
@click.argument("paths", metavar="[PATH]...", nargs=-1, type=NAME)
@remote_options
@_amounts_option(
    "--need",
    "needs",
    help="What the job needs on each node, as in"
    " gpus=4,cpu=32,ram=256GiB,hbm=300GiB,net=200Gb/s,storage=2GB/s,io_cpu=4; or sm=0.5.",
)
@click.option(
    "--like",
    metavar="FILE",
    type=NAME,
    help="Take the needs from a job's recording or answer. --need overrides them.",
)
@click.option("--job", metavar="ID", help="The job in that file, if it has several.")
@click.option(
    "-N", "--nodes", "wanted", metavar="N", type=click.IntRange(1), default=1, help="How many nodes the job needs."
)
@_amounts_option("--future", "futures", help="A kind of job to leave room for. May repeat.")
@_amounts_option(
    "--capacity", "capacities", help="The capacity of nodes that do not know their own, as in storage=6GB/s."
)
@click.option("--list", "only_list", is_flag=True, help="Print only the node list, for sbatch --nodelist.")
@duration_option("--duration", help="With -w, have each node watch for this long.")
@range_options
@json_option
def place(
    paths: tuple[str, ...],
    remote: RemoteOptions,
    needs: list[Amounts],
    like: str | None,
    job: str | None,
    wanted: int,
    futures: list[Amounts],
    capacities: list[Amounts],
    only_list: bool,
    duration: float | None,
    within: Range,
    as_json: bool,
) -> int:
    """Tell which nodes should take the next job.

    A PATH is a recording, the output of `check --json`, or a folder of them. Exits with 3 if too few nodes fit.
    """
    from stallwatch.analyzers.cluster import placement

    if not (needs or like) or (job and not like):
        raise click.UsageError("say what the job needs, with --need or --like; --job goes with --like")
    if capacities and capacities[0].keys() - {"storage", "net", "io_cpu"}:
        raise click.UsageError("--capacity takes storage, net and io_cpu; the nodes count the rest")
    need = (_recorded_need(like, job) if like else {}) | (needs[0] if needs else {})
    nodes = remote.collect_answers(paths, within, duration)[0]
    with progress("Ranking the nodes,"):
        found = placement.place(nodes, need, wanted, futures, capacities[0] if capacities else {})
    if found.time and (age_s := time.time() - unix_time(found.time)) > FRESH_S:
        warn(f"the nodes' answers are {duration_text(age_s)} old")
    if as_json:
        click.echo(to_json(found))
    elif only_list:
        click.echo(found.nodelist or f"stallwatch: {found.summary}", err=not found.nodelist)
    else:
        click.echo("\n\n".join(filter(None, _text_blocks(found, wanted))))
    return 0 if found.nodelist else 3
