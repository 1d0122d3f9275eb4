"""A real PyTorch job: a small CNN fed by a stock DataLoader, alone or as the ranks of any launcher, over gloo.

Run it as `torch_job.py PANEL [OPTION=VALUE]...`. A test turns its knobs, and reads its own times, through the panel.
"""

import ctypes
import gzip
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch
from torch import distributed, nn
from torch.utils.data import DataLoader, Dataset
from training import Panel, log_metrics, reader

DEFAULTS = {
    "api": "plain",
    "workers": "1",
    "threads": "1",
    "batch": "16",
    "width": "32",
    "source": "",
    "malloc": "tuned",
}
OPTIONS = DEFAULTS | dict(pair.split("=", 1) for pair in sys.argv[2:])
BATCH, WIDTH, SIDE = int(OPTIONS["batch"]), int(OPTIONS["width"]), 32
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
panel = Panel.open(sys.argv[1])


def random_crop(image):
    """Loops over pixels in Python, for the panel's CPU time in each batch."""
    pixels, end = image.flatten()[:64].tolist(), time.thread_time() + panel.transform_s / BATCH
    while time.thread_time() < end:
        pixels = [min(1.0, 0.9 * pixel + 0.05) for pixel in pixels]
    return image


class Images(Dataset):
    read = None

    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        if index % BATCH < 2:
            self.read = self.read or reader(OPTIONS["source"], 1)
            self.read()
        return random_crop(torch.rand(3, SIDE, SIDE)), index % 10


def batches():
    return DataLoader(Images(), batch_size=BATCH, num_workers=int(OPTIONS["workers"]))


def network():
    convolutions = [nn.Conv2d(3, WIDTH, 3, padding=1), nn.ReLU(), nn.Conv2d(WIDTH, 2 * WIDTH, 3, padding=1), nn.ReLU()]
    return nn.Sequential(*convolutions, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2 * WIDTH, 10))


def tune_malloc(mapped_from_bytes):
    """Has glibc map each buffer of this size anew. With 0 it keeps what is freed, as our remedy has it do."""
    libc = ctypes.CDLL(None)
    libc.mallopt(M_TRIM_THRESHOLD, int(mapped_from_bytes) or 1 << 30)
    libc.mallopt(M_MMAP_THRESHOLD, int(mapped_from_bytes) or 32 << 20)
    libc.malloc_trim(0)


def score(model, loader):
    """An evaluation whose name does not say so."""
    for images, _ in loader:
        with torch.no_grad():
            model(images)
        if not panel.evaluates:
            return


def pack(path):
    with gzip.open(path, "wb") as file:
        file.write(os.urandom(4 << 20))


def stash():
    """A checkpoint whose name does not say so: a child process compresses its shards while the loop waits."""
    with tempfile.TemporaryDirectory(dir=os.path.dirname(sys.argv[1])) as folder, ProcessPoolExecutor(1) as pool:
        while panel.saves:
            pool.submit(pack, f"{folder}/shard.gz").result()


class Steps:
    """Does what the knobs ask for after a step, and gives the job's own times to the panel."""

    def __init__(self):
        self.rank = distributed.get_rank() if distributed.is_initialized() else 0
        self.is_last = not distributed.is_initialized() or self.rank == distributed.get_world_size() - 1
        self.began_cpu_s, self.mapped_from_bytes = time.thread_time(), 0
        if self.is_last:
            panel.last_rank_pid = os.getpid()

    def end(self):
        if self.is_last:
            began = time.monotonic()
            log_metrics(panel.extra_s + panel.extra_share * (time.thread_time() - self.began_cpu_s))
            panel.extra_total_s += time.monotonic() - began
        if self.mapped_from_bytes != panel.mapped_from_bytes:
            self.mapped_from_bytes = panel.mapped_from_bytes
            tune_malloc(self.mapped_from_bytes)
        self.began_cpu_s = time.thread_time()
        if self.rank == 0:
            panel.kernel_s = resource.getrusage(resource.RUSAGE_THREAD).ru_stime
            panel.steps, panel.cpu_s = panel.steps + 1, time.thread_time()


def train(model, optimizer, loader, backward=torch.Tensor.backward):
    steps, asked = Steps(), time.monotonic()
    for images, labels in loader:
        if steps.rank == 0:
            panel.input_s += time.monotonic() - asked
        optimizer.zero_grad()
        backward(nn.functional.cross_entropy(model(images), labels))
        optimizer.step()
        steps.end()
        if panel.evaluates:
            score(model, batches())
        if panel.saves and steps.rank == 0:
            stash()
        asked = time.monotonic()


def plain(rank=None):
    """Finds its rank as scripts do under torchrun, mpirun and srun, unless `spawn` gives it."""
    names = (name for name in ("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID") if name in os.environ)
    rank = next((int(os.environ[name]) for name in names), None) if rank is None else rank
    model = network()
    if rank is not None:
        size = os.environ.get("WORLD_SIZE", "2")
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=size)  # as many scripts do
        distributed.init_process_group("gloo", rank=rank, world_size=int(size))
        model = nn.parallel.DistributedDataParallel(model)
    train(model, torch.optim.SGD(model.parameters(), lr=0.01), batches())


def spawn():
    torch.multiprocessing.spawn(plain, nprocs=2)


def accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    train(*accelerator.prepare(model, optimizer, batches()), backward=accelerator.backward)


def lightning():
    from lightning import LightningModule, Trainer

    class Classifier(LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = network()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

        def on_train_start(self):
            self.steps = Steps()

        def training_step(self, batch):
            return nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

        def on_train_batch_end(self, *_):
            self.steps.end()

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet).fit(Classifier(), batches())


if OPTIONS["threads"]:
    torch.set_num_threads(int(OPTIONS["threads"]))
if OPTIONS["malloc"] == "tuned":
    tune_malloc(0)
if __name__ == "__main__":
    globals()[OPTIONS["api"]]()
