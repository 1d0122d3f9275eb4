"""Trains a language model with DDP under torchrun. Its sequences differ in length from step to step."""

import os

import torch
import torch.distributed as dist
from common import dice, running
from torch import nn


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm, self.head = nn.Embedding(4000, 128), nn.LSTM(128, 256, 2), nn.Linear(256, 4000)

    def forward(self, tokens):
        return self.head(self.lstm(self.embed(tokens))[0])


dist.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(Model())
optimizer, goes_on, step = torch.optim.Adam(model.parameters()), torch.ones(1), 0
while goes_on:
    tokens = torch.randint(4000, (dice.randint(48, 128), 24))
    loss = nn.functional.cross_entropy(model(tokens[:-1]).flatten(0, 1), tokens[1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    if (step := step + 1) % 100 == 0 and dist.get_rank() == 0:
        torch.save(model.state_dict(), "model.pt")
    dist.broadcast(goes_on.fill_(running()), 0)
dist.destroy_process_group()
# Gloo's threads outlive that call. One that frees a tensor while Python shuts down aborts the process.
os._exit(0)
