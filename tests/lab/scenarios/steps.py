"""Real training loops whose steps become slower, or only seem to. The daemon has to find them by itself."""

from functools import cache

from lab.scenario import HERE, Scenario
from stallwatch import Client
from support import own_clock

# Long enough for a slowdown to be raised, were it one.
WATCH_S = 25


@cache
def trains(style="loop", step_s=0.1, options=(), **knobs):
    """The job has trained until its baseline is learnt."""

    def job(rig):
        launched = own_clock.start(rig, style, step_s, options=options, **knobs).wait_for_steps(3)
        rig.process, rig.panel = launched.process, launched.panel
        with Client(rig.socket, timeout_s=120) as client:
            own_clock.wait_until(client, launched, lambda steps: steps.baseline_s)
        return rig.process

    return job


def slower_forward(rig):
    rig.panel.slower_forward = 0.22
    return "forward phase", "attend (support/step_job.py", "steps take"


def slower_logging(rig):
    rig.panel.slower_logging = 0.22
    return "upload_metrics", "steps take"


def saves(every):
    def change(rig):
        rig.panel.save_every = every
        return ".checkpoints at"

    return change


def saves_once(rig):
    rig.panel.save_every = rig.panel.steps + 150


def next_trial(rig):
    rig.panel.trial += 1


def evaluates(rig):
    rig.panel.evaluate_every = 20


def scenario(name, job, *rest, found=(0,), **options):
    return Scenario(f"steps-{name}", HERE, job, *rest, found=found, script=own_clock.SCRIPT.name, **options)


def look_alike(name, job, change=None, like="step-slowdown"):
    return scenario(name, job, change, like=like, watch_s=WATCH_S)


LOOP, DDP = trains(), trains("ddp")
SLOWDOWN = {"verdict": "step-slowdown", "kind": "stall", "watch_s": WATCH_S}
SCENARIOS = [
    scenario("slower-forward", LOOP, slower_forward, **SLOWDOWN, ranks=()),
    scenario("slower-forward-long", trains(step_s=0.8), slower_forward, **SLOWDOWN, twin=False),
    scenario("slower-logging", trains("no_loader"), slower_logging, **SLOWDOWN, words=("other phase",), twin=False),
    scenario("slower-rank", DDP, slower_logging, "straggler", "stall", found=(0, 1), ranks=(1,), watch_s=WATCH_S),
    scenario("frequent-checkpoints", LOOP, saves(15), "checkpoint-stall", "stall"),
    scenario("rank-0-checkpoints", DDP, saves(15), "checkpoint-stall", "stall", found=(0, 1), ranks=(0,)),
    look_alike("warm-up", trains(options=(("warm_up_s", 6),))),
    look_alike("varying-lengths", trains(varies=0.8)),
    look_alike("larger-model", trains("sweep"), next_trial),
    look_alike("evaluation", LOOP, evaluates),
    look_alike("rare-checkpoint", LOOP, saves_once, "checkpoint-stall"),
    look_alike("background-checkpoints", trains(options=(("save", "background"),)), saves(15), "checkpoint-stall"),
]
