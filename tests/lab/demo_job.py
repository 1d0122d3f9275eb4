"""The job of the demo: a tiny PyTorch model, whose DataLoader reads each sample from the device that is named.

An emulated CPU's speed varies, so each forward pass is padded with a fixed CPU time.
"""

import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from support.training import forward, reader

PADDING_S = 0.25
read = reader(sys.argv[1], 1)


class Samples(Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        read()
        return torch.rand(16), index % 10


def train():
    model = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step, (samples, labels) in enumerate(DataLoader(Samples(), batch_size=4)):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(samples), labels)
        forward(PADDING_S)
        loss.backward()
        optimizer.step()
        if step == 5:
            print("ready", flush=True)


if __name__ == "__main__":
    Path("/proc/self/comm").write_text("trainer")
    torch.set_num_threads(1)
    train()
