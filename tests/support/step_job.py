"""Real training loops of many styles, each of which times its own steps and phases.

Run it as `step_job.py PANEL [OPTION=VALUE]...`. The model is small, and the rest of a step's length is slept, as a
loop does that waits for its GPU. Each rank appends a line of JSON for each step to `PANEL.RANK.steps`.
"""

import json
import os
import random
import sys
import threading
import time
from collections import defaultdict
from contextlib import contextmanager
from itertools import takewhile

import torch
from torch import distributed, nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset
from training import Panel

OPTIONS = {"style": "loop", "warm_up_s": "0", "save": "torch"} | dict(pair.split("=", 1) for pair in sys.argv[2:])
SHARES = {"input": 0.15, "forward": 0.25, "backward": 0.35, "optimizer": 0.1, "other": 0.15}
BATCH, WIDTH, EVALUATION_BATCHES = 4, 32, 10
RANK, IS_LAST = (
    int(os.environ.get("RANK", 0)),
    os.environ.get("RANK", "0") == str(int(os.environ.get("WORLD_SIZE", 1)) - 1),
)
panel = Panel.open(sys.argv[1])
torch.set_num_threads(1)
torch.manual_seed(0)


class Clock:
    """Sums the time of each phase, and writes it down at the end of each step."""

    def __init__(self):
        self.file = open(f"{sys.argv[1]}.{RANK}.steps", "a", buffering=1)  # noqa: SIM115 - open until the job ends
        self.seconds, self.within, self.began = defaultdict(float), None, time.monotonic()
        self.count, self.length, self.passes, self.loss = 0, 1.0, 1, None

    @contextmanager
    def __call__(self, phase):
        outer, began = self.within, time.monotonic()
        self.within = outer or phase
        try:
            yield
        finally:
            self.within = outer
            if not outer:
                self.seconds[phase] += time.monotonic() - began

    def due_s(self, phase):
        """Returns how long a phase should sleep, in each backward pass or, for `other`, in each step."""
        warming = 3.0 if self.count * 3 * panel.step_s < float(OPTIONS["warm_up_s"]) else 1.0
        length = self.length if phase in ("forward", "backward") else 1.0
        return panel.step_s * SHARES[phase] * warming * length / (1 if phase in ("optimizer", "other") else self.passes)

    def end_step(self):
        now = time.monotonic()
        self.seconds["other"] = now - self.began - sum(self.seconds.values())
        self.file.write(json.dumps({"end": now, "loss": self.loss, **self.seconds}) + "\n")
        self.seconds, self.began, self.count = defaultdict(float), now, self.count + 1
        self.length = 1 + panel.varies * random.Random(self.count).uniform(-1, 1)
        if RANK == 0:
            panel.steps += 1


clock = Clock()


class Samples(Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        return self.__getitems__([index])[0]

    def __getitems__(self, indices):
        with clock("input"):
            time.sleep(clock.due_s("input"))
            return [{"features": torch.rand(WIDTH)} for _ in indices]


class Slowly(torch.autograd.Function):
    @staticmethod
    def forward(_context, values):
        time.sleep(clock.due_s("forward"))
        return values.clone()

    @staticmethod
    def backward(_context, gradient):
        time.sleep(clock.due_s("backward"))
        return gradient


def attend(values):
    time.sleep(panel.slower_forward * panel.step_s / clock.passes)
    return values


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(3)))
        self.run_layers = self.layers.__call__

    def forward(self, features):
        with clock("forward"):
            for _ in range(int(panel.ranges)):
                with torch.profiler.record_function("block"):
                    pass
            loss = attend(Slowly.apply(self.run_layers(features))).square().mean()
            clock.loss = loss.item()
            return {"loss": loss}


class Optimizer(torch.optim.SGD):
    def __init__(self, parameters, share=1.0):
        super().__init__(parameters, lr=0.001)
        self.share = share

    def step(self, closure=None):
        loss = closure and closure()
        with clock("optimizer"):
            time.sleep(self.share * clock.due_s("optimizer"))
            super().step()
        return loss


def timed_backward(*arguments, backward=torch.autograd.backward, **options):
    with clock("backward"):
        backward(*arguments, **options)


torch.autograd.backward = timed_backward


def log_progress():
    time.sleep(clock.due_s("other"))


def upload_metrics():
    time.sleep(panel.slower_logging * panel.step_s if IS_LAST else 0)


def keep(state):
    """Writes a checkpoint of 8 MiB to a disk that takes as long as two steps."""
    os.makedirs(folder := f"{sys.argv[1]}.checkpoints", exist_ok=True)
    with open(f"{folder}/{clock.count % 2}.pt", "wb") as file:
        for _ in range(8):
            torch.save(state, file) if OPTIONS["save"] != "raw" else file.write(bytes(1 << 20))
            time.sleep(panel.step_s / 4)


def end_step(model=None):
    """Does what follows a step. Neither the evaluation nor the checkpoint has a name that tells what it is."""
    clock.end_step()
    log_progress()
    upload_metrics()
    if model and panel.evaluate_every and clock.count % panel.evaluate_every == 0:
        with clock("evaluation"), torch.no_grad():
            for batch in DataLoader(Samples(), BATCH, sampler=range(EVALUATION_BATCHES * BATCH)):
                model(**batch)
    if panel.save_every and clock.count % panel.save_every == 0 and RANK == 0:
        saver = threading.Thread(target=keep, args=(torch.zeros(1 << 18),))
        if OPTIONS["save"] == "background":
            saver.start()
        else:
            with clock("checkpoint"):
                (saver.start(), saver.join()) if OPTIONS["save"] == "thread" else saver.run()


def batches():
    return DataLoader(Samples(), BATCH)


def made_up_batches():
    while True:
        time.sleep(clock.due_s("input"))
        yield {"features": torch.rand(BATCH, WIDTH)}


def loop(model=None, source=batches, passes=1, step=None):
    model, clock.passes = model or Model(), passes
    optimizer = Optimizer(model.parameters())
    for number, batch in enumerate(source(), 1):
        model(**batch)["loss"].backward()
        if number % passes == 0:
            step(model) if step else optimizer.step()
            optimizer.zero_grad()
            end_step(model)


def sweep():
    """Trains another model whenever the panel's `trial` changes, and frees the last one first, as Optuna does.

    A new optimizer then often gets the address of the last one. Here it always does.
    """
    reused = object.__new__(Optimizer)
    Optimizer.__new__ = lambda *_: reused

    def trial(number):
        loop(source=lambda: takewhile(lambda _: panel.trial == number, batches()))

    while True:
        panel.slower_forward = 0.5 * panel.trial
        trial(panel.trial)


def accumulation():
    loop(passes=4)


def no_loader():
    loop(source=made_up_batches)


def no_optimizer():
    """Updates the weights by hand, which leaves no mark, as a compiled optimizer does not."""

    def update(model):
        with torch.no_grad():
            for weights in model.parameters():
                weights -= 0.001 * weights.grad

    loop(passes=2, step=update)


def two_optimizers(source=batches):
    """Takes turns as a GAN does."""
    critic, artist, clock.passes = Model(), Model(), 2
    first, second = Optimizer(critic.parameters(), 0.5), Optimizer(artist.parameters(), 0.5)
    for batch in source():
        critic(**batch)["loss"].backward()
        first.step()
        artist(**batch)["loss"].backward()
        second.step()
        critic.zero_grad()
        artist.zero_grad()
        end_step()


def two_optimizers_no_loader():
    two_optimizers(made_up_batches)


def recomputed():
    model = Model()
    model.run_layers = lambda features: checkpoint(model.layers, features.requires_grad_(), use_reentrant=True)
    loop(model)


def compiled():
    model = Model()
    model.run_layers = torch.compile(model.layers, backend="aot_eager")
    loop(model)


def ddp():
    distributed.init_process_group("gloo")
    loop(nn.parallel.DistributedDataParallel(Model()))


def fsdp():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    distributed.init_process_group("gloo")
    model, mesh = Model(), init_device_mesh("cpu", (distributed.get_world_size(),))
    for layer in model.layers:
        fully_shard(layer, mesh=mesh)
    loop(fully_shard(model, mesh=mesh))


def lightning():
    from lightning import LightningModule, Trainer

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def configure_optimizers(self):
            return Optimizer(self.parameters())

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def on_train_batch_end(self, _outputs, _batch, number):
            if number % 2:
                end_step()

    clock.passes = 2
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    Trainer(accelerator="cpu", accumulate_grad_batches=2, max_epochs=1, **quiet).fit(Module(), batches())


def trainer():
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Steps(TrainerCallback):
        def on_step_end(self, *_, **__):
            end_step()

    model, clock.passes = Model(), 4
    arguments = TrainingArguments(
        f"{sys.argv[1]}.out",
        per_device_train_batch_size=BATCH,
        gradient_accumulation_steps=4,
        use_cpu=True,
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        report_to=[],
    )
    optimizers = Optimizer(model.parameters()), None
    Trainer(model, arguments, train_dataset=Samples(), callbacks=[Steps()], optimizers=optimizers).train()


def jax():
    import jax

    update, key = jax.jit(lambda weights, batch: weights - 0.001 * batch), jax.random.key(0)
    weights = jax.numpy.zeros(WIDTH)
    while True:
        key, new = jax.random.split(key)
        weights = update(weights, jax.random.normal(new, (WIDTH,))).block_until_ready()
        time.sleep(panel.step_s * (1 - SHARES["other"] + panel.slower_forward))
        end_step()


globals()[OPTIONS["style"]]()
