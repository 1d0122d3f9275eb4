"""Searches hyperparameters: trains one model after another in one process, each of another size."""

import torch
from common import dice, running
from torch import nn

data = torch.utils.data.TensorDataset(torch.randn(4096, 32, 64), torch.randint(10, (4096,)))
while running():
    block = nn.TransformerEncoderLayer(64, 4, dice.choice([256, 512, 1024]), batch_first=True)
    model = nn.Sequential(nn.TransformerEncoder(block, dice.randint(1, 4)), nn.Flatten(), nn.Linear(2048, 10))
    optimizer = torch.optim.AdamW(model.parameters(), 10 ** dice.uniform(-4, -2))
    for _ in range(4):
        for inputs, labels in torch.utils.data.DataLoader(data, 64, shuffle=True):
            if running():
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(inputs), labels).backward()
                optimizer.step()
