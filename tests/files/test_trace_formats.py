"""A trace gives one answer in every form that it comes in, and real traces give the figures of their sources."""

import gzip
import json

import pytest

from stallwatch import StallwatchError
from stallwatch.probes.files.traces import json_events, kineto, timeline
from support import wrappers
from support.command import shared
from support.files import analyzed, of_texts, raised
from support.trace_files import OF_2021, Job, reads_values

TEXT = Job(rank=3).steps(reads_values, 3).text()
WHOLE = json.loads(TEXT)


def renamed(names):
    text = TEXT
    for old, new in names.items():
        text = text.replace(f'"{old}"', f'"{new}"')
    return text


FORMS = {
    "gzip": gzip.compress(TEXT.encode()),
    "one line": json.dumps(WHOLE, separators=(",", ":")),
    "indented, with sorted keys": json.dumps(WHOLE, indent=4, sort_keys=True),
    "indented, under pdsh": wrappers.PREFIXES["pdsh"](json.dumps(WHOLE, indent=2)),
    "events first": json.dumps(dict(reversed(WHOLE.items()))),
    "reversed": json.dumps(WHOLE | {"traceEvents": WHOLE["traceEvents"][::-1]}),
    "bare array": json.dumps(WHOLE["traceEvents"]),
    "no header": TEXT.partition("\n")[2],
    "long header": json.dumps({"notes": [{"name": "x" * 100}] * 1000} | WHOLE, indent=1),
    "objects in args": TEXT.replace('"args": {}', '"args": {"a": [{"name": 1}, {"name": "}, {"}]}'),
    "UTF-16": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no mark": TEXT.encode("utf-16-le"),
    "BOM": TEXT.encode("utf-8-sig"),
    "bad bytes in a name": TEXT.encode().replace(b"gemm", b"ge\xff\x01mm"),
    "2021": renamed(OF_2021),
    "AMD": renamed({"cudaLaunchKernel": "hipExtModuleLaunchKernel", "cudaStreamSynchronize": "hipMemcpyWithStream"}),
    **{name: wrap(TEXT) for name, wrap in (wrappers.PREFIXES | wrappers.FINISHES | wrappers.WRAPS).items()},
}


def told(result):
    (read,) = result.inputs
    return [one.summary for one in result.verdicts], read.facts["step_ms"], read.facts["idle_percent"]


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    result = of_texts(tmp_path_factory.mktemp("clean"), TEXT)
    assert raised(result) == {"sync-bound"}
    return result


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_answer(tmp_path, clean, form):
    assert told(of_texts(tmp_path, FORMS[form])) == told(clean)


def test_a_name_that_is_no_text_can_be_printed(tmp_path):
    (verdict,) = of_texts(tmp_path, TEXT.replace("aten::item", r"aten::\ud800")).verdicts
    assert verdict.summary.encode().endswith(b"aten::?")


@pytest.mark.parametrize("piece_bytes", [7, 333])
def test_the_size_of_the_pieces_changes_nothing(tmp_path, monkeypatch, clean, piece_bytes):
    monkeypatch.setattr(kineto, "PIECE_BYTES", piece_bytes)
    result = of_texts(tmp_path, TEXT)
    lines = {one.verdicts[0].evidence[0].source.rpartition(":")[2] for one in (result, clean)}
    assert told(result) == told(clean) and result.inputs[0].facts["rank"] == 3 and len(lines) == 1


@pytest.mark.parametrize(
    ("text", "note"),
    [(TEXT[: len(TEXT) * 3 // 4], "is cut off"), (TEXT.replace('"aten::mm"', '"a"b"', 1), "has 1 damaged event")],
    ids=["cut", "damaged"],
)
def test_a_damaged_trace_gives_what_it_shows_and_rules_nothing_out(tmp_path, text, note):
    result = of_texts(tmp_path, text)
    assert raised(result) == {"sync-bound"} and not result.ruled_out
    assert result.inputs[0].facts["note"] == f"the trace {note}"


@pytest.mark.parametrize(
    ("data", "note"),
    [
        (b"NVIDIA Tegra Profiler Report 2025@1@1@1v0.\n\x0b\x01", "only Nsight Systems"),
        ('{"traceEvents":[{"ph":"X","pid":1,"tid":1,"ts":1,"dur":9,"name":"fusion.3"}]}', "no trace of PyTorch"),
        ('{"schemaVersion": 1, "traceEvents": []}', "has no events"),
    ],
)
def test_another_profilers_file_is_named_with_what_to_collect(tmp_path, data, note):
    result = of_texts(tmp_path, data)
    assert note in result.inputs[0].facts["note"] and "torch.profiler" in result.collect
    assert not (result.verdicts or result.ruled_out)


@pytest.mark.parametrize(
    ("module", "limit", "text", "why"),
    [
        (timeline, "MAX_EVENTS", TEXT, "profile fewer steps"),
        (timeline, "MAX_LANES", TEXT, "threads and streams"),
        (kineto, "MAX_BYTES", TEXT, "a trace may have"),
        (json_events, "MAX_DAMAGED", TEXT.replace('"dur": ', '"dur": x'), "events are damaged"),
        (json_events, "MAX_EVENT_CHARS", TEXT[:200], "an event of a trace"),
        (json_events, "MAX_HEADER_CHARS", TEXT[:100], "have to begin"),
    ],
    ids=lambda value: value if str(value).startswith("MAX") else "",
)
def test_a_trace_past_a_limit_is_refused(tmp_path, monkeypatch, module, limit, text, why):
    monkeypatch.setattr(module, limit, 2)
    with pytest.raises(StallwatchError, match=why):
        of_texts(tmp_path, text)


@pytest.mark.parametrize(
    ("name", "cases", "figure", "percent"),
    [
        ("real/trace-resnet50-a.json.gz", {"input-bound"}, "idle", 39),
        ("real/trace-resnet50-b.json.gz", set(), "idle", 16),
        ("real/trace-h100-a.json.gz", {"launch-bound"}, "idle", 84),
        ("real/trace-h100-b.json.gz", set(), "idle", 1),
        ("real/trace-mi300.json.gz", {"communication-bound"}, "exposed_communication", 64),
        ("trace-a.json", {"sync-bound"}, "idle", 38),
        ("trace-c.json", {"launch-bound"}, "idle", 89),
        ("trace-e.json", set(), "exposed_communication", 0),
        ("trace-h.json", {"communication-bound"}, "exposed_communication", 55),
    ],
)
def test_a_trace_from_the_field(name, cases, figure, percent):
    result = analyzed(shared(f"field/{name}"))
    assert raised(result) == cases and round(result.inputs[0].facts[f"{figure}_percent"]) == percent
