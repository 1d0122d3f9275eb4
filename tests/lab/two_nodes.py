"""Splits a real job that hangs over two daemons, each under a host name of its own, and asks both over ssh."""

import os
import random
import subprocess
import tempfile
from pathlib import Path

from lab.failures import HANG, SCRIPT
from stallwatch import Client
from support.command import STALLWATCH, answer, wait_for
from support.launchers import BIN, ENVIRONMENT, OWN_NETWORK, require_frameworks
from support.services import sshd
from support.stage import Stage
from support.training import Panel

NODES = ("gpu1", "gpu2")


def _start_node(stage, network, index, victim):
    """Starts a node's two ranks and its daemon, which is told of no others. Returns the daemon's socket."""
    cgroup, socket = stage.cgroup("io"), stage.public / f"{NODES[index]}.sock"
    enter = "sh", "-c", f'echo $$ > {cgroup.folder}/cgroup.procs; exec "$@"', "sh", "nsenter", "-n", "-t", network.pid
    place = "--nnodes=2", f"--node-rank={index}", "--nproc-per-node=2", "--master-addr=127.0.0.1"
    script = SCRIPT, stage.panel_path, "play=deadlock", f"rank={victim}"
    launcher = stage.start(
        *enter, BIN / "torchrun", *place, *script, env=os.environ | ENVIRONMENT, stderr=subprocess.DEVNULL
    )
    stage.callback(cgroup.kill)
    named = "unshare", "--uts", "sh", "-c", f'hostname {NODES[index]} && exec "$@"', "sh"
    stage.daemon("--socket", socket, "--state-dir", stage.folder / NODES[index], "--pid", launcher.pid, prefix=named)
    return socket


def _hangs(socket):
    with Client(socket) as client:
        return [verdict.ranks for verdict in client.check().verdicts if verdict.case == HANG]


def check(seed):
    victim = random.Random(seed).randrange(4)
    guilty, other = NODES[victim // 2], NODES[1 - victim // 2]
    require_frameworks()
    with tempfile.TemporaryDirectory(prefix="stallwatch-lab-") as folder, Stage(Path(folder)) as stage:
        network = stage.start(*OWN_NETWORK, "sh", "-c", "echo; exec sleep 3600", stdout=subprocess.PIPE)
        network.stdout.readline()
        panel = Panel.open(stage.panel_path)
        sockets = {node: _start_node(stage, network, index, victim) for index, node in enumerate(NODES)}
        wait_for(lambda: panel.steps > 60)
        Path(f"{stage.panel_path}.go").touch()
        wait_for(lambda: all(map(_hangs, sockets.values())), pause_s=1)
        assert {node: _hangs(socket) for node, socket in sockets.items()} == {guilty: [(victim,)], other: [()]}

        hosts = {node: f'STALLWATCH_SOCKET={socket} sh -c "$SSH_ORIGINAL_COMMAND"' for node, socket in sockets.items()}
        ask = "--job", SCRIPT.name, "--ssh-options", sshd(stage, hosts), "--command", STALLWATCH
        failure = answer("fleet", "-w", "gpu[1-2]", "--duration", 1, *ask)["job"]["failure"]
        assert (failure["ranks"], failure["hosts"]) == ([victim], [guilty]), failure
        groups = answer("stacks", "-w", "gpu[1-2]", *ask)["jobs"][0]["groups"]
        assert [(one["ranks"], one["hosts"]) for one in groups][:1] == [([victim], [guilty])] and len(groups) == 2, (
            groups
        )
        silent = answer("fleet", "-w", f"{other},gpu3", "--duration", 1, *ask)["job"]["failure"]
        assert silent["hosts"] == ["gpu3"] and victim in silent["ranks"], silent
        return failure["summary"]
