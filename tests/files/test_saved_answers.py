"""Answers that `check --json` saved."""

import json
from pathlib import Path

import pytest

from stallwatch.cli.offline.analysis import AnalyzeOptions
from stallwatch.cli.offline.inputs import read_inputs
from stallwatch.config import Config

SAVED = json.loads((Path(__file__).parents[1] / "recordings/format-1.json").read_text())["answer"]
del SAVED["signals"]  # that file keeps only some fields of each, so they are not as `check --json` prints them


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_an_answer_of_format_1_is_read(tmp_path, encoding):
    (path := tmp_path / "saved.json").write_text(f"\ufeff{json.dumps(SAVED)}", encoding)
    answer = read_inputs([str(path)], AnalyzeOptions(Config())).answer
    assert [one.summary for one in answer.verdicts] == [one["summary"] for one in SAVED["verdicts"]]
