"""A real PyTorch job, for torchrun: DataLoader workers, and ranks over gloo. Its knobs are those of `training.py`."""

import os
import sys

import torch
from torch import distributed, nn
from torch.utils.data import DataLoader, Dataset
from training import Panel, log_metrics, reader

panel, source = Panel.open(sys.argv[1]), sys.argv[2]


def random_crop(image):
    for _ in range(int(panel.transform_s * 100_000)):
        image = image.roll(1)
    return image


class Images(Dataset):
    read = None

    def __len__(self):
        return 10**7

    def __getitem__(self, index):
        self.read = self.read or reader(source, 1)
        self.read()
        return random_crop(torch.rand(512)), index % 10


def main():
    torch.set_num_threads(1)
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    layers = nn.Sequential(nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10))
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    if rank:
        panel.last_rank_pid = os.getpid()
    for step, (images, labels) in enumerate(DataLoader(Images(), batch_size=4, num_workers=2)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images.repeat(1024, 1)), labels.repeat(1024)).backward()
        optimizer.step()
        if rank:
            log_metrics(panel.extra_s)
        else:
            panel.steps = step


main()
