"""Telling training from start-up, evaluation and checkpoints, on simulated samples."""

import pytest

from stallwatch.samples import Wait
from stallwatch.samples.devices import Gpu, Gpus
from support.samples import Player, fed, job, loader, outcome, profile, rank

ADDRESS = "0000:18:00.0"
IDLE = Gpus(gpus=(Gpu(address=ADDRESS, utilisation=0.0, sm_active=0.0, memory_bytes=100 << 30, used_bytes=60 << 30),))
FORWARD = "Module._call_impl (modules/module.py:1)"
BACKWARD = "_engine_run_backward (autograd/graph.py:1)"
WAITING, WELL = job(fed(loader(0.5))), job(rank())


def runs(*stacks, pid=70):
    """Each stack is a list of functions, or of whole frames."""
    frames = [tuple(one if "(" in one else f"{one} (app/train.py:1)" for one in stack) for stack in stacks]
    return profile(*((10, "", {"python": one, "pid": pid, "tid": pid}) for one in frames), sees_python=True)


TRAINS = runs(["fit", FORWARD], ["fit", BACKWARD])
SCORES = runs(["fit", "score", FORWARD])


@pytest.mark.parametrize("function", ["observe", "reserve_buffers", "preserve_rng_state", "recv_forward", "polling_x"])
def test_a_word_that_only_holds_serve_or_poll_is_no_server(function):
    assert outcome("gpu-starved", IDLE, job(rank(accelerators=(ADDRESS,))), runs([function])).kind == "stall"


@pytest.mark.parametrize("function", ["serve_forever", "EngineCore.run_busy_loop", "recv_requests", "Poller.poll"])
def test_a_server_that_polls_rests(function):
    assert "rest" in outcome("gpu-starved", IDLE, job(rank(accelerators=(ADDRESS,))), runs([function]))


@pytest.mark.parametrize("function", ["valid_mask", "validate_batch", "_load_model_input", "save_model_outputs"])
def test_a_function_whose_name_only_begins_like_a_phase_is_none(function):
    stacks = runs(["train", function])
    assert outcome("gpu-starved", IDLE, job(rank(accelerators=(ADDRESS,))), stacks).kind == "stall"
    assert outcome("input-bound", WAITING, stacks).kind == "stall"


def test_a_function_under_which_the_job_trains_is_no_phase_whatever_its_name():
    assert outcome("input-bound", WAITING, runs(["evaluate", FORWARD], ["evaluate", BACKWARD])).kind == "stall"


def test_an_evaluation_under_any_name_is_not_input_bound_however_long_it_is():
    player = Player().play(10, WELL, TRAINS).play(200, WAITING, SCORES)
    assert "in evaluation" in player.outcome("input-bound")
    player.play(1, WAITING, TRAINS).play(20, WELL, TRAINS).play(1, WAITING, TRAINS).play(10, WAITING, SCORES)
    assert player.events == []
    assert player.play(4, WAITING, TRAINS).outcome("input-bound").kind == "stall"


def test_a_program_that_only_ever_runs_forward_does_inference_and_can_be_input_bound():
    player = Player().play(30, WAITING, SCORES)
    assert "in evaluation" in player.outcome("input-bound")
    assert player.play(20, WAITING, SCORES).outcome("input-bound").lost.share == 0.5


def test_a_loop_that_seldom_gets_a_batch_still_trains():
    starved, player = job(fed(loader(0.98), workers=1)), Player().play(5, WELL, TRAINS)
    for _ in range(6):
        player.play(3, starved, runs()).play(1, starved, TRAINS)
    assert [(one.case, one.state) for _, one in player.events] == [("input-bound", "open")]


def test_a_checkpoint_under_any_name_is_told_by_its_writes():
    compressing = job(fed(loader(0.95, written_bytes=20 << 20)))
    assert "in a checkpoint" in outcome("input-bound", compressing, runs(["stash"]))
    assert outcome("input-bound", compressing, TRAINS).kind == "stall"
    saving = job(rank(accelerators=(ADDRESS,), written_bytes=20 << 20))
    assert "in a checkpoint" in outcome("gpu-starved", IDLE, saving, runs(["stash"]))


def ranks(**fields):
    waits = rank(80, running=0.0, waits=(Wait(kind="rank", wait_s=1.0, whom="70"),))
    return job(rank(**fields), waits, lockstep=True, collective=True, waiting=())


@pytest.mark.parametrize(
    ("frame", "is_compiler"),
    [
        ("_compile (_dynamo/convert_frame.py:1390)", True),
        ("_jit_compile (utils/cpp_extension.py:2100)", True),
        ("do_bench (triton/testing.py:120)", True),
        ("_fn (_dynamo/eval_frame.py:700)", False),
        ("__call__ (_inductor/output_code.py:600)", False),
    ],
)
def test_a_rank_that_compiles_is_no_straggler_but_one_that_runs_compiled_code_is(frame, is_compiler):
    stacks = runs(*[["fit", frame, FORWARD], ["fit", frame, BACKWARD]] * 5)
    found = outcome("straggler", ranks(), stacks)
    assert "in compilation" in found if is_compiler else found.kind == "stall"


def test_a_rank_that_saves_or_evaluates_alone_is_no_straggler():
    assert "in a checkpoint" in outcome("straggler", ranks(written_bytes=20 << 20), runs(["stash"]))
    assert "in evaluation" in outcome("straggler", ranks(), SCORES)
