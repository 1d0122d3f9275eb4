"""Files are opened and not judged by their modes: a capability counts, and a refusal is told."""

import shutil

import pytest

from support.command import assert_one_line, stallwatch
from support.examples import DEMO
from support.marks import needs, needs_root
from support.stage import NOBODY

pytestmark = [needs_root, needs("setpriv")]


def as_nobody_with(capability):
    user = "setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"
    return [*user, f"--inh-caps=+{capability}", f"--ambient-caps=+{capability}"]


@pytest.fixture
def private(stage):
    (folder := stage.public / "private").mkdir(0o700)
    return folder


@pytest.fixture
def as_the_nodes(stage):
    """Returns a command's options under which the node's config, socket and state lie in a folder of ours."""

    def options(folder):
        (stage.public / "sitecustomize.py").write_text(f"""
import pathlib, stallwatch.config, stallwatch.wire
stallwatch.config.DEFAULT_PATH = pathlib.Path("{folder}/config.toml")
stallwatch.wire.DEFAULT_SOCKET = "{stage.public}/none.sock"
import stallwatch.cli.connect
stallwatch.cli.connect.SYSTEM_STATE_DIR = pathlib.Path("{folder}")
""")
        return {"env": {"PYTHONPATH": str(stage.public), "HOME": str(stage.public)}, "cwd": "/"}

    return options


def test_a_capability_lets_the_config_and_the_history_be_read(private, as_the_nodes):
    options = as_the_nodes(private) | {"prefix": as_nobody_with("dac_read_search")}
    shutil.copy(DEMO, private / "stallwatch.db")
    assert "raid-rebuild" in stallwatch("check", "--since", "2020-01-01", **options).stdout
    (private / "config.toml").write_text("intervall_s = 1")
    assert_one_line(stallwatch("check", **options), 1, "intervall_s")
    assert_one_line(stallwatch("check", "--config", private / "config.toml", **options), 1, "intervall_s")


def test_a_capability_lets_the_output_be_written(private):
    done = stallwatch("report", DEMO, "-o", private / "page.html", prefix=as_nobody_with("dac_override"))
    assert done.returncode == 0 and "raid-rebuild" in (private / "page.html").read_text()


def test_what_may_not_be_read_is_named(stage, private, as_the_nodes):
    """As root with no capabilities, so that Python itself can still be read wherever it lies."""
    shutil.copy(DEMO, private / "stallwatch.db")
    (private / "config.toml").write_text("")
    shutil.copy(DEMO, stage.public / "gpu1.rec")
    shutil.chown(private, NOBODY)
    options = as_the_nodes(private) | {"prefix": ["setpriv", "--bounding-set=-all", "--inh-caps=-all"]}
    assert_one_line(stallwatch("check", "--since", "1h", **options), 1, "stallwatch.db", "permission denied")
    assert_one_line(stallwatch("check", "--root", private / "tree", "--config", "/dev/null", **options), 1, "denied")
    assert_one_line(stallwatch("report", DEMO, "-o", private / "x.html", **options), 1, "x.html", "permission denied")
    places = "--socket", stage.socket, "--state-dir", stage.folder
    assert_one_line(stallwatch("daemon", *places, **options), 1, "config.toml", "permission denied")
    done = stallwatch("analyze", DEMO, **options)
    assert done.returncode == 3 and "config.toml: permission denied" in done.stderr
    assert "private: permission denied" in stallwatch("fleet", stage.public, **options).stdout
