"""The manual agrees with the code."""

import re

import msgspec

from stallwatch.analyzers.registry import read_limits
from stallwatch.cli.pages import markdown
from stallwatch.config import Config, read_section
from stallwatch.probes.registry import PROBES, check_probe_names
from stallwatch.verdicts import Answer, Verdict
from support.command import PROJECT

DOCS = PROJECT / "docs"


def test_the_cases_page_is_what_explain_prints():
    assert (DOCS / "cases.md").read_text() == markdown(), "run make docs"


def test_the_config_examples_load_and_the_first_is_the_defaults():
    blocks = re.findall(r"```toml\n(.*?)```", (DOCS / "configuration.md").read_text(), re.DOTALL)
    configs = [read_section(Config, msgspec.toml.decode(block)) for block in blocks]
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
