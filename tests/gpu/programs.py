"""Ordinary programs for a GPU, each with a fault: `programs.py NAME FILE`. The fault begins once FILE exists.

Each prints the time of every step or request. The models have random weights, so nothing is downloaded.
"""

import datetime
import http.server
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

# It is no child of the server, or it would be a part of its job. It ends when the server has.
CLIENT = """
import sys, time, urllib.request
while True:
    began = time.monotonic()
    urllib.request.urlopen(sys.argv[1], b"prompt").read()
    print(f"step_time: {time.monotonic() - began:.6f} s at {time.monotonic():.3f}", flush=True)
    time.sleep(0.1)
"""


class Clock:
    def __init__(self):
        self.began = time.monotonic()

    def tick(self):
        now = time.monotonic()
        print(f"step_time: {now - self.began:.6f} s at {now:.3f}", flush=True)
        self.began = now


class Repeated:
    """A data set whose samples are whatever a function returns."""

    def __init__(self, sample):
        self.sample = sample

    def __len__(self):
        return 10**7

    def __getitem__(self, index):
        return self.sample()


def augment():
    end = time.thread_time() + 0.003
    while time.thread_time() < end:
        sum(range(500))


def resnet(fault, clock):
    """Its four workers get slow. They then deliver together, so the GPU works in bursts."""
    import torch
    import torchvision

    image = torch.randint(0, 255, (3, 224, 224), dtype=torch.uint8)

    def sample():
        if fault.exists():
            augment()
        return image, 1

    torch.distributed.init_process_group("nccl")
    model = torchvision.models.resnet50().cuda().to(memory_format=torch.channels_last)
    model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)
    options = {"num_workers": 4, "pin_memory": True, "multiprocessing_context": "fork"}
    for images, labels in torch.utils.data.DataLoader(Repeated(sample), 256, **options):
        images = images.cuda(non_blocking=True).float().contiguous(memory_format=torch.channels_last)
        with torch.autocast("cuda", torch.bfloat16):
            loss = torch.nn.functional.cross_entropy(model(images), labels.cuda(non_blocking=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()
        clock.tick()


def evict_cache():
    lock = threading.Lock()
    with lock:
        lock.acquire()


def nccl(fault, clock):
    """Rank 1 deadlocks, until the watchdog ends rank 0. NCCL lets two ranks share a GPU if it sees two hosts."""
    rank = int(os.environ["RANK"])
    os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    os.environ.update(TORCH_FR_DUMP_TEMP_FILE="flight-recorder-", TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC="1000")
    import torch

    torch.distributed.init_process_group("nccl", timeout=datetime.timedelta(seconds=25))
    model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(6))).cuda()
    model, batch = torch.nn.parallel.DistributedDataParallel(model), torch.rand(32768, 1024, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters())
    while True:
        if rank == 1 and fault.exists():
            evict_cache()
        loss = model(batch).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        loss.item()
        if rank == 0:
            clock.tick()


def cuda_graphs(fault, clock):
    """One of its kernels runs for about half a minute."""
    import torch

    batch = torch.rand(4096, 2048, device="cuda")
    model = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(12))).cuda()
    model, optimizer = torch.cuda.make_graphed_callables(model, (batch,)), torch.optim.SGD(model.parameters(), 1e-4)
    while True:
        loss = model(batch).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if fault.exists():
            fault.unlink()
            torch.cuda._sleep(55 * 10**9)
        loss.item()
        clock.tick()


def shared(fault, clock):
    """It has no fault of its own: `neighbour` begins to use its GPU."""
    cuda_graphs(fault.with_name("never"), clock)


def neighbour(fault, _):
    import torch

    while not fault.exists():
        time.sleep(0.1)
    matrix = torch.rand(8192, 8192, device="cuda")
    while True:
        (matrix @ matrix).sum().item()


def llama(fault, clock):
    """Hugging Face's Trainer holds the GPU at its power limit, until it runs out of memory."""
    import torch
    import transformers

    class Ticks(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            clock.tick()
            if fault.exists():
                torch.empty(1 << 40, dtype=torch.uint8, device="cuda")

    def sample():
        tokens = torch.randint(0, 32000, (2048,))
        return {"input_ids": tokens, "labels": tokens}

    with torch.device("cuda"):
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=6)).bfloat16()
    options = {"bf16": True, "save_strategy": "no", "report_to": [], "disable_tqdm": True}
    arguments = transformers.TrainingArguments(fault.parent / "trainer", per_device_train_batch_size=8, **options)
    transformers.Trainer(model, arguments, train_dataset=Repeated(sample), callbacks=[Ticks()]).train()


def compiled(fault, clock):
    """Lightning compiles it with an empty cache, while the GPU idles. Later an index is out of range."""
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(fault.parent / "inductor")
    import lightning
    import torch

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            layers = (torch.nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True) for _ in range(3))
            self.embedding, self.layers = torch.nn.Embedding(1000, 1024), torch.compile(torch.nn.Sequential(*layers))

        def training_step(self, tokens, _):
            clock.tick()
            return self.layers(self.embedding(tokens + 5000 * fault.exists())).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-5, fused=True)

    options = {"num_workers": 2, "pin_memory": True, "multiprocessing_context": "fork"}
    loader = torch.utils.data.DataLoader(Repeated(lambda: torch.randint(0, 1000, (512,))), 128, **options)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(precision="bf16-mixed", devices=1, max_epochs=1, **quiet).fit(Model(), loader)


def jax(fault, clock):
    """Its loop begins to do work on the host, between the steps."""
    import jax

    def loss_of(weights, batch):
        for layer in weights:
            batch = jax.numpy.tanh(batch @ layer)
        return (batch * batch).mean()

    @jax.jit
    def train_step(weights, batch):
        loss, gradients = jax.value_and_grad(loss_of)(weights, batch)
        return [layer - 1e-5 * gradient for layer, gradient in zip(weights, gradients, strict=True)], loss

    weights = [jax.random.normal(jax.random.key(seed), (4096, 4096)) / 64 for seed in range(8)]
    batch = jax.random.normal(jax.random.key(8), (16384, 4096))
    while True:
        weights, loss = train_step(weights, batch)
        float(loss)
        for _ in range(8 * fault.exists()):
            augment()
        clock.tick()


def server(fault, _):
    """It generates text over HTTP. Its replies then get three times as long."""
    import torch
    import transformers

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            tokens = 24 if fault.exists() else 8
            model.generate(prompt, min_new_tokens=tokens, max_new_tokens=tokens, pad_token_id=0)
            self.send_response(200)
            self.send_header("Content-Length", "2")
            self.end_headers()
            self.wfile.write(b"ok")

        def log_message(self, *_):
            pass

    with torch.device("cuda"):
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config()).half().eval()
        prompt = torch.randint(1, 1000, (1, 32))
    model.generate(prompt, min_new_tokens=24, max_new_tokens=24, pad_token_id=0)
    listener = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    subprocess.run(["setsid", "--fork", sys.executable, "-c", CLIENT, f"http://127.0.0.1:{listener.server_port}/"])
    listener.serve_forever()


if __name__ == "__main__":
    globals()[sys.argv[1].replace("-", "_")](Path(sys.argv[2]), Clock())
