"""A case declares its own traits, and no other module keeps a list of cases."""

import ast

import pytest
from msgspec.structs import replace

from stallwatch.analyzers.answer.headroom import shares_lost
from stallwatch.analyzers.answer.tenant_view import for_owner
from stallwatch.analyzers.case import Case, Finding, Limits, symptom_of
from stallwatch.analyzers.engine.symptoms import suppress_symptoms
from stallwatch.analyzers.history.attribution import blamed_by
from stallwatch.analyzers.history.comparison import ComparedSide, compare
from stallwatch.analyzers.loss import measure
from stallwatch.analyzers.queries.jobs import current_jobs
from stallwatch.analyzers.registry import CASES
from stallwatch.schema.verdicts import Unchecked
from support.command import PROJECT
from support.samples import Player, job, rank

NEW = "made-up"
WORDS = {"subject": "gremlins", "owner": "node", "what": "to gremlins", "evidence": (), "remedy": "", "verify": ""}
WAITING = job(rank(running=0.5, disk=0.5))


def judge(window, limits):
    losses = ((one, measure(window, one, lambda thread: thread.ledger.disk_s)) for one in current_jobs(window))
    return [Finding(**WORDS, job=one, loss=loss, culprit="chew") for one, loss in losses if loss]


@pytest.fixture
def register(monkeypatch):
    """Returns a function that registers the made-up case with some traits, and returns an answer with its stall."""

    def with_traits(**traits):
        monkeypatch.setitem(CASES, NEW, Case(NEW, Limits, judge, CASES["cpu-quota"].page, **traits))
        answer = Player().play(5, WAITING).answer()
        assert [verdict.case for verdict in answer.verdicts] == [NEW]
        return answer

    return with_traits


def test_no_case_id_is_spelled_outside_the_cases():
    spelled = [
        f"{path.relative_to(PROJECT)}:{node.lineno}"
        for path in (PROJECT / "analyzers").rglob("*.py")
        if path.parent.name != "cases" and path.name != "registry.py"
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Constant) and node.value in CASES
    ]
    assert spelled == []


def test_only_a_tenant_safe_case_shows_its_sentences(register):
    assert "gremlins" not in for_owner(register(), "slurm:8812").verdicts[0].summary
    assert "gremlins" in for_owner(register(tenant_safe=True), "slurm:8812").verdicts[0].summary


@pytest.mark.parametrize(("traits", "lowered"), [({}, ["cpu"]), ({"lowers": ("net",)}, ["net"])])
def test_a_stall_lowers_the_declared_headroom(register, traits, lowered):
    verdicts = register(**traits).verdicts
    assert [name for name in ("cpu", "net", "ram") if shares_lost(verdicts, (), name)] == lowered


@pytest.mark.parametrize(
    ("traits", "marked"),
    [
        ({}, None),
        ({"on_cpu_frames": ("che",)}, "on CPU"),
        ({"frames_by_subject": {"gremlins": ("che",)}}, "on CPU"),
        ({"frames_by_subject": {"others": ("che",)}}, None),
        ({"culprit_kind": "function"}, "on CPU"),
        ({"culprit_kind": "process"}, "process"),
        ({"off_cpu_frames": ("che",)}, "off CPU"),
    ],
)
def test_a_profile_marks_the_declared_frames(register, traits, marked):
    verdicts = register(**traits).verdicts
    for place in ("on CPU", "off CPU", "process"):
        blamed = blamed_by(verdicts, "chew", is_process=place == "process", off_cpu=place == "off CPU")
        assert blamed == (NEW if place == marked else None)


def test_only_a_risk_that_idles_gpus_explains_a_last_resort(register):
    outcomes = {NEW: [Finding(**WORDS)], "gpu-starved": [Finding(**WORDS, last_resort=True)]}
    register()
    assert suppress_symptoms(outcomes) == outcomes
    register(idles_gpus=True)
    assert suppress_symptoms(outcomes)["gpu-starved"] == symptom_of(NEW)


@pytest.mark.parametrize("traits", [{}, {"explains_wait": "disk"}])
def test_a_changed_wait_needs_the_case_that_explains_it(register, traits):
    checked = tuple(CASES)
    waiting, healthy = register(**traits), Player().play(5, job(rank())).answer()
    a, b = (
        ComparedSide("", replace(answer, verdicts=(), ruled_out=checked, unchecked=(Unchecked(NEW, "no probe"),)))
        for answer in (healthy, waiting)
    )
    assert (f"{NEW} is unchecked" in compare(a, b).summary) == bool(traits)


def test_a_case_of_another_version_gets_the_defaults(register):
    verdicts = [replace(verdict, case="unknown") for verdict in register().verdicts]
    assert list(shares_lost(verdicts, (), "cpu")) == ["unknown"]
    assert blamed_by(verdicts, "chew", is_process=False, off_cpu=False) is None


def test_the_engine_shows_a_loss_before_it_is_a_stall(register):
    register()
    player = Player()
    assert not player.play(3, job(rank())).engine.losses
    assert player.play(1, WAITING).engine.losses and not player.engine.open_verdicts()
    assert not player.play(1, job(rank())).engine.losses
