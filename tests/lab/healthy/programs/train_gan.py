"""Trains a GAN with a gradient penalty, whose critic takes five steps for each of the generator's."""

import torch
from common import dice, running
from torch import nn


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 1024), nn.SiLU(), nn.Linear(1024, 1024), nn.SiLU(), nn.Linear(1024, outputs))


size, generator, critic = dice.choice([128, 256]), network(64, 784), network(784, 1)
of_generator, of_critic = (torch.optim.Adam(one.parameters(), 1e-4) for one in (generator, critic))
data = torch.rand(20000, 784)
while running():
    for _ in range(5):
        real, fake = data[torch.randint(len(data), (size,))], generator(torch.randn(size, 64)).detach()
        between = ((real + fake) / 2).requires_grad_()
        (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
        of_critic.zero_grad()
        (critic(fake).mean() - critic(real).mean() + 10 * (slope.norm(dim=1) - 1).square().mean()).backward()
        of_critic.step()
    of_generator.zero_grad()
    (-critic(generator(torch.randn(size, 64))).mean()).backward()
    of_generator.step()
