"""Compiles one model after another with `torch.compile`, which runs a C++ compiler."""

import torch
from common import dice, running

while running():
    torch.compiler.reset()
    width = 8 * dice.randint(4, 60)
    torch.compile(torch.nn.TransformerEncoderLayer(width, 4, 2 * width))(torch.randn(16, 4, width)).sum().backward()
