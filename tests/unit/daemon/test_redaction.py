"""`export --redact` keeps only what it was told is public: of the jobs' code, their users, and fields yet to come."""

import sqlite3

import msgspec
import pytest
from msgspec.structs import replace

from stallwatch.cli.traces.export import write_trace
from stallwatch.daemon.history.excerpt import read_excerpt
from stallwatch.daemon.history.export import export
from stallwatch.daemon.history.reader import ALL, open_history
from stallwatch.daemon.history.redaction import walks
from stallwatch.daemon.history.redaction.redactor import Redactor
from stallwatch.daemon.history.replay import rejudge
from stallwatch.samples import Job, Jobs, JobSteps, Stack, Steps
from stallwatch.samples.matches import Match
from stallwatch.samples.records import Record
from stallwatch.samples.requests import JobStart, ServerMetrics, Starts
from stallwatch.schema.verdicts import Evidence
from support.command import PROJECT, answer, only, stallwatch
from support.history import THROTTLED, Recorder
from support.request_signals import OWN_METRICS, requests
from support.samples import Player, fed, job, loader, profile, rank
from support.stepping_node import SteppingJob


def everything_in(path):
    with open_history(path) as history:
        ticks = [history.ticks(one) for one in history.segments if one.detail_bytes]
        parts = [(part.run, part.digest) for part in history.parts()]
        return msgspec.json.encode([ticks, parts, history.verdicts()]).decode()


def redacted(**fields):
    return Redactor().of(Stack(pid=1, tid=1, name="python", frames=("tcp_recvmsg",), count=1, **fields))


@pytest.mark.parametrize(
    "frame",
    [
        "Queue.get (python3.11/queue.py:154)",
        "Connection._recv (multiprocessing/connection.py:390)",
        "result (futures/_base.py:428)",
        "_find_and_load (<frozen importlib._bootstrap>:1165)",
        "_BaseDataLoaderIter.__next__ (data/dataloader.py:630)",
        "_MapDatasetFetcher.fetch.<locals>.<listcomp> (_utils/fetch.py:51)",
        "_call_impl (modules/module.py:1750)",
        "forward (modules/linear.py:124)",
        "Subset.__getitem__ (data/dataset.py:400)",
        "backward (torch/_tensor.py:570)",
        "resize (PIL/Image.py:2200)",
        "_EvaluationLoop.run (loops/evaluation_loop.py:120)",
        "[outer frames not read]",
    ],
)
def test_a_frame_of_the_standard_library_or_a_known_package_stays(frame):
    assert redacted(python=(frame,)).python == (frame,)


def test_the_running_line_has_the_aliases_of_its_function():
    stack = redacted(python=("route (moonshot/moe.py:7)",), own_line="route (moonshot/moe.py:9)")
    assert "moonshot" not in stack.own_line and stack.own_line == stack.python[0].replace(":7)", ":9)")


@pytest.mark.parametrize(
    ("function", "file"),
    [
        ("route_experts", "moonshot/moe.py"),
        ("load", "utils/data.py"),
        ("forward", "models/resnet.py"),
        ("ResNet.forward", "models/resnet.py"),
        ("__getitem__", "data/dataset.py"),
        ("ProteinLoader.__iter__", "data/dataloader.py"),
        ("fold_protein", "torch/serialization.py"),
        ("fold_protein", "json/decoder.py"),
        ("get", "moonshot/queue.py"),
        ("größe", "daten/modell.py"),
        ("cell", "notebooks/moonshot.ipynb"),
    ],
)
def test_a_jobs_own_frame_gets_aliases_also_in_a_file_with_a_public_name(function, file):
    (frame,) = redacted(python=(f"{function} ({file}:7)",)).python
    words = (*function.split("."), *file.removesuffix(".py").split("/"))
    assert frame.endswith(":7)") and [word for word in words if word in frame] == []


@pytest.mark.parametrize(
    ("library", "stays"),
    [
        ("libc.so.6", True),
        ("libtorch_cpu.so", True),
        ("libgomp-a34b3233.so.1", True),
        ("_json.cpython-311-x86_64-linux-gnu.so", True),
        ("python3.11", True),
        ("libtorch_moonshot.so", False),
        ("libcuda_moonshot.so", False),
        ("moonshot.cpython-311-x86_64-linux-gnu.so", False),
        ("main", False),
    ],
)
def test_a_native_function_stays_only_with_its_library(library, stays):
    stack = redacted(library=library, symbol="some_function")
    assert (stack.library == library, stack.symbol == "some_function") == (stays, stays)
    assert stack.frames == ("tcp_recvmsg",)


@pytest.mark.parametrize("only_digests", [False, True])
@pytest.mark.parametrize("function", ["Folder.fold_protein", "transform"])
def test_an_export_holds_no_name_of_the_code_or_the_user_and_each_has_one_alias(tmp_path, function, only_digests):
    frames = ("_worker_loop (_utils/worker.py:228)", f"{function} (moonshot/amino.py:7)")
    busy = {"pid": 71, "tid": 71, "python": frames, "library": "libacme.so", "symbol": "acme_kernel"}
    (waiting,) = job(fed(loader(0.5), name="pretrain.py", accelerators=("0000:18:00.0",))).jobs
    named = replace(waiting, id="pid:70", name="pretrain.py", user="alice")
    with Recorder(source := tmp_path / "a.rec") as recorder:
        recorder.play(30, Jobs(jobs=(named,), waiting=()), profile((99, "", busy), sees_python=True))
    if only_digests:
        sqlite3.connect(source).executescript("DELETE FROM details; UPDATE segments SET detail_bytes = 0").close()
    export(source, ALL, hidden := tmp_path / "b.rec", redact=True)

    secrets = (*function.split("."), "moonshot", "amino", "acme", "pretrain", "alice")
    assert [word for word in secrets if word not in everything_in(source)] == []
    text = everything_in(hidden)
    assert [word for word in secrets if word in text] == [] and "word-" not in text
    result = answer("analyze", hidden)
    verdict, (signal,) = only(result, "input-bound"), result["signals"]["jobs"]
    assert verdict["summary"].startswith(f"Job 70 ({signal['name']}, {signal['user']}) loses 50%")
    assert f"{frames[0]};{verdict['culprit']} (" in stallwatch("flame", hidden, "--format", "folded").stdout
    assert verdict["culprit"] in verdict["summary"] and verdict["culprit"] in verdict["remedy"]
    if not only_digests:
        assert only(answer("analyze", hidden, "--rejudge"), "input-bound")["summary"] == verdict["summary"]


@pytest.mark.parametrize("only_digests", [False, True])
def test_a_redacted_recording_shows_its_steps_and_none_of_their_names(tmp_path, only_digests):
    jobs = job(rank(70, rank=0), rank(71, rank=1), lockstep=True)
    jobs = replace(jobs, jobs=(replace(jobs.jobs[0], id="pod:team-x/fold-7"),))
    unread = JobSteps("pod:team-x/fold-7", reason="/opt/acme/libtorch_cpu.so is stripped", enable="replace /opt/acme")
    with Recorder(source := tmp_path / "a.rec") as recorder:
        training = SteppingJob(jobs).play(recorder, 60).play(recorder, 40, extra_s=0.25).play(recorder, 20)
        training.play(recorder, 60, save_every=32)
        recorder.play(3, jobs, Steps(jobs=(unread,)))
    if only_digests:
        sqlite3.connect(source).executescript("DELETE FROM details; UPDATE segments SET detail_bytes = 0").close()
    export(source, ALL, hidden := tmp_path / "b.rec", redact=True)
    with (trace := tmp_path / "b.json").open("wb") as out:
        write_trace(source, ALL, out, redact=True)

    secrets = ("team-x", "fold-7", "moonshot", "amino", "alice", "folding", "acme", "forward (")
    assert [word for word in secrets if word not in everything_in(source)] == []
    text = everything_in(hidden) + trace.read_text()
    assert [word for word in (*secrets, "word-", "text-") if word in text] == []
    (before,), result = answer("analyze", source)["signals"]["jobs"], answer("analyze", hidden)
    (after,), slowdown = result["signals"]["jobs"], only(result, "step-slowdown")
    (line,) = after["steps"]["lines"]
    assert after["steps"] | {"lines": []} == before["steps"] | {"lines": []} and after["goodput"] == before["goodput"]
    assert (line["phase"], [line["function"]]) == (slowdown["steps"]["phase"], slowdown["steps"]["functions"])
    assert "their forward phase takes" in slowdown["summary"] and f"more, in {line['function']}" in slowdown["summary"]
    assert "to write 1 GiB to /path-" in only(result, "checkpoint-stall")["summary"]
    assert "| mean step time |" in stallwatch("report", hidden).stdout
    if not only_digests:
        again = answer("analyze", hidden, "--rejudge")
        for case in ("step-slowdown", "checkpoint-stall"):
            assert only(again, case)["summary"] == only(result, case)["summary"]


@pytest.mark.parametrize("only_digests", [False, True])
def test_a_redacted_recording_shows_its_server_and_none_of_its_names(tmp_path, only_digests):
    name = "pod:team-x/fold-7"
    jobs = Jobs(jobs=(replace(job(rank()).jobs[0], id=name),))
    own = replace(OWN_METRICS.servers[0], job=name, source="http://cache.queue:8000/moonshot")
    other = replace(own, job=None, source="http://10.9.8.7:8000/metrics", kv_cache_share=1.0, span_s=1.0)
    start = JobStart(id=name, seconds=40.0, read_bytes=1 << 30, source="NFS", mount="/acme/idle disk")
    with Recorder(source := tmp_path / "a.rec") as recorder:
        recorder.play(1, jobs, Starts(jobs=(start,))).play(
            70, jobs, requests(id=name), ServerMetrics(servers=(own, other))
        )
    if only_digests:
        sqlite3.connect(source).executescript("DELETE FROM details; UPDATE segments SET detail_bytes = 0").close()
    export(source, ALL, hidden := tmp_path / "b.rec", redact=True)

    secrets = ("team-x", "fold-7", "cache.queue", "moonshot", "10.9.8.7", "acme", "idle disk")
    assert [word for word in secrets if word not in everything_in(source)] == []
    assert [word for word in (*secrets, "word-", "text-") if word in everything_in(hidden)] == []
    answers = [read_excerpt(path, ALL, ()).answer for path in (source, hidden)]
    (before,), (after,) = (one.signals.jobs for one in answers)
    assert (after.requests, after.server) == (before.requests, before.server) and after.requests.baseline_p50_s
    assert after.start == replace(before.start, read_from="NFS /path-1/path-2")
    if not only_digests:
        assert [one.summary for one in rejudge(hidden).verdicts] == [one.summary for one in answers[1].verdicts] != []


def test_a_user_whose_name_is_a_word_of_ours_is_replaced_only_as_a_user():
    redactor = Redactor()
    redactor.study(Job(id="pid:7", name="main", origin="named", user="root"))
    assert redactor.of("Job 7 (main, root) waits; run as root") == "Job 7 (process-1, user-1) waits; run as root"


class Inner(Record, frozen=True):
    name: str


class LaterJob(Job, frozen=True):
    """As a later version may have it."""

    command: str = ""
    cpus: str | None = None
    arguments: tuple[tuple[int, str], ...] = ()
    counts: dict[str, int] = {}  # noqa: RUF012
    by_rank: dict[int, list[str]] = {}  # noqa: RUF012
    inner: tuple[Inner, ...] = ()
    raw: bytes = b""
    steps: int = 0


def test_every_string_of_a_field_that_nobody_decided_on_is_replaced():
    later = LaterJob(
        id="pid:7",
        name="python",
        origin="named",
        steps=5,
        raw=b"secret",
        command="secret command",
        cpus="secret",
        arguments=((1, "secret"),),
        counts={"secret": 2},
        by_rank={0: ["secret"]},
        inner=(Inner(name="secret"),),
    )
    hidden = Redactor().of(later)
    assert "secret" not in repr(hidden) and (hidden.id, hidden.origin, hidden.steps) == ("pid:7", "named", 5)
    assert msgspec.json.decode(msgspec.json.encode(hidden), type=LaterJob) == hidden


class Row(Record, frozen=True):
    name: str
    figure: int = 0


class WiderRow(Row, frozen=True):
    owner: str = ""


class Table(Record, frozen=True):
    rows: tuple[Row, ...]


@pytest.mark.parametrize("cached_rows", [0, 100])
def test_a_table_whose_wording_recurs_keeps_its_own_figures_and_hides_each_new_name(monkeypatch, cached_rows):
    monkeypatch.setattr(walks, "CACHED_ROWS", cached_rows)
    alike = [Table((Row("ant", n), Row("", n + 1), Row("beetle", n + 2))) for n in (1, 5)]
    renamed = Table((Row("ant"), Row(""), Row("cicada")))
    mixed = Table((Row("ant"), Row(""), WiderRow("beetle", owner="dragonfly")))
    tables, redactor = [*alike, renamed, mixed, alike[0]], Redactor()
    redactor.study(tables)
    assert redactor.of("ant, beetle, cicada, dragonfly") == "text-1, text-2, text-3, text-4"
    assert [table.rows for table in redactor.of(tables)] == [
        (Row("text-1", 1), Row("", 2), Row("text-2", 3)),
        (Row("text-1", 5), Row("", 6), Row("text-2", 7)),
        (Row("text-1"), Row(""), Row("text-3")),
        (Row("text-1"), Row(""), WiderRow("text-2", owner="text-4")),
        (Row("text-1", 1), Row("", 2), Row("text-2", 3)),
    ]


def test_a_name_in_a_sentence_is_replaced_whether_or_not_a_sample_shows_it():
    redactor, verdict = Redactor(), Player().play(5, THROTTLED).outcome("cpu-quota")
    redactor.study(LaterJob(id="pid:7", name="python", origin="named", command="rank-7"))
    told = replace(
        verdict, summary="It waits for moonshot_v2 and rank-7", evidence=(Evidence("of Zürich", "acme", "", ""),)
    )
    hidden = redactor.of(replace(told, hosts=("gpu-17",)))
    assert (hidden.summary, hidden.hosts) == ("It waits for word-1 and text-1", ("host-1",))
    assert hidden.evidence == (Evidence("of word-2", "word-3", "", ""),)


@pytest.mark.parametrize("name", ["bee", "face", "Abba", "bee1", "b33f", "3f9a61c07b2e", "123456a78901", "S4X9N0M1"])
def test_a_name_that_looks_like_a_number_is_replaced_in_a_sentence(name):
    redactor = Redactor()
    redactor.study(LaterJob(id="pid:7", name="python", origin="named", command=name))
    assert redactor.of(f"It waits for {name}") == "It waits for text-1"
    assert Redactor().of(f"It waits for {name}") == "It waits for word-1"


@pytest.mark.parametrize("address", ["b8:ce:f6:01:02:0a", "0002:9031:0001:2345", "dead:beef:cafe", "fe80::bee"])
def test_hex_digits_between_colons_are_replaced_in_our_words_and_the_kernels(address):
    assert Redactor().of(f"It waits for {address}.") == "It waits for host-1."
    assert Redactor().of(Match(signature="", source="", text=f"lost {address}.")).text == "lost host-1."


@pytest.mark.parametrize(
    "text", ["0000:af:00.0: down", "00000000:CA:00.0", "af:00.1", "0000:db:00", "0xbeef", "nvme0c0n1p2", "03:55:07.25"]
)
def test_a_device_a_number_and_a_time_stay(text):
    assert Redactor().of(f"at {text}") == f"at {text}"


def test_each_rule_is_for_a_field_that_exists():
    from stallwatch.daemon.history.redaction.fields import FIELDS

    named = ((kind, name) for kind, rules in FIELDS.items() for names in rules.values() for name in names.split())
    assert [(kind, name) for kind, name in named if name not in kind.__struct_fields__] == []


def test_a_recording_of_a_real_node_keeps_all_of_our_own_words(tmp_path):
    stallwatch("export", PROJECT / "tests/recordings/format-1.rec", "--redact", "-o", hidden := tmp_path / "b.rec")
    text = everything_in(hidden)
    assert "word-" not in text and "trainer" not in text and "which is rebuilding" in text


def test_a_name_that_only_a_cases_page_has_is_not_one_of_our_own_words():
    from stallwatch.analyzers.registry import CASES
    from stallwatch.daemon.history.redaction.vocabulary import is_own_word

    assert any("DeepSeek" in text for case in CASES.values() for text in case.page.incidents)
    assert not is_own_word("deepseek")
