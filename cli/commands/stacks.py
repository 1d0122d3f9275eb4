"""Implements `stallwatch stacks`, which prints the stacks of a job's ranks now, with equal ranks merged."""

import shlex

import click
import msgspec
from msgspec.structs import replace

from stallwatch.cli.connect import open_daemon
from stallwatch.cli.nodes.options import DEFAULT_TIMEOUT_S, RemoteOptions, remote_options
from stallwatch.cli.options import Scope, json_option, scope_options
from stallwatch.cli.render import to_json
from stallwatch.cli.stack_text import stacks_text
from stallwatch.errors import StallwatchError
from stallwatch.schema.stacks import JobStacks, Stacks
from stallwatch.text import some_of
from stallwatch.util.stacks import merge_groups

# A daemon that this command runs itself has this long to find the jobs.
LOOK_S = 1.5


def _of_this_node(scope: Scope, wanted: str | None) -> Stacks:
    with open_daemon(scope, look_s=LOOK_S) as daemon:
        jobs = daemon.client.stacks(wanted)
    if not jobs:
        hint = "; name one with --pid or --cgroup"
        raise StallwatchError(f"no job {wanted} is running" if wanted else f"no job is running{hint}")
    return Stacks(jobs=jobs)


def _of_nodes(remote: RemoteOptions, wanted: str | None) -> Stacks:
    """Merges the nodes' jobs: all into one if one was asked for, and else those with the same name."""
    from stallwatch.cli.nodes.ssh import run_on_nodes

    def decode(output: bytes) -> Stacks:
        return msgspec.json.decode(output[output.find(b"{") :], type=Stacks)

    command = f"{remote.command} stacks --json {shlex.quote(f'--job={wanted}') if wanted else ''}"
    timeout_s = remote.timeout_s or DEFAULT_TIMEOUT_S
    replies, failed = run_on_nodes(remote.nodes or "", command, decode, timeout_s, remote.fanout, remote.ssh_options)
    if not replies:
        raise StallwatchError(f"no node has answered; {some_of((f'{node}: {why}' for node, why in failed), 3)}")
    alike: dict[str, list[JobStacks]] = {}
    for node, reply in replies.items():
        for job in reply.jobs:
            groups = tuple(replace(group, hosts=(node,)) for group in job.groups)
            key = wanted or (job.id if job.id.startswith("slurm:") else job.name)
            alike.setdefault(key, []).append(replace(job, groups=groups))
            failed += [(node, job.reason)] if job.reason else []
    merged = (
        replace(jobs[0], groups=merge_groups(group for job in jobs for group in job.groups), reason=None)
        for jobs in alike.values()
    )
    return Stacks(jobs=tuple(merged), unanswered=dict(sorted(failed)))


@click.command()
@click.option("--job", metavar="ID", help="Only this job: 8812, a program, or the start of its pods' names.")
@remote_options
@scope_options
@json_option
def stacks(job: str | None, remote: RemoteOptions, scope: Scope, as_json: bool) -> int:
    """Print the stacks of a job's ranks now, with equal ranks merged.

    The odd ranks come first, and in each thread the innermost frame. The job is neither stopped nor signalled. Exits
    with 5 if some stacks could not be read.
    """
    if remote.nodes and (scope.pids or scope.cgroups or scope.socket or scope.config):
        raise click.UsageError("with -w, only --job can choose")
    found = _of_nodes(remote, job) if remote.nodes else _of_this_node(scope, job)
    click.echo(to_json(found) if as_json else stacks_text(found))
    return 5 if found.unanswered or any(one.reason for one in found.jobs) else 0
