"""Simulated training logs in the styles of common trainers. Each function gives the line of one step."""

import json
import random

BLOCKS = " ▏▎▍▌▋▊▉"


def megatron(step, seconds, dice):
    return (
        f" [2026-12-25 01:{step // 60 % 60:02}:{step % 60:02}] iteration {step:8}/ 9000000 | consumed samples:"
        f" {512 * step:12} | elapsed time per iteration (ms): {1000 * seconds:.1f} | throughput per GPU (TFLOP/s/GPU):"
        f" {160 / seconds:.1f} | learning rate: {dice.random() / 1e4:.6E} | global batch size:   512 | lm loss:"
        f" {dice.uniform(1, 12):.6E} | loss scale: 1.0 | grad norm: {dice.uniform(0, 20):.3f} |\n"
    )


def torchtitan(step, seconds, dice):
    return (
        f"[rank0]:[titan] 2026-12-25 01:47:03,{step % 1000:03} - root - INFO - \x1b[31mstep: {step:2}  \x1b[32mloss:"
        f" {dice.uniform(1, 12):7.4f}  \x1b[33mmemory: 60.12GiB(75.1%)  \x1b[34mtps: {round(4096 / seconds):,} "
        f" \x1b[36mtflops: {160 / seconds:,.2f}  \x1b[35mmfu: {16 / seconds:.2f}%\x1b[39m\n"
    )


def deepspeed(step, seconds, dice):
    return (
        f"[2026-12-25 01:47:03,{step % 1000:03}] [INFO] [timer.py:264:stop] epoch=0/micro_step={step}/global_step="
        f"{step}, RunningAvgSamplesPerSec={dice.gauss(1280, 1)}, CurrSamplesPerSec={512 / seconds}\n"
    )


def nanogpt(step, seconds, dice):
    return f"iter {step}: loss {dice.uniform(1, 12):.4f}, time {1000 * seconds:.2f}ms, mfu {16 / seconds:.2f}%\n"


def keras(step, seconds, dice):
    return f"391/391 - {391 * seconds:.0f}s - {1000 * seconds:.0f}ms/step - loss: {dice.random():.4f}\n"


def tqdm(step, seconds, dice):
    """A bar of 5,000 steps that is redrawn, with a new line for each epoch."""
    done = step % 5000 + 1
    bar = ("█" * (done // 500) + BLOCKS[done * 8 // 500 % 8]).ljust(10)[:10]
    clocks = "<".join("{:02}:{:02}".format(*divmod(round(0.4 * steps), 60)) for steps in (done, 5000 - done))
    line = f"\rEpoch {step // 5000}: {done // 50:3}%|{bar}| {done}/5000 [{clocks}, {1 / seconds:5.2f}it/s"
    return f"{line}, loss={dice.uniform(1, 12):.3g}]" + "\n" * (done == 5000)


def json_lines(step, seconds, dice):
    fields = {"step": step, "loss": dice.uniform(1, 12), "lr": dice.random() / 1e4, "data_time": dice.random() / 50}
    return json.dumps(fields | {"step_time": seconds, "tokens_per_sec": 4096 / seconds}) + "\n"


def ranks(step, seconds, dice):
    return f"[rank{step % 8}]: step {step} | loss {dice.uniform(1, 12):.6f} | lr 3e-4 | {1000 * seconds:.1f} ms/step\n"


def bare(step, seconds, dice):
    """Every line is a step and nothing else, which is the most figures to a byte."""
    return f"step {step} time {seconds:.3f}\n"


def among_nccl(step, seconds, dice):
    """Each step comes after 50 lines of NCCL's, which differ in their addresses."""
    who = f"node-{step % 64}:{1000 + step % 512}:{step % 9973} [{step % 8}] NCCL INFO"
    calls = (f"{who} AllReduce: opCount {step:x} sendbuff 0x{dice.getrandbits(44):x} count 4096\n" for _ in range(50))
    return "".join(calls) + nanogpt(step, seconds, dice)


STYLES = {
    style.__name__: style
    for style in (megatron, torchtitan, deepspeed, nanogpt, keras, tqdm, json_lines, ranks, bare, among_nccl)
}


def steps(style, seed=1):
    """Yields each step's seconds and text, without end. Steps take about 0.4 s, and one in 50 three times as long."""
    dice, step = random.Random(seed), 0
    while True:
        seconds = dice.gauss(0.4, 0.02) * (3 if dice.random() < 0.02 else 1)
        yield seconds, style(step, seconds, dice)
        step += 1
