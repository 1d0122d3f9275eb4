"""Nothing that the daemon keeps grows with the jobs, names, stacks and verdicts that it has seen. Simulated samples."""

import gc
from types import FunctionType, ModuleType

from msgspec import Struct
from msgspec.structs import astuple, replace

from stallwatch.analyzers import window
from stallwatch.analyzers.queries.phases import pass_of
from stallwatch.config import Config, TrackerConfig
from stallwatch.daemon import accounts
from stallwatch.daemon.metrics.totals import Totals
from stallwatch.daemon.node import Node
from stallwatch.daemon.process import footprint
from stallwatch.probes.host import Tree
from stallwatch.probes.probe import Context
from stallwatch.samples import Holder, JobPause, JobSteps, Pauses, RankSteps, StepRun, Steps
from stallwatch.util.caches import RecentCache
from support.samples import cpu_load, fed, frame, job, loader, profile

JOB_S = 5


def samples_at(second):
    """A job that is new every few seconds, with a new neighbour and new functions, and that stalls."""
    number = second // JOB_S
    pid, name = 1000 + 10 * number, f"slurm:{number}"
    neighbour = Holder(pid=pid + 5, name=f"hog{number}", wait_s=0.3)
    rank = fed(loader(0.3, pid + 1), pid=pid, running=0.4, cpu_wait=0.3, holders=(neighbour,))
    jobs = job(rank, waiting=())
    stacks = (
        (9, f"sys_{second};leaf_{second}", {"pid": tid, "tid": tid, "python": (f"work_{second} (a.py:1)",)})
        for tid in (pid, pid + 1)
    )
    steps = RankSteps(
        pid=pid, counted_by="optimizer", runs=(StepRun(end=second, count=5, span_s=1.0),), times={-160: 5}
    )
    return (
        replace(jobs, jobs=(replace(jobs.jobs[0], id=name, name=f"train{number}.py", has_framework=True),)),
        profile(*stacks, sees_python=True),
        Steps(jobs=(JobSteps(id=name, ranks=(steps,)),)),
        Pauses(jobs=(JobPause(id=name, stopped_s=3.0),)),
        cpu_load(1.0, 1.0),
    )


def containers_below(*roots):
    """Counts the containers that can be reached, and what they hold."""
    seen, todo, count = set(), list(roots), 0
    while todo:
        one = todo.pop()
        if id(one) not in seen and not isinstance(one, type | ModuleType | FunctionType | str | int | float):
            seen.add(id(one))
            held = astuple(one) if isinstance(one, Struct) else gc.get_referents(one)
            count += 1 + len(held)
            todo += held
    return count


def test_as_much_is_kept_after_twice_as_many_jobs(tmp_path, monkeypatch):
    monkeypatch.setattr(window, "FORGET_JOB_S", 20)
    monkeypatch.setattr(accounts, "MAX_JOBS", 4)
    node = Node(Context(Tree(str(tmp_path)), Config(tracker=TrackerConfig(reopen_within_s=20))), None, prune=False)
    totals, sizes, verdicts = Totals(node.engine), [], set()
    for second in range(1, 301):
        changes = node.step(one := frame(second, *samples_at(second)))
        node.news_among(changes)
        node.rate.after_tick(one.clock, node.engine, changes, 0)
        totals.note(node.engine, one)
        node.answer((), 0)
        verdicts.update(verdict.id for verdict in changes)
        if second % 150 == 0:
            sizes.append(containers_below(node, totals))
    assert len(verdicts) >= 300 // JOB_S
    assert not node.engine.failures.latest
    assert sizes[1] <= sizes[0]


def test_what_is_learnt_lasts_as_long_as_its_job_however_many_jobs_there_are():
    recent, names = window.Window(Config()), [f"slurm:{number}" for number in range(600)]
    many = replace(one := job(), jobs=tuple(replace(one.jobs[0], id=name) for name in names))
    recent.add(frame(1, many))
    for name in (None, *names):
        recent.learnt(name, "notes", list).append(name)
    recent.add(frame(1000, many))
    recent.add(frame(1060, replace(many, jobs=many.jobs[:1])))
    assert all(recent.learnt(name, "notes", list) == [name] for name in names)
    recent.add(frame(2000, replace(many, jobs=many.jobs[:1])))
    assert [name for name in (None, *names) if recent.learnt(name, "notes", list)] == [None, names[0]]


def test_tidying_empties_the_caches_of_stacks():
    pass_of(("work (a.py:1)",))
    footprint.tidy()
    assert pass_of.cache_info().currsize == 0


def test_a_recent_cache_keeps_what_is_used_and_no_more_than_its_bound():
    cache = RecentCache(period_s=10, most=3)
    cache.put("used", 1)
    cache.put("unused", 2)
    for clock in range(30):
        cache.age(clock)
        assert cache.get("used") == 1
    assert cache.get("unused") is None
    for number in range(100):
        cache.put(number, number)
    assert (len(cache) <= 6, cache.get(99)) == (True, 99)
