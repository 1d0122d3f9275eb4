"""Input that leaves in doubt whose a line is. The fault is kept, and no host is named. All of it is simulated."""

from itertools import permutations

import pytest

from stallwatch.probes.files.intake import text as intake
from support.files import analyzed, dmesg, ends, lspci, of_texts, smi, xid
from support.trees import write

LOST = xid(79, "GPU has fallen off the bus.")
BOOT = "Linux version 6.8.0-45-generic (builder) #45 SMP"
DRIVER = "NVRM: loading NVIDIA UNIX x86_64 Kernel Module  550.90.07"
USB = "usb 1-1: new device"
SYSLOG, DATED = "Dec 25 01:{minute}:03 {host} kernel: {message}", "[Fri Dec 25 01:{minute}:03 2026] {message}"
SYSLOGS = (
    SYSLOG,
    "2026-12-25T01:{minute}:03+00:00 {host} kernel: {message}",
    "<4>1 2026-12-25T01:{minute}:03Z {host} kernel - - - {message}",
)
# Labels that are not known to be a host's name.
LABELS = {
    "a word": "{host} [ 1{minute}.000001] {message}",
    "a word after the uptime": "[ 1{minute}.000001] {host} {message}",
    "CSV": '2026-12-25T01:{minute}:03Z,{host},kernel,"{message}"',
    "CSV, host last": '2026-12-25T01:{minute}:03Z,"{message}",{host}',
    "TSV": "2026-12-25 01:{minute}:03\tkernel\t{host};\t{message}",
    "logfmt": 'time=2026-12-25T01:{minute}:03Z machine={host} msg="{message}"',
    "JSON": '{{"time": "2026-12-25T01:{minute}:03Z", "message": "{message}", "origin": {{"id": "{host}"}}}}',
    "syslog with no tag": "Dec 25 01:{minute}:03 {host} [ 1{minute}.000001] {message}",
    "syslog with no colon": "Dec 25 01:{minute}:03 {host} kernel {message}",
    "a relay": "Dec 25 01:{minute}:03 relay {host} kernel: {message}",
}
HEADINGS = ("==> {}.log <==", "=== {} ===", "{}:", "{}", "# {}", "Host: {}", "-----\n{}\n-----", "$ ssh {} dmesg")


def line(host, message, minute, form=SYSLOG):
    return form.format(host=host, message=message, minute=minute) + "\n"


def log(*lines, form=SYSLOG):
    return "".join(line(host, message, minute, form) for minute, (host, message) in enumerate(lines, 10))


def drains(result):
    return [(verdict.hosts, verdict.drain) for verdict in result.verdicts]


@pytest.mark.parametrize(("first", "second"), list(permutations(SYSLOGS, 2)))
def test_a_log_with_two_formats(tmp_path, first, second):
    for text, drain in (
        (line("gpu18", USB, 10, first) + line("gpu17", LOST, 11, second), True),
        (line("gpu17", LOST, 10, first) + line("gpu18", BOOT, 11, second), True),
        (line("gpu17", LOST, 10, first) + line("gpu17", BOOT, 11, second), False),
    ):
        assert drains(of_texts(tmp_path, text)) == [(("gpu17",), drain)]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("other", [USB, BOOT])
@pytest.mark.parametrize("form", [DATED, "    [ 9000.100000] {message}", "{message}", LABELS["CSV"]])
def test_a_line_with_no_host_is_not_the_only_named_hosts(tmp_path, form, other, order):
    lines = [line("gpu18", other, 20), line("gpu17", LOST, 10, form)]
    assert drains(of_texts(tmp_path, "".join(lines[::order]))) == [((), True)]


def test_the_last_line_of_a_long_log_keeps_its_own_host(tmp_path, monkeypatch):
    monkeypatch.setattr(intake, "CHUNK_BYTES", 1000)
    calm = [("gpu18", USB)] * 30
    assert drains(of_texts(tmp_path, log(*calm, ("gpu17", LOST)).rstrip())) == [(("gpu17",), True)]
    assert drains(of_texts(tmp_path, log(("gpu18", LOST), *calm, ("gpu18", BOOT)))) == [(("gpu18",), False)]


def test_the_further_lines_of_a_message_stay_with_its_host(tmp_path):
    message = (
        "NVRM: The NVIDIA GPU 0000:3b:00.0\n    NVRM: (PCI ID: 10de:2330) in this system has\nNVRM: fallen off the bus"
    )
    assert drains(of_texts(tmp_path, log(("gpu18", USB), ("gpu17", message)))) == [(("gpu17",), True)]


@pytest.mark.parametrize("name", ["ubuntu", "localhost"])
def test_a_default_name_is_another_host(tmp_path, name):
    for lines, expected in (
        ([("gpu18", USB), (name, LOST)], ((), True)),
        ([(name, LOST), ("gpu18", BOOT)], ((), True)),
        ([("gpu17", LOST), (name, BOOT), (name, DRIVER)], (("gpu17",), True)),
        ([(name, LOST), (name, BOOT)], ((), False)),
    ):
        assert drains(of_texts(tmp_path, log(*lines))) == [expected]
        files = {"syslog.1": line(*lines[0], 10), "syslog": line(*lines[1], 20)}
        assert drains(analyzed(write(tmp_path / "folder", files))) == [expected]


def test_senders_with_one_default_name_differ_by_their_address(tmp_path):
    assert drains(of_texts(tmp_path, log(("ubuntu/10.0.0.17", LOST), ("ubuntu/10.0.0.18", BOOT)))) == [((), True)]


def test_a_line_as_long_as_a_terminal_is_not_joined_to_the_next_hosts(tmp_path):
    full = line("gpu18", USB, 10).rstrip().ljust(80, "x")
    assert drains(
        of_texts(tmp_path, f"{full}\n{line('gpu17', 'NVRM: Xid (PCI:0000:3b:00): 79,', 11, SYSLOGS[1])}")
    ) == [(("gpu17",), True)]


def test_a_boot_that_begins_as_localhost_still_is_one_node(tmp_path):
    journal = log(("gpu17", LOST), ("localhost", BOOT), ("gpu17", DRIVER))
    result = analyzed(write(tmp_path, {"journal.txt": journal, "lspci.txt": lspci()}))
    assert (drains(result), ends(result)["pcie-acs"]) == ([(("gpu17",), False)], "ruled out")


@pytest.mark.parametrize("form", LABELS)
@pytest.mark.parametrize(("one", "other"), [("gpu17", "gpu18"), ("alpha", "beta"), ("10.0.0.17", "10.0.0.18")])
def test_a_boot_cancels_only_what_has_its_own_prefix(tmp_path, form, one, other):
    for lines, drain in (
        ([(one, LOST), (other, BOOT), (other, DRIVER)], True),
        ([(one, LOST), (other, LOST), (other, BOOT)], True),
        ([(one, LOST), (one, BOOT)], False),
    ):
        assert drains(of_texts(tmp_path, log(*lines, form=LABELS[form]))) == [((), drain)]
    files = {"kern.log.1": line(one, LOST, 10, LABELS[form]), "kern.log": line(other, BOOT, 20, LABELS[form])}
    assert drains(analyzed(write(tmp_path / "rotated", files))) == [((), True)]


@pytest.mark.parametrize("heading", HEADINGS)
@pytest.mark.parametrize("form", ["    [ 1{minute}.000001] {message}", DATED, "{message}", SYSLOG])
def test_a_boot_cancels_nothing_under_an_earlier_heading(tmp_path, heading, form):
    first, second = (f"{heading.format(host)}\n" for host in ("gpu17", "gpu18"))
    lost, boot = line("ubuntu", LOST, 10, form), line("ubuntu", BOOT, 20, form)
    assert drains(of_texts(tmp_path, first + lost + second + boot)) == [((), True)]
    assert drains(of_texts(tmp_path, first + lost + boot)) == [((), False)]


def test_a_heading_is_seen_far_from_the_fault(tmp_path, monkeypatch):
    monkeypatch.setattr(intake, "CHUNK_BYTES", 300)
    calm = [USB] * 30
    assert drains(of_texts(tmp_path, f"{dmesg(LOST, *calm)}gpu18\n{dmesg(*calm, BOOT)}")) == [((), True)]


def test_another_hosts_recovery_ends_no_call_for_one(tmp_path):
    asked, done = xid(154, "from 0x0 (None) to 0x1 (GPU Reset Required)"), xid(154, "from 0x1 to 0x0 (None) ")
    assert ends(of_texts(tmp_path, log(("gpu17", asked), ("gpu18", done), form=LABELS["CSV"])))["gpu-fault"] == "drain"


def test_a_prompt_does_not_name_the_host_of_a_copied_file(tmp_path):
    text = f"ops@login2:~$ dmesg\n{dmesg(USB)}ops@login2:~$ cat gpu17.log\n{dmesg(LOST)}"
    assert drains(of_texts(tmp_path, text)) == [((), True)]


@pytest.mark.parametrize("forms", [(DATED, DATED), (DATED, SYSLOG), (SYSLOG, DATED)])
@pytest.mark.parametrize(
    "names", [("gpu17.log", "gpu18.log"), ("dmesg-gpu17.txt", "kern-gpu18.log"), ("a", "b"), ("17.log", "18.log")]
)
def test_kernel_logs_with_different_names_are_different_nodes(tmp_path, forms, names):
    write(tmp_path, {names[0]: line("gpu17", LOST, 10, forms[0]), names[1]: line("gpu18", BOOT, 20, forms[1])})
    expected = [(("gpu17",) if forms[0] == SYSLOG else (), True)]
    assert drains(analyzed(tmp_path)) == drains(analyzed(*(tmp_path / name for name in names))) == expected


@pytest.mark.parametrize("form", [DATED, SYSLOG])
@pytest.mark.parametrize(
    "names",
    [("kern.log.1", "kern.log"), ("messages-20261225", "messages"), ("gpu17.log.2", "gpu17.log"), ("syslog", "dmesg")],
)
def test_rotated_logs_are_one_node(tmp_path, form, names):
    write(tmp_path, {names[0]: line("gpu17", LOST, 10, form), names[1]: line("gpu17", BOOT, 20, form)})
    assert [verdict.drain for verdict in analyzed(tmp_path).verdicts] == [False]


@pytest.mark.parametrize(
    ("name", "text", "hosts"),
    [
        ("dmesg.txt", dmesg(LOST), ()),
        ("dmesg-gpu17.txt", dmesg(LOST), ()),
        ("dmesg-gpu18.txt", dmesg(LOST), ("gpu18",)),
        ("smi.txt", smi(brake="Active"), ()),
        ("smi-gpu18.txt", smi(brake="Active"), ("gpu18",)),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_file_with_no_host_is_not_laid_to_the_only_one_beside_it(tmp_path, name, text, hosts):
    (verdict,) = analyzed(write(tmp_path, {name: text, "kern.log": log(("gpu18", USB))})).verdicts
    assert verdict.hosts == hosts


@pytest.mark.parametrize(("name", "drain"), [("smi.txt", False), ("smi-gpu17.txt", False), ("smi-gpu18.txt", True)])
def test_only_a_hosts_own_query_shows_that_its_gpu_is_back(tmp_path, name, drain):
    write(tmp_path, {"kern.log": log(("gpu17", LOST)), name: smi("3B")})
    assert drains(analyzed(tmp_path)) == [(("gpu17",), drain)]
