"""Generates text in batches with GPT-2, as an offline evaluation does."""

import torch
import transformers
from common import dice, running

model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=4, n_embd=384, n_head=6)).eval()
while running():
    prompts = torch.randint(50000, (4, dice.randint(8, 200)))
    model.generate(prompts, max_new_tokens=dice.randint(16, 128), do_sample=True, pad_token_id=0)
