"""`report` and `diff` on simulated samples, read by a Markdown parser and by a real browser."""

import json
import re
import xml.etree.ElementTree as ElementTree

import pytest
from markdown_it import MarkdownIt

from stallwatch.cli.reports.changes import changed_waits
from stallwatch.config import Config, PriceConfig
from stallwatch.samples import Holder, Iommu
from stallwatch.samples.devices import Gpu, Gpus, PcieLink
from support.browser import chromium, seen
from support.command import answer, assert_one_line, shared, stallwatch
from support.history import CALM, CROWDED, Recorder, at
from support.marks import needs
from support.samples import job, profile, rank

NAME = "</script><img src=x onerror=alert(1)>`|[a](b)\x1b[2J;x"
SHOWN = NAME.replace("\x1b", "\\x1b")


@pytest.fixture(scope="module")
def incident(tmp_path_factory):
    path, gpu = tmp_path_factory.mktemp("report") / "incident.rec", {"accelerators": ("0000:10:00.0",)}
    held = rank(running=0.5, cpu_wait=0.5, holders=(Holder(pid=9, name=NAME, wait_s=0.5),), **gpu)
    stacks = profile((30, "ksys_read;copy"), (10, "spin", {"name": NAME, "pid": 9, "tid": 9}))
    waiting = profile((100_000, "do_futex")).stacks
    with Recorder(path, Config(price=PriceConfig(gpu_hour=36)), host=NAME, configuration={"kernel": NAME}) as recorder:
        recorder.play(400, job(rank(**gpu)), profile((40, "ksys_read;copy"))).play(
            200, job(held, waiting=waiting), stacks
        )
        recorder.offset_s = -3600
        recorder.play(200, job(rank(**gpu)))
    return path


def test_the_markdown_has_the_answer_and_names_stay_text(incident):
    text = stallwatch("report", incident).stdout
    tokens = [
        child for token in MarkdownIt("js-default", {"html": True}).parse(text) for child in token.children or [token]
    ]
    assert not {token.type for token in tokens} & {"html_inline", "html_block", "link_open", "image"}
    words = "".join(token.content for token in tokens)
    for phrase in (
        f"lost 100 s to competition for the CPUs from {SHOWN}",
        f"The time was lost “waiting for CPU 0, held by {SHOWN}",
        "GPU-hours lost: 0.0278",
        "USD lost: 1.00",
    ):
        assert phrase in words
    assert "the clock was set from" in words and "\x1b" not in text and len(text) < 30_000
    (bar,) = re.findall(r"cpu-contention \| `(.+?)`", text)
    assert bar.index("█") in (15, 16) and bar.count("█") in (9, 10)
    assert (
        "50 s (0.0139 GPU-hours, 0.50 USD) lost in this period, 50% of the job's time; 100 s with the time outside it"
        in stallwatch("report", incident, "--since", at(501), "--until", at(600)).stdout
    )


DRIVER = """<iframe src="page.html" width="1200" height="900"></iframe><pre></pre><script>
document.querySelector("iframe").onload = ({target}) => {
  const page = target.contentDocument, view = target.contentWindow, [offCpu, onCpu] = page.querySelectorAll("figure");
  const width = (name) => onCpu.querySelector(`[data-name="${name}"] rect`).getBoundingClientRect().width;
  const before = width("spin"), field = onCpu.querySelector("input");
  onCpu.querySelector('[data-name="spin"]').dispatchEvent(new MouseEvent("click"));
  field.value = "COPY";
  field.dispatchEvent(new Event("input"));
  const seen = [
    page.querySelector("h1").textContent, page.querySelectorAll("img, script").length,
    [...page.querySelectorAll(".guilty")].map((frame) => frame.dataset.name), Math.round(width("spin") / before),
    [onCpu, offCpu].map((figure) => figure.querySelector(".matched").textContent.trim()),
    view.performance.getEntriesByType("resource").length, page.documentElement.scrollWidth <= 1200,
    view.getComputedStyle(page.body).backgroundColor,
  ];
  document.querySelector("pre").textContent = "SEEN" + JSON.stringify(seen);
};</script>"""


@needs("chromium")
def test_the_page_works_in_a_browser_in_light_and_dark_and_prints(incident, tmp_path):
    stallwatch("report", incident, "-o", page := tmp_path / "page.html")
    (driver := tmp_path / "driver.html").write_text(DRIVER)
    heading, *rest, light = seen(driver, "--allow-file-access-from-files")
    assert SHOWN in heading and rest == [1, [SHOWN.replace(";", ":")], 12, ["Matched: 91.7%", ""], 0, True]
    dark = seen(driver, "--allow-file-access-from-files", "--blink-settings=preferredColorScheme=0")[-1]
    assert (light, dark) == ("rgb(255, 255, 255)", "rgb(20, 24, 29)")
    chromium(page, f"--print-to-pdf={tmp_path / 'page.pdf'}")
    assert 1 <= len(re.findall(rb"/Type /Page\b", (tmp_path / "page.pdf").read_bytes())) <= 4


def test_it_reports_on_collected_files(tmp_path):
    source = shared("corpus/perf-script/arm64-smmu-strict.perf.txt")
    assert not stallwatch("report", source, "-o", tmp_path / "a.html").returncode
    page = (tmp_path / "a.html").read_text()
    assert f"{source}:" in page and 'class="frame guilty" data-name="arm_smmu_cmdq_issue_cmdlist"' in page
    assert "RISK iommu-contention" in stallwatch("report", "-", input=source.read_text()).stdout
    assert_one_line(stallwatch("report", source, "-o", tmp_path / "a.pdf"), 2, ".html or .md")
    assert_one_line(stallwatch("report", source, "--since", "1h"), 1, "recording")


def node(path, number, *samples, width=16, arguments="iommu=pt", kernel="6.8.0"):
    link = PcieLink(speed_gts=(2.5, 32)[number % 2], width=width, max_speed_gts=32, max_width=width)
    gpus = Gpus(gpus=(Gpu(address=f"0000:{number}0:00.0", uuid=f"GPU-{number}", name="H100", link=link),))
    with Recorder(
        path, host=f"gpu-{number}", configuration={"kernel": kernel, "kernel_arguments": arguments}
    ) as recorder:
        recorder.play(20, gpus, *samples)
    return path


def test_equal_nodes_are_unchanged_and_a_slow_one_tells_the_most_telling_first(tmp_path):
    good = node(tmp_path / "good", 1, CALM, Iommu(groups={"identity": 40}), profile((9, "a")))
    twin = node(tmp_path / "twin", 2, CALM, Iommu(groups={"identity": 41}), profile((9, "a")))
    said = stallwatch("diff", good, twin).stdout
    assert "the host is unchanged; look at the workload" in said and answer("diff", good, twin)["changes"] == []
    others = {"width": 8, "arguments": "nosmt", "kernel": "6.9.0"}
    slow = node(tmp_path / "slow", 3, CROWDED, Iommu(groups={"DMA": 40}), profile((3, "a"), (6, "b")), **others)
    result = answer("diff", good, slow, "-o", tmp_path / "diff.svg")
    assert [change["name"] for change in result["changes"]] == [
        *("cpu-contention", "iommu_mode", "gpu_links", "iommu", "nosmt", "kernel", "running", "cpu_wait", "a", "b")
    ]
    frames = {g.get("data-name"): g for g in ElementTree.parse(tmp_path / "diff.svg").findall("{*}g")}
    fills = [frames[name].find("{*}rect").get("fill") for name in ("a", "b", "python")]
    assert (
        fills == ["#5496f0", "#f06054", "#e2e2e2"]
        and "0.000 s a second in A, 0.061 in B" in frames["b"].find("{*}title").text
    )

    saved = tmp_path / "good.json"
    saved.write_bytes(("$ stallwatch check --json\r\n" + stallwatch("analyze", good, "--json").stdout).encode("utf-16"))
    assert answer("diff", saved, slow)["changes"] == result["changes"][:-2]
    assert "holds no profile" in stallwatch("diff", saved, slow, "-o", tmp_path / "none.svg").stderr
    saved.write_text(json.dumps(answer("analyze", good), sort_keys=True)[:500])
    assert_one_line(stallwatch("diff", saved, slow), 1, saved, "not a whole answer")


def test_two_times_of_one_history(incident, tmp_path):
    before, during = (f"{incident}@{at(first)}..{at(first + 99)}" for first in (101, 451))
    result = answer("diff", before, during, "-o", tmp_path / "diff.html")
    assert result["host_changed"] and result["changes"][0]["b"] == "stall of 50%"
    page = (tmp_path / "diff.html").read_text()
    assert page.count("<script") == 1 and "<img" not in page and 'data-name="spin"' in page
    assert_one_line(stallwatch("diff", before, "01:00..soon"), 2, "'soon'")
    assert_one_line(stallwatch("diff", before, "../gone.rec"), 1, "no such file")


def test_a_comparison_leaves_out_the_waits_that_did_not_change():
    before, after = {"idle": 1000, "read": 10, "gone": 5}, {"idle": 1980, "read": 900, "new": 7}
    assert changed_waits(before, after, (1, 2)) == ({"read": 10, "gone": 5}, {"read": 900, "new": 7})


def test_what_cannot_be_compared_is_not_called_unchanged(tmp_path):
    (blank := tmp_path / "blank.json").write_text(
        '{"schema": 1, "host": "a", "time": "2026-01-01T00:00:00Z", "verdicts": []}'
    )
    with Recorder(tmp_path / "b") as recorder:
        recorder.play(9, CALM)
    result = answer("diff", blank, tmp_path / "b")
    assert result["host_changed"] is None and "cpu-quota" in result["not_compared"]


def test_a_stall_that_grew_is_a_change_and_a_report_gives_its_share_of_the_range(tmp_path):
    with Recorder(path := tmp_path / "a") as recorder:
        recorder.play(100, job(rank(running=0.85, quota=0.15))).play(100, job(rank(running=0.2, quota=0.8)))
    (change, *_) = answer("diff", f"{path}@{at(11)}..{at(90)}", f"{path}@{at(111)}..{at(190)}")["changes"]
    assert (change["a"], change["b"]) == ("stall of 15%", "stall of 80%")
    assert re.findall(r"\d+%", change["summary"]) == ["15%", "80%"]
    report = stallwatch("report", path, "--since", at(11), "--until", at(90)).stdout
    assert "Job 8812 is losing time to a CPU quota" in report and "Job 8812 loses time" in report
    assert "12 s lost in this period, 15% of the job's time; 95 s with the time outside it" in report


def test_a_line_on_a_verdict_gives_one_share(tmp_path):
    with Recorder(path := tmp_path / "a") as recorder:
        recorder.play(50, CALM).play(50, job(rank(running=0.9, quota=0.1))).play(10, job(rank(running=0.2, quota=0.8)))
    difference = answer("diff", f"{path}@{at(1)}..{at(40)}", f"{path}@{at(41)}..{at(110)}")
    assert re.findall(r"[\d.]+%", difference["summary"]) == ["19%"]
    assert [
        line.count("%") for line in stallwatch("report", path).stdout.splitlines() if " los" in line and "%" in line
    ][:3] == [1, 1, 1]


def test_reports_give_each_ranks_number_and_the_jobs_user(tmp_path):
    ranks = (rank(4711, rank=8), rank(4712, rank=9), rank(4713))
    with Recorder(path := tmp_path / "a") as recorder:
        recorder.play(10, job(*ranks, user="alice"))
    stallwatch("report", path, "-o", page := tmp_path / "report.html")
    for text in (stallwatch("analyze", path).stdout, stallwatch("report", path).stdout, page.read_text()):
        assert "slurm:8812 (python, alice)" in text and "rank 9 (PID 4712)" in text
    assert "rank PID 4713" in page.read_text()


def test_a_wait_that_no_case_could_check_is_not_put_down_to_the_workload(tmp_path):
    a, b = node(tmp_path / "a", 1, CALM), node(tmp_path / "b", 2, job(rank(running=0.4, disk=0.6)))
    assert "storage-latency is unchecked" in answer("diff", a, b)["summary"]


def test_faults_of_one_case_are_told_apart_and_never_called_healthy(tmp_path):
    for name, (address, code) in {"a": ("3b", 79), "same": ("5e", 79), "other": ("3b", 48)}.items():
        (tmp_path / name).write_text(f"[ 51.1] NVRM: Xid (PCI:0000:{address}:00): {code}, pid=1, text\n")
    assert answer("diff", tmp_path / "a", tmp_path / "same")["summary"].endswith("both have gpu-fault")
    assert "another risk in B" in answer("diff", tmp_path / "a", tmp_path / "other")["summary"]


@pytest.mark.parametrize("ends", [57, 59, 60, 61])
def test_a_stall_that_ends_with_a_stored_minute_has_its_bar(tmp_path, ends):
    with Recorder(tmp_path / "edge.rec") as recorder:
        recorder.play(ends - 30, CALM).play(30, CROWDED).play(120 - ends, CALM)
    (bar,) = re.findall(r"cpu-contention \| `(.+?)`", stallwatch("report", tmp_path / "edge.rec").stdout)
    assert 0 <= bar.count("█") - len(bar) / 4 <= 2  # it may touch a cell at each end
