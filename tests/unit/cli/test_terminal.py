"""What a terminal adds: completion, and progress."""

import os
import pkgutil
import re
import subprocess
import sys
from contextlib import redirect_stderr
from pathlib import Path

import click
import pytest
from click.shell_completion import ShellComplete

from stallwatch.cli import commands, main, progress_bar, stderr
from support.command import STALLWATCH, wait_for
from support.files import dmesg, xid
from support.marks import needs
from support.terminals import Pty
from support.trees import write

ENVIRONMENT = {**os.environ, "PATH": f"{Path(STALLWATCH).parent}:{os.environ['PATH']}", "TERM": "xterm"}
SHELLS = {
    "bash": (["--norc"], 'eval "$(stallwatch completion bash)"'),
    "zsh": (["--no-rcs"], 'autoload -U compinit; compinit -D -u; eval "$(stallwatch completion zsh)"'),
    "fish": (["--no-config"], "stallwatch completion fish | source"),
}
ERASED = "\x1b[2K"
HIDE_CURSOR, SHOW_CURSOR = "\x1b[?25l", "\x1b[?25h"


def offered(*words):
    found = ShellComplete(main.stallwatch, {}, "stallwatch", "").get_completions(list(words[:-1]), words[-1])
    return [one.value if one.type == "plain" else one.type for one in found]


@pytest.mark.parametrize(
    ("words", "wanted"),
    [
        (["fl"], ["flame", "fleet"]),
        (["service", ""], ["install"]),
        (["check", "--r"], ["--root", "--require"]),
        (["check", "--duration", "soon", "--require", "cpu-q"], ["cpu-quota"]),
        (["explain", "numa"], ["numa-balancing", "numa-misplacement"]),
        (["silence", "raid"], ["raid-rebuild"]),
        (["silence", "--case", "raid"], ["raid-rebuild"]),
        (["flame", "--format", "s"], ["svg", "speedscope"]),
        (["diff", "a", ""], ["file"]),
        (["run", "--", "python", ""], ["file"]),
    ],
)
def test_what_is_offered(words, wanted):
    assert offered(*words) == wanted


def test_the_list_of_commands_imports_none_and_lacks_none():
    script = "import sys; from stallwatch.cli.main import main\ntry: main()\nfinally: print(*sys.modules)"
    words = subprocess.run([sys.executable, "-c", script, "--help"], capture_output=True, text=True).stdout.split()
    assert {module.name for module in pkgutil.iter_modules(commands.__path__)} == set(main.COMMANDS) < set(words)
    assert {"msgspec", "rich", "stallwatch.cli.commands"}.isdisjoint(words)


def test_every_path_completes_as_one():
    def parameters(command):
        context = click.Context(command)
        below = command.list_commands(context) if isinstance(command, click.Group) else ()
        yield from ((context, one) for one in command.params)
        yield from (one for name in below for one in parameters(command.get_command(context, name)))

    kinds = ("PATH", "FILE", "DIR", "REF", "RESULT", "RECORDING")
    paths = [
        (c, one)
        for c, one in parameters(main.stallwatch)
        if any(k in one.human_readable_name + (one.metavar or "") for k in kinds)
    ]
    assert len(paths) > 40
    assert [(c.command.name, one.name) for c, one in paths if not one.shell_complete(c, "")] == []


@pytest.mark.parametrize("shell", [pytest.param(name, marks=needs(name)) for name in SHELLS])
def test_tab_in_a_real_shell(stage, shell):
    (stage.folder / "train.log").write_text(dmesg(xid(79)))
    terminal, (flags, setup) = Pty(stage), SHELLS[shell]
    environment = ENVIRONMENT | {"HOME": str(stage.folder), "TERM": "dumb" if shell == "fish" else "xterm"}
    terminal.start(shell, *flags, cwd=stage.folder, env=environment)
    terminal.type(f"{setup}; echo ready$PWD\r")
    terminal.wait_for("ready/")
    terminal.type("stallwatch anal\t --req\t gpu-fa\t tra\t\r")
    terminal.wait_for("RISK gpu-fault")


def test_a_watch_shows_how_far_it_is_on_a_terminal_and_nothing_in_a_pipe(stage):
    terminal, config = Pty(stage), stage.config('loader = "procfs"')
    command = STALLWATCH, "check", "--json", "--pid", os.getpid(), "--duration", 2, "--config", config
    shown, piped = (
        stage.start(*command, stdout=subprocess.PIPE, stderr=errors, env=ENVIRONMENT)
        for errors in (terminal.theirs, subprocess.PIPE)
    )
    assert shown.communicate()[0].startswith(b"{") and piped.communicate()[1] == b""
    assert re.search(r"━.* Watching [12] of 2 s", terminal.text()) and terminal.text().endswith(ERASED)


def test_reading_shows_the_bytes_of_files_and_folders_and_a_warning_goes_above_the_bar(stage, monkeypatch, tmp_path):
    terminal, warning = Pty(stage), "the file [red]" + "a :smile: " * 12 + "is cut off"
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress_bar, "QUIET_S", 0)
    write(tmp_path, {"logs/deep/a": bytes(30 << 20), "b": bytes(10 << 20)})
    with (
        open(terminal.theirs, "w", closefd=False) as errors,
        redirect_stderr(errors),
        progress_bar.reading(tmp_path / "logs", tmp_path / "b"),
    ):
        (tmp_path / "b").read_bytes()
        terminal.wait_for(r"━.* Reading 1\d(\.\d)? MiB of 40 MiB, \d+ s")  # the import of rich counts too
        stderr.warn(warning)
        terminal.wait_for(re.escape(f"{ERASED}stallwatch: {warning}\r\n") + ".*Reading")
        assert terminal.text().rfind(SHOW_CURSOR) > terminal.text().rfind(HIDE_CURSOR)
    assert terminal.text().endswith(ERASED)


def test_a_dumb_terminal_gets_warnings_and_no_bar(stage, monkeypatch):
    terminal, asked = Pty(stage), []
    monkeypatch.setenv("TERM", "dumb")
    monkeypatch.setattr(progress_bar, "QUIET_S", 0)
    with (
        open(terminal.theirs, "w", closefd=False) as errors,
        redirect_stderr(errors),
        progress_bar.progress("Working", lambda elapsed_s: asked.append(elapsed_s) or (0.5, "hard")),
    ):
        wait_for(lambda: len(asked) > 1)
        stderr.warn("a file is cut off")
    terminal.wait_for("cut off\r\n")
    assert terminal.text() == "stallwatch: a file is cut off\r\n"


def test_quick_work_on_a_terminal_shows_nothing_and_does_not_import_rich(stage):
    script = (
        "import sys; from stallwatch.cli.progress_bar import progress\n"
        "with progress('Working'): pass\n"
        "print('rich' in sys.modules)"
    )
    terminal = Pty(stage)
    assert terminal.start(sys.executable, "-c", script, env=ENVIRONMENT).wait() == 0
    terminal.wait_for("\n")
    assert terminal.text() == "False\r\n"


def test_a_pipe_is_quiet_until_it_has_brought_much():
    meter = progress_bar.bytes_meter(["-"])
    assert meter(5.0) is None
    with open("/dev/zero", "rb") as file:
        file.read(20 << 20)
    assert re.fullmatch(r"20(\.\d)? MiB, 6 s", meter(6.0)[1])
