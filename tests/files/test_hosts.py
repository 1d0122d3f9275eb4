"""Files with the lines of several hosts. Each host is judged by itself, and a verdict names it. All are simulated."""

import json
from itertools import chain, zip_longest

import pytest

from stallwatch.probes.files.intake import sources
from stallwatch.probes.files.intake import text as intake
from support import files
from support.command import answer, stallwatch
from support.files import FAULTS, analyzed, dmesg, ends, lspci, of_texts, smi, xid
from support.trees import write
from support.wrappers import journal_fields, prefixed

LOST = xid(79, "GPU has fallen off the bus.")
BOOT = "Linux version 6.8.0-45-generic (builder) #45 SMP"
DRIVER = "NVRM: loading NVIDIA UNIX x86_64 Kernel Module  550.90.07"
# `{minute}` rises from line to line.
FORMS = {
    "syslog": "Dec 25 01:{minute}:03 {host} kernel: {message}",
    "with the uptime": "Dec  5 01:{minute}:03 {host} kernel: [ 1{minute}.000001] {message}",
    "with a priority": "<4>Dec 25 01:{minute}:03 {host} kernel: {message}",
    "with a facility": "Dec 25 01:{minute}:03 {host} kern.warn kernel: {message}",
    "in French": "déc. 25 01:{minute}:03 {host} kernel: {message}",
    "rsyslog": "2026-12-25T01:{minute}:03.123456+01:00 {host} kernel: {message}",
    "syslog-ng": "Dec 25 01:{minute}:03 src@{host} kernel: {message}",
    "logfmt": 'time=2026-12-25T01:{minute}:03Z host={host} msg="{message}"',
    "JSON with a node": '{{"time": "2026-12-25T01:{minute}:03Z", "node": "{host}", "message": "{message}"}}',
    "JSON with host.name": '{{"host": {{"name": "{host}"}}, "message": "{message}"}}',
    "RFC 5424": "<4>1 2026-12-25T01:{minute}:03.123Z {host} kernel - - - {message}",
    "short-iso": "2026-12-25T01:{minute}:03+0000 {host} kernel: {message}",
    "short-precise": "Dec 25 01:{minute}:03.123456 {host} kernel: {message}",
    "short-full": "Fri 2026-12-25 01:{minute}:03 UTC {host} kernel: {message}",
    "short-monotonic": "[ 1{minute}.000001] {host} kernel: {message}",
    "short-unix": "17980000{minute}.000001 {host} kernel: {message}",
    "pdsh": "{host}: [ 1{minute}.000001] {message}",
    "pdsh of dmesg -t": "{host}: {message}",
    "pdsh of clones": "{host}: Dec 25 01:{minute}:03 image-1 kernel: {message}",
    "pdsh of a log server": "logs: Dec 25 01:{minute}:03 {host} kernel: {message}",
    "pdsh of one of them": "gpu17: Dec 25 01:{minute}:03 {host} kernel: {message}",
    "srun of journalctl": "{minute}: Dec 25 01:{minute}:03 {host} kernel: {message}",
    "quoted": "> Dec 25 01:{minute}:03 {host} kernel: {message}",
    "grep -rn": "hosts/{host}/kern.log:{minute}:Dec 25 01:{minute}:03 {host} kernel: {message}",
    "clush -b": "---------------\n{host}\n---------------\n[ 1{minute}.000001] {message}",
    "Ansible": "{host} | CHANGED | rc=0 >>\n[ 1{minute}.000001] {message}",
    "prompts": "root@{host}:~# dmesg | tail -1\n[ 1{minute}.000001] {message}",
}


def log(*lines, form="syslog"):
    """Each line is a host and its message."""
    if form == "json":
        return "".join(
            f"{json.dumps(journal_fields(text, n, host, 'kernel'))}\n" for n, (host, text) in enumerate(lines)
        )
    return "".join(
        FORMS[form].format(minute=n, host=host, message=text) + "\n" for n, (host, text) in enumerate(lines, 10)
    )


def drains(result):
    return [(verdict.hosts, verdict.drain) for verdict in result.verdicts]


def interleaved(prefix, texts):
    lines = (prefixed(prefix.format(name))(text).splitlines(keepends=True) for name, text in texts.items())
    return "".join(chain.from_iterable(zip_longest(*lines, fillvalue="")))


@pytest.mark.parametrize("form", [*FORMS, "json"])
def test_another_hosts_boot_cancels_no_drain(tmp_path, form):
    result = of_texts(tmp_path, log(("gpu17", LOST), ("gpu18", BOOT), ("gpu18", DRIVER), form=form))
    assert drains(result) == [(("gpu17",), True)]
    assert result.verdicts[0].summary.startswith("gpu17: GPU 0000:3b:00.0 logged Xid 79")


@pytest.mark.parametrize("form", [*FORMS, "json"])
def test_a_hosts_own_boot_does(tmp_path, form):
    result = of_texts(tmp_path, log(("gpu17", LOST), ("gpu18", LOST), ("gpu17", BOOT), form=form))
    assert drains(result) == [(("gpu18",), True), (("gpu17",), False)]


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("gpu17", "gpu17.example.org", (("gpu17",), False)),
        ("GPU17.example.org", "gpu17", (("gpu17",), False)),
        ("gpu17", "localhost", (("gpu17",), True)),
        ("gpu17", "gpu170", (("gpu17",), True)),
        ("gpu17.east.example", "gpu17.west.example", (("gpu17.east.example",), True)),
        ("fd00::17", "fd00::18", (("fd00::17",), True)),
        ("10.0.0.1", "10.0.0.2", (("10.0.0.1",), True)),
    ],
)
def test_which_names_are_one_host(tmp_path, first, second, expected):
    assert drains(of_texts(tmp_path, log((first, LOST), (second, BOOT)))) == [expected]
    assert drains(of_texts(tmp_path, log((first, LOST)), log((second, "eth0: up"), (second, BOOT)))) == [expected]


def test_one_hosts_summary_is_as_it_is_without_the_name(tmp_path):
    (named,), (plain,) = (of_texts(tmp_path, text).verdicts for text in (log(("gpu17", LOST)), dmesg(LOST)))
    assert (named.hosts, plain.hosts, named.summary) == (("gpu17",), (), plain.summary)


def test_files_in_one_folder_that_name_different_hosts(tmp_path):
    write(tmp_path, {"a.log": log(("gpu17", LOST)), "b.log": log(("gpu18", "eth0: up"), ("gpu18", BOOT))})
    write(tmp_path, {"smi-gpu18.txt": smi("3B", brake="Active")})
    found = {(verdict.case, verdict.hosts, verdict.drain) for verdict in analyzed(tmp_path).verdicts}
    assert found == {("gpu-fault", ("gpu17",), True), ("gpu-throttle", ("gpu18",), True)}


def test_a_hosts_output_in_two_files_is_judged_together(tmp_path):
    slow = interleaved("{}: ", dict.fromkeys(("gpu1", "gpu2"), lspci(gpu={"speed": 2.5})))
    load = interleaved("{}: ", {"gpu1": smi(generation=1, busy=0), "gpu2": smi(generation=1)})
    assert [(v.case, v.hosts) for v in of_texts(tmp_path, slow, load).verdicts] == [("pcie-link", ("gpu2",))]


@pytest.mark.parametrize("kind", [kind for kind in FAULTS if kind != "nccl"])
def test_one_faulty_host_among_others_in_any_kind_of_output(tmp_path, kind):
    case, text = FAULTS[kind]
    healthy = files.perf_script((250, 7, "vfs_read")) if kind == "perf script" else "nothing\n" * 5
    result = of_texts(tmp_path, interleaved("{}: ", {"gpu1": healthy, "gpu2": text, "gpu3": healthy, "gpu4": text}))
    assert sorted((v.case, v.hosts) for v in result.verdicts if v.alarming) == [(case, ("gpu2",)), (case, ("gpu4",))]


def test_a_host_that_starts_cufile_later_does_not_hide_anothers_fallback(tmp_path):
    direct = files.CUFILE_LOG.replace("running in compatible", "operating on compatible and P2P")
    (verdict,) = of_texts(tmp_path, interleaved("{}: ", {"gpu1": files.CUFILE_LOG, "gpu2": direct})).verdicts
    assert (verdict.case, verdict.hosts) == ("gds-fallback", ("gpu1",))


@pytest.mark.parametrize(("prefix", "name"), [("{}: ", "task 0"), ("[pod/node-{}/main] ", "pod/node-0/main")])
def test_tasks_and_pods_are_kept_apart_though_they_name_no_host(tmp_path, prefix, name):
    (verdict,) = of_texts(tmp_path, interleaved(prefix, {0: dmesg(LOST), 1: dmesg(BOOT, DRIVER)})).verdicts
    assert (verdict.hosts, verdict.drain) == ((), True) and verdict.summary.startswith(f"{name}: ")


def test_clush_names_a_set_of_hosts_with_the_same_output(tmp_path):
    rule = "-" * 15
    text = f"{rule}\ngpu[01-02,07] (3)\n{rule}\n{lspci(acs='+')}{rule}\ngpu03\n{rule}\n{lspci()}"
    assert [verdict.hosts for verdict in of_texts(tmp_path, text).verdicts] == [("gpu01", "gpu02", "gpu07")]


def test_a_prompt_does_not_name_the_host_of_a_remote_command(tmp_path):
    assert drains(of_texts(tmp_path, f"ops@login2:~$ ssh gpu17 dmesg\n{dmesg(LOST)}")) == [((), True)]


def test_hosts_are_told_apart_far_into_a_long_log(tmp_path, monkeypatch):
    monkeypatch.setattr(intake, "CHUNK_BYTES", 500)
    calm = [("gpu18", "eth0: link is up, at 100 Gb/s")] * 20
    result = of_texts(tmp_path, log(*calm, ("gpu17", LOST), *calm, ("gpu18", BOOT)))
    assert drains(result) == [(("gpu17",), True)]
    assert result.verdicts[0].evidence[0].source == f"{tmp_path}/file0:21"


def test_a_jobs_log_beside_a_central_syslog_still_rules_its_cases_out(tmp_path):
    job = files.nccl("Using network IB", *files.channels("IB/0/GDRDMA"))
    assert ends(of_texts(tmp_path, job, log(("gpu1", BOOT), ("gpu2", BOOT))))["host-memory-bounce"] == "ruled out"


def test_hosts_past_the_limit_are_reported_as_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "MAX_SOURCES", 2)
    result = of_texts(tmp_path, log(("gpu1", LOST), ("gpu2", BOOT), ("gpu3", BOOT)))
    assert drains(result) == [(("gpu1",), True)] and "hosts or ranks" in result.skipped[0].reason


def test_the_command_drains_the_right_host():
    text = log(("gpu17", LOST), ("gpu18", BOOT), ("gpu18", DRIVER))
    result = answer("analyze", "-", input=text)
    assert (result["status"], [verdict["hosts"] for verdict in result["verdicts"]]) == (4, [["gpu17"]])
    assert "what   gpu17: GPU" in stallwatch("analyze", "-", input=text).stdout


@pytest.mark.parametrize("prefix", ["gpu17: ", "3: ", "{n}:", "[rank3]: "])
@pytest.mark.parametrize("kind", ["lspci", "ethtool", "smi", "perf script"])
def test_a_prefix_in_one_part_of_a_ticket_leaves_the_other_parts_alone(tmp_path, prefix, kind):
    case, text = FAULTS[kind]
    result = of_texts(tmp_path, prefixed(prefix)(dmesg("eth0: up", "eth1: up", LOST)) + text)
    assert files.raised(result) == {"gpu-fault", case}


@pytest.mark.parametrize("order", [1, -1])
def test_output_that_names_no_host_is_not_blamed_on_one_of_several(tmp_path, order):
    parts = [log(("gpu17", LOST), ("gpu18", BOOT), form="pdsh"), lspci(acs="+")]
    verdicts = of_texts(tmp_path, "".join(parts[::order])).verdicts
    assert [(verdict.case, verdict.hosts) for verdict in verdicts] == [("gpu-fault", ("gpu17",)), ("pcie-acs", ())]
