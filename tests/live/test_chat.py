"""The recipes of docs/alerts.md: a real fault reaches a webhook, through Alertmanager and without it."""

import json
import os
import re
import subprocess

import pytest

from support.command import STALLWATCH, wait_for
from support.marks import needs, needs_ebpf
from support.services import DEPLOY, Prometheus, alertmanager
from support.webhook import start_webhook

NOTIFY = DEPLOY / "chat/stallwatch-notify"
pytestmark = [needs("jq"), needs("curl")]


@pytest.fixture
def webhook(stage, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return start_webhook(stage, stage.folder / "webhook")


@needs_ebpf
@needs("prometheus")
@needs("prometheus-alertmanager")
def test_a_staged_fault_reaches_the_chat_by_both_recipes(stage, webhook):
    cgroup = stage.cgroup()
    job = stage.workload("busy", cgroup=cgroup)
    config = stage.config("interval_s = 0.25\n[probes.profile]\nenabled = false")
    daemon = stage.daemon("--pid", job.pid, "--metrics", "127.0.0.1:0", "--config", config)
    address = re.search(r"http://(\S+)/metrics", daemon.log.read_text())[1]
    Prometheus(stage, address, alertmanager=alertmanager(stage, webhook.url_file))
    env = {**os.environ, "STALLWATCH": str(STALLWATCH), "STALLWATCH_SOCKET": str(stage.socket)}
    notify = stage.start(NOTIFY, webhook.url_file, env=env)
    cgroup.limit_cpu(0.3)

    def direct():
        return [one["text"] for one in webhook.messages if "cpu-quota stall" in one.get("text", "")]

    def alerts():
        return [part["text"] for one in webhook.messages for part in one.get("attachments", ())]

    wait_for(lambda: direct() and any("of their time to cpu-quota" in text for text in alerts()), webhook.messages.copy)
    (text,) = direct()
    assert f"Job {job.pid} " in text and "\nNext: " in text
    stage.stop(daemon)
    assert notify.wait(30) == 1


def notify_of(stage, webhook, *changes):
    """Runs the script on a stream of verdicts. Returns what it wrote to standard error."""
    base = {"case": "raid-rebuild", "kind": "stall", "state": "open", "summary": "slow", "remedy": "Wait."}
    stream, command = stage.folder / "stream", stage.folder / "stallwatch"
    stream.write_text("".join(json.dumps(base | {"drain": False, "silenced": None} | one) + "\n" for one in changes))
    command.write_text(f"#!/bin/sh\ncat {stream}\n")
    command.chmod(0o755)
    env = {**os.environ, "STALLWATCH": str(command)}
    return subprocess.run([NOTIFY, webhook.url_file], env=env, capture_output=True, text=True).stderr


def test_a_verdict_is_sent_once_and_again_if_it_becomes_worse(stage, webhook):
    notify_of(
        stage,
        webhook,
        {"id": "a", "kind": "risk"},
        {"id": "b", "kind": "note"},
        {"id": "c", "silenced": {"reason": "known"}},
        {"id": "a"},
        {"id": "a", "summary": "slower"},
        {"id": "a", "state": "closed"},
        {"id": "a", "count": 2},
        {"id": "a", "drain": True},
    )
    headings = [one["text"].splitlines()[0].partition(": ")[2] for one in webhook.messages]
    assert headings == ["raid-rebuild risk", "raid-rebuild stall", "raid-rebuild stall, drain the node"]


def test_a_jobs_name_is_only_text(stage, webhook):
    notify_of(stage, webhook, {"id": "a", "summary": 'Job <!channel> @here "größe" $(id) \\n & co'})
    assert webhook.messages[0]["text"].splitlines()[1] == 'Job &lt;!channel&gt; @ here "größe" $(id) \\n &amp; co'


def test_a_busy_webhook_is_tried_again_and_a_refusal_is_logged_without_the_url(stage, webhook):
    webhook.failures = [404, 429]
    log = notify_of(stage, webhook, {"id": "a", "summary": "first"}, {"id": "b", "summary": "second"})
    assert [one["text"].splitlines()[1] for one in webhook.messages] == ["second"]
    assert re.search("could not send .*first", log) and "secret" not in log


def test_a_file_with_no_url_is_refused(stage, webhook):
    webhook.url_file.write_text("URL=https://chat.example/hook\n")
    assert "has to hold the webhook's URL" in notify_of(stage, webhook)
