"""The manifests against a real API server, and the daemon under a pod's restrictions. No kubelet runs."""

import json
import os
import subprocess

import pytest
import yaml

from support.command import answer, wait_for
from support.marks import needs_ebpf
from support.services import DEPLOY, KUBERNETES, kubectl
from support.stage import Cgroup, removed

MANIFEST = DEPLOY / "kubernetes/stallwatch.yaml"
UID = "0f1e2d3c-aaaa-bbbb-cccc-0123456789ab"


@pytest.mark.skipif(not (KUBERNETES / "kube-apiserver").exists(), reason="needs `scripts/system-packages cluster`")
def test_the_api_server_takes_the_manifests_and_their_pod_and_refuses_a_misspelt_field(stage):
    call = kubectl(stage)
    done = call("apply", "--validate=strict", "-f", MANIFEST)
    assert (done.returncode, done.stderr, done.stdout.count("created")) == (0, "", 3)
    template = json.loads(call("get", "daemonset/stallwatch", "-n", "stallwatch", "-o", "json").stdout)["spec"][
        "template"
    ]
    call("create", "serviceaccount", "default", "-n", "stallwatch")  # a controller would
    runtime = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "nvidia"}}
    call("create", "-f", "-", input=json.dumps(runtime | {"handler": "nvidia"}))  # the GPU Operator would
    pod = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "one", "namespace": "stallwatch"},
        "spec": template["spec"],
    }
    assert call("create", "--dry-run=server", "-f", "-", input=json.dumps(pod)).stderr == ""
    wrong = call("apply", "--validate=strict", "-f", "-", input=MANIFEST.read_text().replace("hostPID", "hostPid"))
    assert wrong.returncode == 1 and "hostPid" in wrong.stderr


def plugin(*arguments):
    done = subprocess.run(
        [DEPLOY / "kubernetes/npd-plugin", *arguments], capture_output=True, text=True, env={"PATH": os.defpath}
    )
    return done.returncode, done.stdout


@needs_ebpf
def test_with_the_pods_capabilities_and_cgroup_namespace_it_names_a_throttled_pod(stage):
    top, pods = stage.cgroup(), {}
    for name in ("kubepods", f"kubepods/pod{UID}", "kubepods/ours"):
        if top.v2:
            (top.folder / name).with_name("cgroup.subtree_control").write_text("+cpu")
        pods[name] = Cgroup(folder := top.folder / name)
        folder.mkdir()
        stage.callback(wait_for, lambda folder=folder: removed(folder))
    stage.workload("busy", cgroup=pods[f"kubepods/pod{UID}"])
    pods[f"kubepods/pod{UID}"].limit_cpu(0.3)

    (container,) = list(yaml.safe_load_all(MANIFEST.read_text()))[-1]["spec"]["template"]["spec"]["containers"]
    allowed = ",".join(f"+{name.lower()}" for name in container["securityContext"]["capabilities"]["add"])
    enter = f'echo $$ >{pods["kubepods/ours"].folder}/cgroup.procs && exec unshare --cgroup --mount "$@"'
    logs = f'mount -t tmpfs none /var/log && mkdir -p /var/log/pods/research_llama-0_{UID} && exec "$@"'
    prefix = [
        "sh",
        "-c",
        enter,
        "-",
        "sh",
        "-c",
        logs,
        "-",
        "setpriv",
        "--no-new-privs",
        f"--bounding-set=-all,{allowed}",
    ]
    health = stage.public / "health"
    stage.daemon("--health-file", health, "--config", stage.config("interval_s = 0.25"), prefix=prefix)

    verdict = stage.watch("--socket", stage.socket).wait_for(case="cpu-quota", job=f"pod:{UID}")
    assert (verdict["namespace"], verdict["pod"]) == ("research", "llama-0")
    assert verdict["summary"].startswith("Pod research/llama-0 loses") and verdict["subject"].endswith(
        f"/kubepods/pod{UID}"
    )
    loaders = {probe["name"]: probe["loader"] for probe in answer("status", "--socket", stage.socket)["probes"]}
    assert "ebpf" in loaders["jobs"] and "ebpf" in loaders["block"]
    wait_for(lambda: plugin("stall", health)[0] == 1)
    assert plugin("drain", health) == (0, "No fault that warrants a drain\n")
