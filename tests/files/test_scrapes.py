"""`analyze` on saved scrapes of a server's metrics, which are simulated."""

import pytest

from stallwatch.probes.files.intake.walk import walk
from stallwatch.probes.files.registry import READERS
from support.files import ends, of_texts
from support.server_pages import llama, sglang, tgi, triton, vllm

BEFORE, AFTER = vllm(10, latency=1.0), vllm(20, latency=2.0, waiting=9)
METER = (
    "  % Total    % Received % Xferd  Average Speed   Time    Time     Time  Current\n"
    "                                 Dload  Upload   Total   Spent    Left  Speed\n"
    "\r  0     0    0     0    0     0      0      0 --:--:-- --:--:-- --:--:--     0"
)


def readings(folder, *texts):
    for number, text in enumerate(texts):
        (folder / f"file{number}").write_text(text)
    found = [reading for part in walk([str(folder)], READERS) for _, reading in part.readings]
    (sample,) = [sample for reading in found for sample in reading.samples_among(found)]
    return sample.servers


def verbose(page, time):
    headers = f"< HTTP/1.1 200 OK\r\n< date: Thu, 05 Mar 2026 {time} GMT\r\n< server: uvicorn\r\n<\r\n"
    return f"$ curl -v localhost:8000/metrics\n* Connected to localhost\n> GET /metrics HTTP/1.1\r\n{headers}{page}"


def each_line(page, before="", after=""):
    return "".join(f"{before}{line}{'' if line[0] == '#' else after}\n" for line in page.splitlines())


def only_values(page):
    return "".join(line for line in page.splitlines(keepends=True) if line.startswith("vllm"))


@pytest.mark.parametrize(
    ("texts", "span_s"),
    [
        ([BEFORE, AFTER], None),
        ([AFTER, BEFORE], None),
        ([BEFORE + AFTER], None),
        ([only_values(BEFORE + AFTER)], None),
        ([METER + BEFORE + METER + AFTER], None),
        ([f"1790000000\n{BEFORE}1790000030.5\n{AFTER}"], 30.5),
        ([f"Thu Mar  5 14:02:00 UTC 2026\n{BEFORE}", f"Thu Mar  5 14:03:00 UTC 2026\n{AFTER}"], 60),
        ([f"Thu 05 Mar 2026 11:59:30 AM UTC\n{BEFORE}", f"Thu 05 Mar 2026 12:00:30 PM UTC\n{AFTER}"], 60),
        ([f"Thu Mar  5 12:59:30 PM UTC 2026\n{BEFORE}", f"Thu Mar  5 01:00:30 PM UTC 2026\n{AFTER}"], 60),
        ([verbose(BEFORE, "14:02:00") + verbose(AFTER, "14:02:15")], 15),
        ([each_line(BEFORE, after=" 1790000000000"), each_line(AFTER, after=" 1790000020000")], 20),
        ([each_line(BEFORE, "2026-03-05T14:02:00Z ") + each_line(AFTER, "2026-03-05T14:02:10Z ")], 10),
        ([each_line(BEFORE, "gpu07: "), each_line(AFTER, "gpu07: ")], None),
        ([(BEFORE + AFTER).replace("\n", "\r\n")], None),
    ],
    ids=lambda value: "",
)
def test_two_scrapes(tmp_path, texts, span_s):
    (reading,) = readings(tmp_path, *texts)
    assert (reading.waiting, reading.finished, reading.latency_s, reading.span_s) == (9, 10, 3.0, span_s)
    assert (reading.earlier.waiting, reading.earlier.latency_s) == (3, 1.0)


def test_each_kind_of_server_is_compared_with_itself(tmp_path):
    found = readings(tmp_path, *(page(count) for count in (10, 20) for page in (sglang, triton, tgi, llama)))
    assert {one.server: one.progress for one in found} == {"SGLang": 1000, "Triton": 10, "TGI": 200, "llama.cpp": 250}
    assert found[0].preemptions == 2


@pytest.mark.parametrize("texts", [[AFTER], [vllm(30) + AFTER], [vllm(10, started=1.6e9), AFTER]], ids=range(3))
def test_one_scrape_since_a_restart_gives_its_gauges_and_asks_for_another(tmp_path, texts):
    result = of_texts(tmp_path, *texts)
    assert result.inputs[-1].facts.items() >= {"server": "vLLM", "running": 4, "waiting": 9, "kv_cache": "50%"}.items()
    assert "/metrics` twice" in result.collect
    assert {one.finished for one in readings(tmp_path)} == {None}


@pytest.mark.parametrize("cut", ["vllm:e2e_request_latency_seconds_sum", "# HELP vllm:time_to", "00\n# HELP vllm:iter"])
def test_what_a_cut_scrape_lacks_is_not_taken_for_zero(tmp_path, cut):
    (reading,) = readings(tmp_path, BEFORE.partition(cut)[0], AFTER)
    assert reading.latency_s is None and reading.finished in (None, 10) and reading.generated_tokens in (None, 1000)


@pytest.mark.parametrize(
    ("later", "end"), [({}, "ruled out"), ({"cache": 0.99, "preempted": 40}, "risk"), ({"latency": 5.0}, "risk")]
)
def test_two_scrapes_are_judged(tmp_path, later, end):
    assert ends(of_texts(tmp_path, vllm(100), vllm(200, **later)))["request-latency"] == end
