"""What the DaemonSet must say to work beside NVIDIA's GPU Operator. No cluster runs here."""

import yaml

from support.services import DEPLOY

POD = list(yaml.safe_load_all((DEPLOY / "kubernetes/stallwatch.yaml").read_text()))[-1]["spec"]["template"]["spec"]


def test_it_selects_on_the_label_by_which_a_driver_upgrade_stops_it():
    assert POD["nodeSelector"] == {"kubernetes.io/os": "linux", "nvidia.com/gpu.deploy.client": "true"}


def test_it_asks_for_the_runtime_that_mounts_nvml():
    assert POD["runtimeClassName"] == "nvidia"


def test_it_mounts_what_kubernetes_masks_where_the_probes_look_for_it():
    sources = {volume["name"]: volume.get("hostPath", {}).get("path") for volume in POD["volumes"]}
    mounts = {sources[one["name"]]: one for one in POD["containers"][0]["volumeMounts"]}
    for path in ("/proc/interrupts", "/sys/devices/system/cpu"):
        assert (mounts[path]["mountPath"], mounts[path]["readOnly"]) == (f"/host{path}", True)
