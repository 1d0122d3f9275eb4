"""`fleet` and `place` over a real sshd."""

import json
import time

from stallwatch.schema.verdicts import iso_time
from support.cluster import node, save
from support.command import STALLWATCH, answer, assert_one_line, stallwatch
from support.marks import needs, needs_ebpf
from support.services import sshd

pytestmark = [needs_ebpf, needs("sshd")]


def test_nodes_that_answer_are_grouped_and_the_others_are_listed(stage):
    cgroup = stage.cgroup()
    job = stage.workload("busy", cgroup=cgroup)
    cgroup.limit_cpu(0.3)
    stage.daemon("--pid", job.pid, "--config", stage.config("interval_s = 0.25"))
    stage.watch("--socket", stage.socket).wait_for(case="cpu-quota")
    usual = node() | {"time": iso_time(time.time())}
    files = save(
        stage.public,
        fine=usual,
        old={key: usual[key] for key in ("schema", "time", "verdicts", "ruled_out", "unchecked", "signals")},
    )
    hosts = dict.fromkeys(("gpu01", "gpu02")) | {
        "gpu03": f"echo Welcome; cat {files}/fine.json",
        "gpu04": f"cat {files}/old.json",
        "gpu05": f"head -c 3000 {files}/fine.json",
        "gpu06": "while echo; do sleep 0.2; done",
        "gpu07": "no-stallwatch",
    }
    reach = "--ssh-options", sshd(stage, hosts), "--command", f"env STALLWATCH_SOCKET={stage.socket} {STALLWATCH}"

    found = answer("fleet", "-w", "gpu[01-09]", "--timeout", 6, *reach)
    assert found["status"] == 3 and found["answered"] == 4
    assert ("cpu-quota", "gpu[01-02]") in [(group["case"], group["nodeset"]) for group in found["groups"]]
    assert set(found["healthy"]["nodes"]) <= {"gpu03", "gpu04"}
    reasons = {one["nodeset"]: one["reason"] for one in found["unanswered"]}
    assert sorted(reasons) == ["gpu05", "gpu06", "gpu07", "gpu[08-09]"], reasons
    assert "not a whole answer" in reasons["gpu05"] and reasons["gpu06"] == "no answer in 6 s"
    assert "--command" in reasons["gpu07"] and reasons["gpu[08-09]"].startswith("unreachable")
    assert "older version" in json.dumps(found["remarks"])

    placed = answer("place", "-w", "gpu[01,03,04,08]", "--need", "ram=1TiB", *reach)
    assert placed["nodelist"] == "gpu03" and [one["dimension"] for one in placed["refused"]] == ["ram", "ram"]
    assert_one_line(
        stallwatch("fleet", "-w", "gpu[08-09]", *reach), 1, "no node has answered", "gpu[08-09]: unreachable"
    )
