"""Tells whether a rank trains, or is in a phase in which waiting is no fault: start-up, evaluation or a checkpoint.

Compilation is such a phase too. What the rank does counts first: a backward pass is training, forward passes with
none are evaluation, and large writes are a checkpoint. The names of its functions are a hint.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import pairwise, takewhile

from stallwatch.analyzers.case import CannotTell
from stallwatch.analyzers.loss import Loss, ThreadInterval, job_history
from stallwatch.analyzers.queries import python
from stallwatch.analyzers.queries.stacks import Frames
from stallwatch.analyzers.window import KEEP_S, Window
from stallwatch.samples import Stack
from stallwatch.text import MIB
from stallwatch.util.caches import stack_cache

START_UP, COMPILATION, EVALUATION, CHECKPOINT = "start-up", "compilation", "evaluation", "a checkpoint"
NO_STEPS = "a phase with no backward pass"
# A named phase has to hold this much of an interval's stacks.
PHASE_SHARE = 0.3
# With fewer samples of forward passes, a backward pass may have been missed by chance.
MIN_FORWARD_SAMPLES = 4
# A backward pass within this time shows that a wait is one of training.
TRAINS_WITHIN_S = 20.0
# A program that was never seen to train, and has only run forward for this long, does inference.
INFERENCE_AFTER_S = 45.0
CHECKPOINT_BYTES_PER_S = MIB
# A loop that works for this share of its time takes steps, whatever its loaders write.
STEPPING_SHARE = 0.1
MAX_TRAINING_FRAMES = 256

# The names that PyTorch, Lightning, Transformers, DeepSpeed, Megatron, Keras and most scripts give these phases.
# A bare `checkpoint` is left out: it also means recomputing activations, which is training.
_PHASES = {
    START_UP: re.compile(
        r"_find_and_load|from_pretrained|_?load_(state_dict|\w*checkpoint|weights|model)(_(from|into|and)_\w+)?"
    ),
    EVALUATION: re.compile(
        r"_?((run|do)_)?(eval|evaluate|evaluation|val|valid|validate|validation)"
        r"(_(step|loop|model|fn|(one_)?epoch|and_\w+))?"
    ),
    CHECKPOINT: re.compile(
        r"_?(save|write)_(state_dict|\w*(checkpoint|ckpt)s?|weights|model|pretrained)(_(to|and|if|on)_\w+)?"
    ),
}
_SAVING = re.compile(r"\bsave \(torch/serialization\.py|\(safetensors/\w+\.py|\(checkpoint/state_dict_saver\.py")
# The compilers of PyTorch, Triton and JAX. Their other files are also on the stack while compiled code runs.
_COMPILING = re.compile(
    r"\((_dynamo/(convert_frame|symbolic_convert|output_graph)|_inductor/(compile_fx|async_compile|graph|scheduler"
    r"|select_algorithm)|runtime/benchmarking|utils/cpp_extension|compiler/compiler|triton/testing|_src/compiler)\.py\b"
)
_TOOLCHAIN = re.compile(r"(cc1(plus)?|g?cc|[gc]\+\+|clang(\+\+)?|as|ld|collect2|ninja|nvcc|cicc|ptxas)(-\d+)?")
_BACKWARD = re.compile(r"\b(backward|_engine_run_backward) \((autograd/\w+|torch/_tensor)\.py:|\(optim/optimizer\.py:")
_FORWARD = re.compile(r"\b_call_impl \(modules/module\.py:")


@stack_cache
def pass_of(frames: Frames) -> str | None:
    """Returns whether a stack is in PyTorch's `backward` pass or optimizer, or in a model's `forward` pass."""
    if any(map(_BACKWARD.search, frames)):
        return "backward"
    return "forward" if any(map(_FORWARD.search, frames)) else None


@stack_cache
def is_in_compiler(frames: Frames) -> bool:
    return any(map(_COMPILING.search, frames))


@stack_cache
def phase_named_by(frame: str) -> str | None:
    """Returns the phase that a function's name or file suggests, if any."""
    name = python.name_of(frame).rpartition(".")[2]
    if _SAVING.search(frame):
        return START_UP if "load" in name else CHECKPOINT
    if "(loops/evaluation_loop.py" in frame:  # Lightning fetches its batches outside the step
        return EVALUATION
    return next((phase for phase, names in _PHASES.items() if names.fullmatch(name)), None)


@stack_cache
def _naming_frames(frames: Frames) -> tuple[tuple[str, str], ...]:
    """Returns the frames of a stack that suggest a phase, each with that phase."""
    return tuple((frame, phase) for frame in frames if (phase := phase_named_by(frame)))


def _training_frames(window: Window, interval: ThreadInterval) -> set[str]:
    """Returns the functions under which a rank has been seen to train. They are kept through a long evaluation."""
    tid = interval.owning_rank.tid
    frames: set[str] = window.learnt(interval.job.id, ("trains", tid), set)

    def learn() -> None:
        for stack, _ in (*python.running(window, tid, KEEP_S), *python.waiting(window, tid, KEEP_S)):
            if pass_of(stack.python) == "backward" and len(frames) < MAX_TRAINING_FRAMES:
                frames.update(stack.python)

    if not frames:
        window.per_tick(("learn training", tid), learn)
    return frames


def _stacks(window: Window, interval: ThreadInterval) -> Iterator[tuple[Stack, float]]:
    yield from python.running_at(window, interval.owning_rank.tid, interval.clock)
    yield from python.waiting_at(window, interval.owning_rank.tid, interval.clock)


def runs_backward(window: Window, interval: ThreadInterval) -> bool:
    """Tells whether the rank was seen in a backward pass or the optimizer in this interval."""
    return any(pass_of(stack.python) == "backward" for stack, _ in _stacks(window, interval))


def named_phase(window: Window, interval: ThreadInterval) -> str | None:
    """Returns the phase that a rank's functions name in one interval. One under which it also trains names none."""
    if interval.kept_share is not None:  # a server's `predict` or `evaluate` is its work
        return None
    weights: Counter[str | None] = Counter()
    for stack, seconds in _stacks(window, interval):
        named = _naming_frames(stack.python)
        phase = next((phase for frame, phase in named if frame not in _training_frames(window, interval)), None)
        weights[phase] += round(1e6 * seconds) if stack.python else 0
    least = PHASE_SHARE * weights.total()
    return next((phase for phase, weight in weights.items() if phase and weight >= least > 0), None)


def named_phase_during(window: Window, loss: Loss) -> str | None:
    return next(filter(None, (named_phase(window, interval) for interval in loss.threads)), None)


def compiles(window: Window, interval: ThreadInterval) -> bool:
    """Tells whether a rank compiles, by itself or on a thread that it waits for, as for the backward pass."""
    rank = interval.owning_rank
    threads = (one.thread.tid for one in rank.loaders)
    awaited = (row for tid in threads for row in python.running_at(window, tid, interval.clock))
    stacks = (*_stacks(window, interval), *awaited)
    compiling_s = sum(seconds for stack, seconds in stacks if is_in_compiler(stack.python))
    return compiling_s >= PHASE_SHARE * interval.ledger.wall_s


def waits_for_toolchain(loss: Loss) -> bool:
    """Tells whether the processes that a rank waits for are mostly compilers. Its stacks may not show that."""
    awaited = [one for interval in loss.threads for one in interval.owning_rank.loaders]
    compilers_s = sum(one.waited_s for one in awaited if _TOOLCHAIN.fullmatch(one.thread.name))
    return 2 * compilers_s > sum(one.waited_s for one in awaited)


def writes_a_checkpoint(interval: ThreadInterval) -> bool:
    """Tells whether the rank writes much to files, or waits for helpers that do."""
    rank, least = interval.owning_rank, CHECKPOINT_BYTES_PER_S * interval.ledger.wall_s
    if (rank.written_bytes or 0) >= least:
        return True
    steps = rank.ledger is not None and rank.ledger.running_s >= STEPPING_SHARE * rank.ledger.wall_s
    return not steps and any((loader.thread.written_bytes or 0) >= least for loader in rank.loaders)


def _stalled_run(window: Window, loss: Loss, is_stalled: Callable[[ThreadInterval], bool]) -> list[ThreadInterval]:
    """Returns the intervals since the rank was last healthy, latest first."""
    last = loss.threads[-1]
    own = (
        next((one for one in tick if one.rank.pid == last.owning_rank.pid), None)
        for tick in job_history(window, last.job)
    )
    return [interval for interval in takewhile(lambda one: one and is_stalled(one), own) if interval]


def phase_during(
    window: Window, loss: Loss, is_stalled: Callable[[ThreadInterval], bool], *, is_open: bool
) -> str | None:
    """Returns the phase in which a loss came, `NO_STEPS` if that is not yet clear, or None if the rank trains.

    `is_stalled` tells whether the rank had the loss in an interval, and `is_open` that the loss is a verdict already.
    """
    if named := named_phase_during(window, loss):
        return named
    if any(compiles(window, interval) for interval in loss.threads):  # a compiler traces backward passes too
        return COMPILATION
    if all(runs_backward(window, interval) for interval in loss.threads):
        return None
    run = _stalled_run(window, loss, is_stalled)
    # Training may end within the run's first interval, and begin again in its last two.
    inner = (interval for interval in run[2:-1] if interval.clock > run[0].clock - TRAINS_WITHIN_S)
    if any(runs_backward(window, interval) for interval in inner):
        return None
    paused = {one.clock: one for one in (*loss.threads, *run) if not runs_backward(window, one)}.values()
    if any(map(writes_a_checkpoint, paused)):
        return CHECKPOINT
    stacks = {
        id(stack): stack for one in paused for stack, _ in python.running_at(window, one.owning_rank.tid, one.clock)
    }
    forward_samples = sum(stack.count for stack in stacks.values() if pass_of(stack.python) == "forward")
    has_trained = bool(_training_frames(window, loss.threads[-1]))
    if not has_trained and (not forward_samples or sum(one.ledger.wall_s for one in run) >= INFERENCE_AFTER_S):
        return None
    if forward_samples >= MIN_FORWARD_SAMPLES:
        return EVALUATION
    has_returned = len(run) == 1 and any(b.clock - a.clock > 1.5 * b.ledger.wall_s for a, b in pairwise(loss.threads))
    return None if is_open or (has_returned and not forward_samples) else NO_STEPS


def in_phase(what: str, phase: str) -> CannotTell:
    """Returns the outcome for a loss that is left unjudged because of its phase."""
    return CannotTell(f"{what}, but in {phase}", "look again while it trains", look_closer=phase == NO_STEPS)
