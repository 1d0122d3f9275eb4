"""`accept` on long logs, which are read by the shapes of their lines. That must give what reading each figure does."""

import random
import re
from itertools import islice

import pytest

from stallwatch.cli.offline.results import read_runs
from stallwatch.config import Config
from stallwatch.errors import StallwatchError
from stallwatch.probes.files.intake import text as intake
from stallwatch.probes.files.intake.shapes import KnownShapes
from stallwatch.probes.files.reader import Block
from stallwatch.probes.files.results import training
from stallwatch.probes.files.results.step_times import MAX_EXACT_STEPS, StepTimes, steady_time
from support.training_logs import STYLES, steps

# Each # is a random digit.
FORMS = (
    *("step_time: #.###", "step_time: 0,###", "step_time: #,###", "step_time: #,##", "step_time: #m##s"),
    *("step_time: #.#e-0#", "step_time: #.# #/#", "step_time: 0:0#.##", "step_time: ##µs", "step_time: ## parsecs"),
    *("step_time=#", "step_time=.#", "eval step_time=9#", "#.##it/s", "#.##s/it", "#/#0 [00:##<00:##, #.##it/s]"),
    *("tokens/s: #,###", "tokens/s: #,###,###", "tokens/s: #.#k", "step # ### tokens/s", "speed # ### tokens/s"),
    *("tps: #", "tps: # ###", "throughput: ##.# samples/s", "throughput: ##.# GB/s", "İ step_time=#.# step_time=##"),
)


def read(text, reader=training.TrainingLog):
    """The figures of a log that comes in blocks of 300 lines."""
    log, lines = reader("log"), text.splitlines(keepends=True)
    for at in range(0, len(lines), 300):
        log.feed(Block("".join(lines[at : at + 300]), range(at + 1, at + 302)))
    found = log.finish()
    return found and (found.facts, found.unreadable, [(one.name, one.unit, one.shape) for one in found.measures]), [
        value for one in (found.measures if found else ()) for value in (*one.values, one.seconds)
    ]


def assert_read_alike(monkeypatch, text, reader=training.TrainingLog):
    by_shape = read(text, reader)
    with monkeypatch.context() as patch:
        patch.setattr(training.TrainingLog, "_read_by_shape", lambda *_: False)
        singly = read(text, reader)
    assert by_shape == (singly[0], pytest.approx(singly[1], rel=1e-9))


@pytest.mark.parametrize("seed", range(len(FORMS)))
def test_any_mix_of_notations_is_read_alike(monkeypatch, seed):
    dice = random.Random(seed)
    forms = [FORMS[seed]] * dice.choice((1, 500)) + dice.sample(FORMS, dice.randrange(3))
    text = re.sub("#", lambda _: dice.choice("0123456789"), "\n".join(dice.choices(forms, k=700)))
    assert_read_alike(monkeypatch, text)


@pytest.mark.parametrize("pattern", [r"time ([\d.]+ms)", r"iter \d*5: .*time (\S+),", r"%\s+iter \d+: loss (\S+),"])
def test_a_pattern_of_the_users_is_read_alike(monkeypatch, pattern):
    text = "".join(line for _, line in islice(steps(STYLES["nanogpt"]), 700))
    assert_read_alike(monkeypatch, text, training.with_pattern(re.compile(pattern), is_time=True))


@pytest.mark.parametrize("style", ["megatron", "torchtitan", "tqdm", "keras"])
def test_a_long_log_gives_its_step_time_with_few_figures_read_singly(tmp_path, monkeypatch, style):
    times, lines = zip(*islice(steps(STYLES[style]), 3000), strict=True)
    (path := tmp_path / "log").write_text("".join(lines))
    singly, read_figure = [], training.read_figure
    monkeypatch.setattr(training, "read_figure", lambda *given: singly.append(1) or read_figure(*given))
    first = read_runs([str(path)], Config()).measures[0]
    assert (first.values[0] if first.is_time else 4096 / first.values[0]) == pytest.approx(
        steady_time(times), rel=0.002
    )
    assert len(singly) < 1000


def read_file(path):
    try:
        runs = read_runs([str(path)], Config())
    except StallwatchError as error:
        return str(error), []
    verdicts = [(one.case, one.kind, one.summary, one.evidence) for one in runs.seen.verdicts]
    names = [(one.name, one.unit, one.shape) for one in runs.measures]
    return (names, verdicts), [one.values[0] for one in runs.measures]


@pytest.mark.parametrize(
    ("style", "late_line", "shown"),
    [
        ("torchtitan", "", "tps"),
        ("json_lines", "", "tokens/s"),
        ("torchtitan", "world_\x1b[1msize\x1b[m = 64\n", "'ranks': '64'"),
        ("torchtitan", "tps: 9\x1b[1m,8\x1b[m70\n" * 40, "tps"),
        ("torchtitan", "tps: \x1b7 12\x1b8\n" * 40, "tps"),
        ("torchtitan", "\x1b[31mTraceback\x1b[0m (most recent call last):\n", "crashed"),
        ("torchtitan", "NVRM\x1b[m: \x1b[1mXid\x1b[m (PCI:0000:3b:00): 79, GPU has gone.\n", "gpu-fault"),
    ],
    ids=["colours", "JSON", "a setting", "in a number", "other escapes", "a traceback", "another reader's mark"],
)
def test_pieces_that_are_not_cleaned_are_read_alike(tmp_path, monkeypatch, style, late_line, shown):
    lines = [line for _, line in islice(steps(STYLES[style]), 1500)]
    if style == "json_lines":  # so that small pieces repeat their shapes
        lines = lines[:30] * 50
    (path := tmp_path / "log").write_text("".join([*lines[:1000], late_line, *lines[1000:]]))
    monkeypatch.setattr(intake, "CHUNK_BYTES", 30_000)
    blocks, block = [], KnownShapes.block
    monkeypatch.setattr(KnownShapes, "block", lambda *given: blocks.append(block(*given)) or blocks[-1])
    by_shape = read_file(path)
    assert sum(map(bool, blocks)) > 3 and shown in str(by_shape)
    monkeypatch.setattr(training.TrainingLog, "reads_shapes", False)
    cleaned = read_file(path)
    assert by_shape == (cleaned[0], pytest.approx(cleaned[1], rel=1e-9))


def test_a_slowdown_counts_however_late_it_comes():
    times = [9.0] * 50 + [1.0, 1.0, 1.0, 1.2] * 300_000 + [2.0] * 300_000
    times[700_000::50_000] = [600.0] * 17
    assert len(times) > MAX_EXACT_STEPS
    (kept := StepTimes()).extend(times)
    assert (len(kept), kept.steady()) == (len(times), pytest.approx(steady_time(times), rel=0.001))


def test_a_line_past_the_limit_is_refused_also_in_a_folder(tmp_path):
    (tmp_path / "good").write_text("step_time=1\n" * 20)
    (tmp_path / "long").write_text("step_time=1\n" + "step_time=1 " * 900_000)
    with pytest.raises(StallwatchError, match="long: refused: line 2 is over 8 MiB"):
        read_runs([str(tmp_path)], Config())
