"""The real Prometheus, sshd, Slurm and Kubernetes API, each on loopback or in a network namespace of its own."""

import json
import os
import pwd
import re
import shutil
import socket
import subprocess
import urllib.parse
import urllib.request
from contextlib import suppress

from support.command import PROJECT, wait_for

DEPLOY = PROJECT / "deploy"
KUBERNETES = PROJECT / ".lab/kubernetes/bin"
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def fetch(url):
    with _DIRECT.open(url, timeout=30) as reply:
        return reply.read().decode()


def _serve(stage, name, *command, **options):
    log = stage.folder / f"{name}.log"
    with log.open("w") as file:
        stage.start(*command, stdout=file, stderr=file, **options)
    return log


def alertmanager(stage, url_file):
    """Starts Alertmanager with the shipped config, which is changed only to wait less. Returns its address."""
    address, config = f"127.0.0.1:{free_port()}", stage.folder / "alertmanager.yml"
    shipped = (DEPLOY / "prometheus/alertmanager.yml").read_text()
    config.write_text(shipped.replace("/etc/prometheus/stallwatch-webhook", str(url_file)).replace(": 30s", ": 0s"))
    flags = (f"--config.file={config}", f"--storage.path={stage.folder}/alerts", f"--web.listen-address={address}")
    log = _serve(stage, "alertmanager", "prometheus-alertmanager", *flags, "--cluster.listen-address=")
    wait_for(lambda: "Listening" in log.read_text(), log.read_text)
    return address


class Prometheus:
    """Scrapes the targets, with the shipped alerts. Given an Alertmanager, the alerts fire after seconds."""

    def __init__(self, stage, *targets, alertmanager=None):
        self.address, config = f"127.0.0.1:{free_port()}", stage.folder / "prometheus.yml"
        rules, shipped = stage.folder / "alerts.yml", (DEPLOY / "prometheus/alerts.yml").read_text()
        rules.write_text(re.sub(r"for: \d+m", "for: 0s", shipped).replace("[5m]", "[5s]") if alertmanager else shipped)
        settings = {
            "global": {"scrape_interval": "500ms", "evaluation_interval": "1s"},
            "rule_files": [str(rules)],
            "scrape_configs": [{"job_name": "gpus", "static_configs": [{"targets": targets}]}],
        }
        if alertmanager:
            settings["alerting"] = {"alertmanagers": [{"static_configs": [{"targets": [alertmanager]}]}]}
        config.write_text(json.dumps(settings))
        flags = (
            f"--config.file={config}",
            f"--storage.tsdb.path={stage.folder}/tsdb",
            f"--web.listen-address={self.address}",
        )
        self.log = _serve(stage, "prometheus", "prometheus", *flags)
        wait_for(lambda: "ready to receive" in self.log.read_text(), self.log.read_text)

    def query(self, expression):
        return json.loads(fetch(f"http://{self.address}/api/v1/query?{urllib.parse.urlencode({'query': expression})}"))[
            "data"
        ]["result"]


def sshd(stage, commands):
    """Each name is a host on a port of its own, which runs its command in place of what is asked; None runs that.

    Returns the options for ssh. Any other host is a closed port.
    """
    folder, ports = stage.public, {name: free_port() for name in commands}
    for key in ("host", "user"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True)
    server = [
        f"HostKey {folder}/host",
        f"AuthorizedKeysFile {folder}/user.pub",
        "StrictModes no",
        "UsePAM no",
        "PidFile none",
    ]
    server += [f"ListenAddress 127.0.0.1:{port}" for port in ports.values()]
    server += [
        f"Match LocalPort {ports[name]}\nForceCommand {command}" for name, command in commands.items() if command
    ]
    (folder / "sshd_config").write_text("\n".join(server) + "\n")
    (closed := stage.enter_context(socket.socket())).bind(("127.0.0.1", 0))
    client = [f"Host {name}\nPort {port}" for name, port in ports.items()]
    client += [f"Host *\nHostName 127.0.0.1\nPort {closed.getsockname()[1]}\nIdentityFile {folder}/user"]
    client += [
        "StrictHostKeyChecking no\nUserKnownHostsFile /dev/null\nLogLevel ERROR\nKexAlgorithms curve25519-sha256"
    ]
    (folder / "ssh_config").write_text("\n".join(client) + "\n")
    # It insists on /run/sshd, which it gets in a mount namespace of its own.
    run = "mount -t tmpfs -o mode=755 none /run && mkdir /run/sshd"
    start = f"{run} && exec {shutil.which('sshd')} -De -f {folder}/sshd_config"
    log = _serve(stage, "sshd", "unshare", "--mount", "sh", "-c", start)
    wait_for(lambda: log.read_text().count("listening") == len(ports), log.read_text)
    return f"-F {folder}/ssh_config"


class Slurm:
    """One node, n1. Its epilog and health check are the shipped ones, with `settings` as their /etc/default file."""

    def __init__(self, stage, cpus=1):
        folder = self.folder = stage.public / "slurm"
        folder.mkdir()
        self.settings, self.calls = folder / "settings", folder / "calls"
        self.calls.touch()
        for name in ("epilog", "health-check"):
            call = f"SLURM_CONF={folder}/slurm.conf STALLWATCH_SETTINGS={self.settings} {DEPLOY}/slurm/{name}"
            (folder / name).write_text(f"#!/bin/sh\n{call}\nstatus=$?\necho {name} >>{self.calls}\nexit $status\n")
            (folder / name).chmod(0o755)
        (folder / "key").touch(0o600)
        (folder / "key").write_bytes(os.urandom(64))
        (folder / "slurm.conf").write_text(
            f"ClusterName=test\nSlurmctldHost=localhost(127.0.0.1)\nSlurmUser=root\nAuthInfo=socket={folder}/munge\n"
            f"StateSaveLocation={folder}/state\nSlurmdSpoolDir={folder}/spool\nMailProg=/bin/true\n"
            f"SlurmctldPidFile={folder}/slurmctld.pid\nSlurmdPidFile={folder}/slurmd.pid\n"
            "ProctrackType=proctrack/linuxproc\nTaskPlugin=task/none\nMpiDefault=none\nReturnToService=2\n"
            "SchedulerParameters=batch_sched_delay=0,sched_interval=1\nSlurmdParameters=config_overrides\n"
            f"Epilog={folder}/epilog\nHealthCheckProgram={folder}/health-check\nHealthCheckInterval=1\n"
            f"NodeName=n1 NodeAddr=127.0.0.1 NodeHostname=localhost CPUs={cpus}\n"
            "PartitionName=all Nodes=n1 Default=YES\n"
        )
        # Slurm listens on every address, and resolves none while there is only 127.0.0.1.
        setup = (
            "hostname localhost && ip link set lo up && ip address add 192.0.2.1/32 dev lo && echo && exec sleep inf"
        )
        holder = stage.start("unshare", "--net", "--uts", "sh", "-c", setup, stdout=subprocess.PIPE)
        with holder.stdout:
            assert holder.stdout.readline()
        self.inside = ["nsenter", f"--target={holder.pid}", "--net", "--uts", "env", f"SLURM_CONF={folder}/slurm.conf"]
        own = (
            f"--{what}={folder}/{name}"
            for what, name in (("socket", "munge"), ("key-file", "key"), ("pid-file", "m.pid"), ("seed-file", "seed"))
        )
        _serve(stage, "munged", "munged", "--foreground", "--force", *own)
        wait_for((folder / "munge").exists)
        # slurmstepd leaves slurmd's session, but not its cgroup.
        cgroup = stage.cgroup()
        stage.callback(cgroup.kill)
        enter = "sh", "-c", f'echo $$ >{cgroup.folder}/cgroup.procs && exec "$@"', "-"
        self._logs = [
            _serve(stage, name, *enter, *self.inside, name, "-D", *more)
            for name, *more in (["slurmctld"], ["slurmd", "-N", "n1"])
        ]
        wait_for(lambda: self.state()[0] == "idle", self.logs, 0.2)

    def logs(self):
        return "\n".join(log.read_text()[-3000:] for log in self._logs)

    def run(self, *command, **options):
        return subprocess.run(
            [*self.inside, *map(str, command)], capture_output=True, text=True, **options
        ).stdout.strip()

    def state(self):
        return self.run("sinfo", "--noheader", "--format=%T|%E").split("|")

    def submit(self, user, script):
        """Returns the job's number, and its working folder."""
        account, work = pwd.getpwnam(user), self.folder / f"work-{len(list(self.folder.glob('work-*')))}"
        work.mkdir()
        os.chown(work, account.pw_uid, account.pw_gid)
        as_user = ["setpriv", f"--reuid={account.pw_uid}", f"--regid={account.pw_gid}", "--clear-groups"]
        number = self.run(*as_user, "sbatch", "--parsable", "--export=PATH", f"--wrap={script}", cwd=work)
        assert number.isdecimal(), self.logs()
        return number, work


def kubectl(stage):
    """Starts an API server with no nodes, and returns a function that talks to it."""
    folder, (store, peer, port) = stage.folder, (free_port() for _ in range(3))
    etcd, peers = f"http://127.0.0.1:{store}", f"http://127.0.0.1:{peer}"
    urls = f"--listen-client-urls={etcd}", f"--advertise-client-urls={etcd}", f"--listen-peer-urls={peers}"
    plain = {"env": {"PATH": os.defpath}}  # no proxy
    _serve(stage, "etcd", KUBERNETES / "etcd", f"--data-dir={folder}/etcd", "--unsafe-no-fsync", *urls, **plain)
    subprocess.run(["ssh-keygen", "-q", "-t", "ecdsa", "-m", "PEM", "-N", "", "-f", folder / "key"], check=True)
    (folder / "tokens").write_text("token,admin,1,system:masters\n")
    flags = {
        "etcd-servers": etcd,
        "bind-address": "127.0.0.1",
        "secure-port": port,
        "cert-dir": folder / "certs",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "token-auth-file": folder / "tokens",
        "service-account-key-file": folder / "key",
        "service-account-signing-key-file": folder / "key",
        "service-account-issuer": "https://localhost",
        "service-cluster-ip-range": "10.0.0.0/24",
    }
    log = _serve(
        stage, "api", KUBERNETES / "kube-apiserver", *(f"--{name}={value}" for name, value in flags.items()), **plain
    )

    def call(*arguments, **options):
        reach = (
            f"--server=https://127.0.0.1:{port}",
            "--token=token",
            f"--certificate-authority={folder}/certs/apiserver.crt",
        )
        command = [KUBERNETES / "kubectl", *reach, f"--cache-dir={folder}/cache", *arguments]
        return subprocess.run(command, capture_output=True, text=True, **plain, **options)

    wait_for(lambda: call("get", "--raw=/readyz").stdout == "ok", lambda: log.read_text()[-3000:], 0.5)
    return call


def scrape(address):
    """By series, as it is printed."""
    with suppress(OSError):
        lines = fetch(f"http://{address}/metrics").splitlines()
        return {line.rpartition(" ")[0]: float(line.rpartition(" ")[2]) for line in lines if line[0] != "#"}
    return {}
