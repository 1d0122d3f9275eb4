"""The manual agrees with the code."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from itertools import pairwise, takewhile
from pathlib import Path
from types import SimpleNamespace

import click
import msgspec
import pytest
from click.testing import CliRunner
from markdown_it import MarkdownIt
from msgspec.structs import replace

from lab.scenarios import storage
from stallwatch.analyzers.registry import CASES, read_limits
from stallwatch.cli import main
from stallwatch.cli.pages import markdown
from stallwatch.config import Config, read_section
from stallwatch.probes.registry import PROBES, check_probe_names
from stallwatch.schema.verdicts import Answer, Verdict
from support.command import PROJECT, STALLWATCH, answer
from support.examples import DEMO, write_shown_examples
from support.history import CALM, THROTTLED, Recorder
from support.marks import needs, needs_ebpf
from support.pauses import paused, snapshot, waiting
from support.samples import START
from support.step_signals import recording

DOCS = PROJECT / "docs"
PAGES = {
    page: MarkdownIt("commonmark").enable("table").parse(page.read_text())
    for page in (
        PROJECT / "README.md",
        PROJECT / "CONTRIBUTING.md",
        PROJECT / "CHANGELOG.md",
        *sorted(DOCS.glob("*.md")),
    )
}
FIGURES = ("accuracy.md", "performance.md")
# These need other nodes, Slurm, a server or a terminal, never end, or change the machine.
ONLY_PARSED = re.compile(r"stallwatch (top|watch|daemon|service|slurm)| -w |--server-metrics")


def blocks(language, *pages):
    return [token.content for page in pages or PAGES for token in PAGES[page] if token.info == language]


def inline(page, kind):
    return [child for token in PAGES[page] for child in token.children or () if child.type == kind]


def lines_of(block):
    return [re.sub(r" +#.*", "", line) for line in block.replace("\\\n", "").splitlines()]


def shell_lines():
    return list(dict.fromkeys(line for block in blocks("sh") for line in lines_of(block)))


def code_spans():
    return list(dict.fromkeys(span.content for page in PAGES for span in inline(page, "code_inline")))


def calls_of(program, line):
    """The arguments of each call, also inside `$(...)` and after `sudo` or `--`."""
    for part in (line, *re.findall(r"\$\((.*?)\)", line)):
        if found := re.search(rf"(?:^|\| |sudo |-- |^\S*/bin/){program}( .*)", part):
            yield list(takewhile(lambda word: word not in ("|", ">", "&&"), shlex.split(found[1])))


def parse(words):
    command = main.stallwatch
    while isinstance(command, click.Group):
        name, *words = words
        command = command.get_command(None, name) or pytest.fail(f"there is no command {name}")
    command.make_context("stallwatch", words)


def test_each_command_line_parses():
    in_blocks, in_text = (
        [words for one in some for words in calls_of("stallwatch", one)] for some in (shell_lines(), code_spans())
    )
    assert len(in_blocks) > 30 and len(in_text) > 15
    for words in (*in_blocks, *(words for words in in_text if len(words) > 1 and "--help" not in words)):
        parse(words)
    assert {words[0] for words in in_text} <= {*main.COMMANDS, "--help"}


def test_each_command_and_its_flags_are_in_the_table():
    table = "".join(re.findall(r"(?m)^\| `.*\n", (DOCS / "commands.md").read_text().partition("\n## ")[0]))
    for name in main.COMMANDS:
        (usage,) = re.findall(rf"(?m)^\| (`{name}\b.*?`) \| ", table)
        command = main.stallwatch.get_command(None, name)
        flags = {
            flag for one in (command, *getattr(command, "commands", {}).values()) for p in one.params for flag in p.opts
        }
        assert set(re.findall(r"(?<![\w-])-[\w-]+", usage)) - {"--"} <= flags, name


def test_each_make_target_exists():
    lines = [*shell_lines(), *code_spans()]
    named = {word for line in lines for words in calls_of("make", line) for word in words if "=" not in word}
    assert {"run", "test"} < named <= set(re.findall(r"(?m)^([\w-]+):", (PROJECT / "Makefile").read_text()))


def test_each_link_leads_somewhere_and_the_readme_lists_each_page():
    def anchors(page):
        titles = (after.content for token, after in pairwise(PAGES[page]) if token.type == "heading_open")
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    def targets(page):
        links = (one.attrs.get("href") or one.attrs["src"] for one in inline(page, "link_open") + inline(page, "image"))
        parts = (link.partition("#") for link in links if "://" not in link)
        return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in parts]

    for page in PAGES:
        for target, anchor in targets(page):
            assert target.exists() and (not anchor or anchor in anchors(target)), (page.name, target, anchor)
    assert set(PAGES) - {target for target, _ in targets(PROJECT / "README.md")} == {PROJECT / "README.md"}


def test_each_source_path_exists():
    source = r"(core|probes|analyzers|daemon|cli|tests|benchmarks|deploy)/[\w/.-]*"
    paths = [span for span in code_spans() if re.fullmatch(source, span) and "ram_low" not in span]
    assert len(paths) > 30 and [path for path in paths if not (PROJECT / path).exists()] == []


def test_the_map_names_each_folder_and_none_is_crowded():
    page = (DOCS / "architecture.md").read_text()
    for top in ("core", "probes", "analyzers", "daemon", "cli"):
        assert [
            path.parent for path in (PROJECT / top).glob("*/__init__.py") if f"`{path.parent.name}/`" not in page
        ] == []
        for folder in (path.parent for path in (PROJECT / top).rglob("__init__.py")):
            assert len(list(folder.glob("*.py"))) <= 20 or folder.name in ("cases", "commands"), folder


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    return write_shown_examples(tmp_path_factory.mktemp("examples"))


@pytest.fixture
def printed(examples, monkeypatch):
    """Runs a command among the example files, in UTC and 100 columns wide, and returns its output."""
    with monkeypatch.context() as patch:
        patch.chdir(examples)
        patch.setenv("TZ", "UTC")
        patch.setenv("COLUMNS", "100")
        time.tzset()
        yield lambda *words: CliRunner().invoke(main.stallwatch, list(map(str, words)), catch_exceptions=False).stdout
    time.tzset()


def is_excerpt(shown, output):
    """A line of three dots stands for any lines that were left out."""
    pieces = map(re.escape, re.split(r"(?m)^\.\.\.\n", shown))
    return re.search("(?ms)^" + ".*?^".join(pieces), output) is not None


def test_the_output_that_is_shown_under_a_command_is_its_own(printed):
    sessions = [block.split("\n", 1) for block in blocks("console")]
    assert len(sessions) > 4
    for command, shown in sessions:
        output = printed(*shlex.split(command.removeprefix("$ stallwatch ")))
        assert is_excerpt(shown, output), f"{command}\n{output}"


def test_the_output_that_is_shown_for_a_live_node_is_that_of_a_recording(printed):
    outputs = [printed("analyze", path) for path in (DEMO, DEMO.with_name("demo-server.rec"), "hang.rec")]
    outputs += [re.sub(r", id \w+", "", output) for output in outputs]  # only the past is shown with ids
    shown = blocks("text", *(page for page in PAGES if page.name not in FIGURES))
    assert len(shown) > 5
    assert [block for block in shown if not any(is_excerpt(block, output) for output in outputs)] == []


def test_the_demos_remedies_are_todays():
    def remedies(*options):
        verdicts = answer("analyze", DEMO, *options)["verdicts"]
        return {one["case"]: re.sub(r"[\d.]+", "N", one["remedy"]) for one in verdicts if one["kind"] == "stall"}

    assert remedies() == remedies("--rejudge") != {}


def test_the_readmes_figures_stand_on_the_pages_that_give_their_method():
    def figures(text):
        return set(re.findall(r"\d+ of \d+|\d+(?:\.\d+)?%|\d+ MiB", " ".join(text.split())))

    section = (PROJECT / "README.md").read_text().partition("## Accuracy and overhead")[2].partition("\n## ")[0]
    measured = figures("".join((DOCS / name).read_text() for name in FIGURES))
    assert len(figures(section)) > 2 and figures(section) - measured == set()


def last_night(folder):
    """A history with a calm 00:45 and a stall at 01:50. Returns a zone in which it is now 03:00, and the stall's id."""
    now = int(time.time())
    folder.mkdir()
    with Recorder(folder / "stallwatch.db") as recorder:
        recorder.offset_s = now - 135 * 60 - START
        recorder.play(8, CALM).second += 65 * 60
        recorder.play(8, THROTTLED)
    behind_s = (now - 3 * 3600) % 86400
    return time.strftime("<NIGHT>+%H:%M:%S", time.gmtime(behind_s)), next(iter(recorder.given))


@needs_ebpf
def test_the_commands_run_against_a_daemon_and_files(stage, examples):
    folder = shutil.copytree(examples, stage.folder / "work")
    (folder / "train.py").write_text("print('step 1')\n")
    (folder / "all_reduce_perf").write_text("#!/bin/sh\ncat good.log\n")
    (folder / "all_reduce_perf").chmod(0o755)
    for name in ("run1.rec", "run2.rec"):
        recording(folder / name, (4, 5))
    (zone, verdict), job = last_night(stage.folder / "state"), stage.workload("half_busy")
    stage.daemon("--pid", job.pid, "--config", stage.config("interval_s = 0.2"))
    path = f"{folder}:{Path(STALLWATCH).parent}:{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "TZ": zone, "STALLWATCH_SOCKET": str(stage.socket)}

    def run(*command, **options):
        return subprocess.run(command, capture_output=True, text=True, cwd=folder, env=environment, **options)

    def run_in_order(lines):
        for line in lines:
            typed = line.replace("4711", str(job.pid)).replace("3f9a61c07b2e", verdict)
            done = run("sh", "-c", typed.replace("--duration 1m", "--duration 1s"))
            statuses = (0, 3, 4, 5) if "--require" in line else (0, 3, 4)  # another block may have paused the GPUs
            assert done.returncode in statuses, (line, done.stderr)
            written = [folder / name for name in re.findall(r"(?:-o|--save|--junit) (\S+)", line)]
            assert all(file.stat().st_size for file in written) and (written or done.stdout), line

    # A block's lines may depend on each other. Separate blocks do not, and most of their time is spent waiting.
    spans = [[span] for span in code_spans() if len(span.split()) > 2 and span not in shell_lines()]
    scripts = [
        [line for line in lines if line.startswith("stallwatch ") and not ONLY_PARSED.search(line)]
        for lines in (*map(lines_of, dict.fromkeys(blocks("sh"))), *spans)
    ]
    assert sum(map(len, scripts)) > 25
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run_in_order, scripts))

    (client,) = blocks("python", DOCS / "api.md")
    script = f"import stallwatch.wire; stallwatch.wire.DEFAULT_SOCKET = {str(stage.socket)!r}\n{client}"
    run(sys.executable, "-c", script, check=True)


def test_the_case_in_contributing_passes_its_tests(monkeypatch):
    case, tests = {}, {}
    for block, names in zip(blocks("python", PROJECT / "CONTRIBUTING.md"), (case, tests), strict=True):
        exec(block, names)
    monkeypatch.setitem(CASES, case["CASE"].id, case["CASE"])
    assert len([test() for name, test in tests.items() if name.startswith("test_")]) == 3


def test_the_scenario_in_the_lab_page_is_one():
    (block,) = blocks("python", DOCS / "lab.md")
    (function, _, scenario), names = block.rpartition("\n\n"), vars(storage).copy()
    exec(function, names)
    assert eval(scenario, names).cases == ("storage-latency",)


@needs("systemd-analyze")
def test_the_units_have_the_scores_that_are_stated(tmp_path):
    page = (DOCS / "service.md").read_text()
    stated = re.search(r"on (systemd \d+)", page)[1]
    if not subprocess.check_output(["systemd-analyze", "--version"], text=True).startswith(f"{stated} "):
        pytest.skip(f"the scores are those of {stated}, and each version weighs differently")
    rows = re.findall(r"(?m)^\| `(.*)` \| (\d\.\d) \|$", page)
    assert {files for files, _ in rows} >= {unit.name for unit in (PROJECT / "systemd").glob("*.service")}
    for files, score in rows:
        names = files.split("`, `")
        (unit := tmp_path / names[0]).write_text("".join((PROJECT / "systemd" / name).read_text() for name in names))
        printed = subprocess.check_output(["systemd-analyze", "security", "--offline=true", unit], text=True)
        assert re.search(r"exposure level for \S+ ([\d.]+)", printed)[1] == score, names


def test_the_operators_script_cancels_only_a_long_hang(monkeypatch):
    (block,), cancelled = blocks("python", DOCS / "hung-job.md"), []
    monkeypatch.setattr(subprocess, "run", lambda command, **_: cancelled.append(command))
    (verdict,) = paused(waiting(0), snapshot(1, "lock")).answer().verdicts
    for one in (verdict, replace(verdict, lost=replace(verdict.lost, seconds=700))):
        client = SimpleNamespace(check=lambda one=one: SimpleNamespace(verdicts=[one]))
        monkeypatch.setattr("stallwatch.Client", lambda client=client: nullcontext(client))
        exec(block, {})
    assert cancelled == [["scancel", "8812"]]


def test_no_python_example_goes_untried():
    assert {page.name for page in PAGES if blocks("python", page)} == {
        "CONTRIBUTING.md",
        "api.md",
        "hung-job.md",
        "lab.md",
    }


def test_the_index_of_cases_is_up_to_date():
    assert (DOCS / "cases.md").read_text() == markdown(), "run make docs"


def test_the_config_examples_load_and_the_first_is_the_defaults():
    examples = blocks("toml", DOCS / "configuration.md") + blocks("toml")
    configs = [read_section(Config, msgspec.toml.decode(block)) for block in examples]
    for config in configs:
        read_limits(config)
        check_probe_names(config)
    assert configs[0] == Config()


def test_the_table_of_probes():
    rows = re.findall(
        r"^\| `([\w-]+)` \|.*\| (\d+) \| ([\d.]+) s \|$", (DOCS / "configuration.md").read_text(), re.MULTILINE
    )
    assert rows == [(probe.name, str(probe.ticks), f"{probe.deadline_s:g}") for probe in PROBES]


def test_each_public_field_is_described():
    text = (DOCS / "api.md").read_text()
    assert [name for kind in (Answer, Verdict) for name in kind.__struct_fields__ if f"`{name}`" not in text] == []
