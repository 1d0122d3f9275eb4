"""Trains a stack of small layers on a GPU, for `make test-gpu` and for the lab's simulated GPU.

It needs only PyTorch. It prints each step's time, and takes SIGUSR1 as the sign to turn its delay on. After SIGTERM it
measures itself with CUDA events and the profiler, if asked to, and ends.
"""

import argparse
import json
import multiprocessing
import signal
import sys
import time
from itertools import pairwise
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

FEATURES = 4
QUEUED_RUNS = 5


def parse():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=24)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--batch", type=int, default=4096)
    parser.add_argument("--workers", type=int, default=0)
    parser.add_argument("--delay-s", type=float, default=0.0, help="the CPU time for each batch, after SIGUSR1")
    parser.add_argument(
        "--sync",
        choices=("never", "copy", "loss"),
        default="never",
        help="wait for the GPU after loading, in the batch's copy; or before, by reading the loss",
    )
    parser.add_argument("--measure", type=Path, metavar="FOLDER", help="write events.json and trace.json there")
    parser.add_argument("--profiled-steps", type=int, default=0)
    return parser.parse_args()


class Batches(Dataset):
    def __init__(self, options):
        self.batch, self.delay_s = torch.rand(options.batch, FEATURES), multiprocessing.RawValue("d", 0.0)

    def __len__(self):
        return 10**9

    def __getitem__(self, index):
        return self.transform(self.batch)

    def transform(self, batch):
        end = time.thread_time() + self.delay_s.value
        while time.thread_time() < end:
            sum(range(2000))
        return batch


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(width), nn.Linear(width, width, bias=False)

    def forward(self, x):
        y = self.linear(self.norm(x))
        return x + 0.1 * torch.tanh(y) * torch.sigmoid(y)


class Trainer:
    def __init__(self, options):
        self.data, self.sync = Batches(options), options.sync
        context = "fork" if options.workers else None
        loader = DataLoader(self.data, batch_size=None, num_workers=options.workers, multiprocessing_context=context)
        self.batches = iter(loader)
        with torch.device("cuda"):
            blocks = (Block(options.width) for _ in range(options.blocks))
            self.model = nn.Sequential(nn.Linear(FEATURES, options.width, bias=False), *blocks)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-5, momentum=0.9)
        self.staging = self.data.batch.pin_memory()

    def step(self):
        batch = next(self.batches)
        loss = self.learn(batch.cuda() if self.sync == "copy" else self.staging.copy_(batch).cuda(non_blocking=True))
        if self.sync == "loss":
            loss.item()

    def learn(self, batch):
        self.optimizer.zero_grad()
        loss = self.model(batch).square().mean()
        loss.backward()
        self.optimizer.step()
        return loss


def timed_event():
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def work_s(trainer):
    """The GPU's time for a step that was queued whole, behind other work, so that it never waits for the host."""
    batch, matrix, times_s, products = trainer.data.batch.cuda(), torch.rand(4096, 4096, device="cuda"), [], 4
    while len(times_s) < QUEUED_RUNS and products <= 256:
        for _ in range(products):
            matrix @ matrix
        start = timed_event()
        trainer.learn(batch)
        end, was_queued = timed_event(), not start.query()
        end.synchronize()
        if was_queued:
            times_s.append(start.elapsed_time(end) / 1000)
        else:
            products *= 2
    return min(times_s, default=None)


def measure(trainer, marks, folder, profiled_steps):
    """Writes when each step ended on the host, and how long it took by the GPU's clock; then a trace."""
    torch.cuda.synchronize()
    steps = [(at, before.elapsed_time(event) / 1000) for (_, before), (at, event) in pairwise(marks)]
    (folder / "events.json").write_text(json.dumps({"steps": steps, "work_s": work_s(trainer)}))
    # Recording the host's operators too would slow the launches.
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(profiled_steps):
            trainer.step()
        torch.cuda.synchronize()
    profiler.export_chrome_trace(str(folder / "trace.json"))


def main():
    options, ended, marks = parse(), [], []
    torch.set_num_threads(1)
    trainer = Trainer(options)
    signal.signal(signal.SIGUSR1, lambda *_: setattr(trainer.data.delay_s, "value", options.delay_s))
    signal.signal(signal.SIGTERM, lambda *_: ended.append(True))
    began = time.monotonic()
    while not ended:
        trainer.step()
        now = time.monotonic()
        if options.measure:
            marks.append((now, timed_event()))
        sys.stdout.write(f"step_time: {now - began:.6f} s\n")
        sys.stdout.flush()
        began = now
    if options.measure:
        measure(trainer, marks, options.measure, options.profiled_steps)


if __name__ == "__main__":
    main()
