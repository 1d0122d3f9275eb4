"""A job's own view, on real mount namespaces. The host's RDMA port is simulated, and the job runs no NCCL."""

import os
import sys

import pytest

from support.command import answer, evidence, only, unchecked, wait_for
from support.marks import needs_root
from support.trees import write

pytestmark = needs_root

DEFAULT = "run/nvidia-topologyd/virtualTopology.xml"
TOPOLOGY = '<system version="1"><cpu numaid="0"/></system>'
CASES = ("nccl-socket-fallback", "nccl-topology-missing", "nccl-queue-pairs", "host-memory-bounce", "gds-fallback")
TWO_NODES = {"WORLD_SIZE": "16", "LOCAL_WORLD_SIZE": "8", "NCCL_DEBUG": "WARN"}
VERBS = {"usr/lib/libibverbs.so.1": "", "dev/infiniband/uverbs0": ""}
HPCX = {"opt/hpcx/libnccl-net.so": ""}
PORT = {f"sys/class/infiniband/mlx5_0/ports/1/{name}": value for name, value in (("state", "4: ACTIVE"), ("rate", 400))}
# It takes its root last, so that the image needs no Python.
JOB = """
import os, sys, time
os.chroot(sys.argv[1]), os.chdir("/")
kept = [open(path) for path in sys.argv[2:]]
print(flush=True), time.sleep(600)
"""


def look(stage, image, variables=(), *, host=(), opens=(), prepare=lambda root, pid: None):
    """The job has its image mounted on a folder that is empty for stallwatch."""
    number = len(list(stage.folder.glob("image*")))
    image, mount = write(stage.folder / f"image{number}", image | {"etc/hostname": "c"}), stage.folder / "mount"
    mount.mkdir(exist_ok=True)
    script = f'mount --bind {image} {mount} && exec "$@"'
    command = ["unshare", "--mount", "sh", "-c", script, "sh", sys.executable, "-c", JOB, mount, *opens]
    job = stage.start(*command, env={"PATH": os.environ["PATH"]} | TWO_NODES | dict(variables), stdout=-1)
    with job.stdout:
        assert job.stdout.readline()
    prepare(image, job.pid)
    node = write(
        stage.folder / f"node{number}", PORT | {"run/empty": "", "sys/module/nvidia_peermem/version": 1} | dict(host)
    )
    mounts = "; ".join(f"mount --bind {node}/{name} /{name}" for name in ("sys/class", "sys/module", "run"))
    inside = ["unshare", "--mount", "sh", "-ec", f'{mounts}; exec "$@"', "sh"]
    config = stage.config('loader = "procfs"\nprobes.kernel-log.enabled = false')

    def settled():
        result = answer("check", "--pid", job.pid, "--duration", 0.5, "--config", config, prefix=inside)
        return not any("environment cannot" in entry["reason"] for entry in result["unchecked"]) and result

    return wait_for(settled)


def said(result):
    return {verdict["case"]: verdict["kind"] for verdict in result["verdicts"] if verdict["case"] in CASES}


def test_a_container_with_all_that_it_needs(stage):
    result = look(stage, VERBS | {DEFAULT: TOPOLOGY, "var/run": "-> /run"}, host={DEFAULT: TOPOLOGY})
    assert set(CASES[:4]) <= set(result["ruled_out"]) and "gds-fallback" in result["not_applicable"]


def test_a_container_with_no_verbs_library_and_no_topology(stage):
    result = look(stage, {"dev/infiniband/uverbs0": ""}, host={DEFAULT: TOPOLOGY})
    assert said(result) == {"nccl-socket-fallback": "risk", "nccl-topology-missing": "risk"}
    assert "no libibverbs" in only(result, "nccl-socket-fallback")["summary"]
    assert f"-v /var/{DEFAULT}" in only(result, "nccl-topology-missing")["remedy"]


def test_an_empty_name_hides_the_default_topology(stage):
    image = VERBS | {DEFAULT: TOPOLOGY, "var/run": "-> /run"}
    assert said(look(stage, image, {"NCCL_TOPO_FILE": ""}, host={DEFAULT: TOPOLOGY})) == {
        "nccl-topology-missing": "risk"
    }


@pytest.mark.parametrize(
    ("image", "variables", "expected"),
    [
        ({"usr/lib/libibverbs.so.1": ""}, {}, {"nccl-socket-fallback": "risk"}),
        ({}, {"WORLD_SIZE": "8", "SLURM_NNODES": "4"}, {}),
        ({"opt/lib/libnccl-net.so": ""}, {"LD_LIBRARY_PATH": "/opt/lib"}, {}),
        (VERBS, {"NCCL_NET_GDR_LEVEL": "LOC"}, {"host-memory-bounce": "risk"}),
        (VERBS, {"NCCL_IB_GDR_LEVEL": "0"}, {}),
        ({"usr/lib/libnccl-net-b.so": ""}, {"NCCL_NET_PLUGIN": "a,b"}, {}),
        (VERBS | {"u/.nccl.conf": "NCCL_IB_DISABLE=1"}, {"HOME": "/u"}, {"nccl-socket-fallback": "risk"}),
        (VERBS | HPCX, {"LD_LIBRARY_PATH": "/opt/hpcx", "NCCL_IB_DISABLE": "1"}, {}),
        ({}, {"HCCL_OVER_OFI": "1"}, {"host-memory-bounce": "risk"}),
        ({}, {"HCCL_OVER_OFI": "1", "HCCL_GAUDI_DIRECT": "1"}, {}),
    ],
)
def test_settings_and_look_alikes(stage, image, variables, expected):
    assert said(look(stage, image, variables)) == expected


def test_the_environment_comes_before_the_users_file_and_that_before_the_systems(stage):
    image = VERBS | {
        "etc/passwd": "root:x:0:0::/home/me:/bin/sh",
        "home/me/.nccl.conf": "# NCCL_IB_DISABLE=0\nNCCL_IB_DISABLE=1\nNCCL_IB_DISABLE=0",
        "etc/nccl.conf": "NCCL_IB_DISABLE=0",
        "other.conf": " NCCL_IB_DISABLE=1",
    }
    (cause, *_) = only(look(stage, image, {"HOME": "/root"}), "nccl-socket-fallback")["evidence"]
    assert (cause["name"], cause["value"], cause["source"]) == ("NCCL_IB_DISABLE", "1", "/home/me/.nccl.conf:2")
    assert said(look(stage, image, {"NCCL_IB_DISABLE": "0"})) == {}
    assert said(look(stage, image, {"NCCL_CONF_FILE": "/other.conf"})) == {}


def test_without_peermem_only_a_missing_dma_buf_is_a_risk_and_a_wide_port_gets_a_note(stage):
    host = {"sys/module/nvidia_peermem/version": None, "sys/module/other/version": 1}
    host |= {"sys/class/infiniband/mlx5_0/device/device": "0x1023"}
    result = look(stage, VERBS, host=host)
    assert (
        said(result) == {"nccl-queue-pairs": "note"} and "peermem" in unchecked(result)["host-memory-bounce"]["reason"]
    )
    variables = {"NCCL_DMABUF_ENABLE": "0", "NCCL_IB_QPS_PER_CONNECTION": "4"}
    assert said(look(stage, VERBS, variables, host=host)) == {"host-memory-bounce": "risk"}


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (os.mkfifo, "is not a plain file"),
        (lambda path: os.mknod(path, 0o20666, os.makedev(1, 5)), "is not a plain file"),
        (lambda path: path.symlink_to(f"../../../../../..{sys.executable}"), "does not exist"),
        (lambda path: path.write_text("<system>the secret</oops>"), "is not well-formed XML (line 1)"),
        (lambda path: path.write_bytes(bytes(5 << 20)), "is over 4 MiB"),
    ],
)
def test_a_topology_that_does_not_load_is_named_and_never_echoed(stage, make, problem):
    result = look(
        stage, VERBS, {"NCCL_TOPO_FILE": "t.xml", "NCCL_TOKEN": "secret"}, prepare=lambda root, _: make(root / "t.xml")
    )
    assert problem in only(result, "nccl-topology-missing")["summary"] and "secret" not in str(result)


def test_cufile_is_judged_by_the_jobs_own_lines_and_settings(stage):
    def logs(own):
        line = "01-02-2026 10:00:00:100 [pid={0} tid={0}] NOTICE  cufio-drv:830 running in compatible mode\n"
        return lambda root, pid: (root / "cufile.log").write_text(line.format(pid if own else 1))

    image = VERBS | {"cufile.log": "", "etc/cufile.json": '{"properties": {"use_pci_p2pdma": true}}'}
    options = {"variables": {"CUFILE_LOGFILE_PATH": "/cufile.log"}, "opens": ["/cufile.log"]}
    assert "direct path" in unchecked(look(stage, image, prepare=logs(own=False), **options))["gds-fallback"]["reason"]
    verdict = only(look(stage, image, prepare=logs(own=True), **options), "gds-fallback")
    assert evidence(verdict) == {"its log": "running in compatible mode"}
