"""Trains an agent with Stable-Baselines3, which plays for seconds and then takes many short optimizer steps."""

import torch
from common import SEED, dice, running
from stable_baselines3 import PPO

torch.set_num_threads(1)
agent = PPO("MlpPolicy", dice.choice(["CartPole-v1", "Pendulum-v1"]), n_steps=dice.choice([2048, 8192]), seed=SEED)
agent.learn(10**9, callback=lambda *_: running())
