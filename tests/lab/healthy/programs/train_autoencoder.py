"""Trains an autoencoder with Lightning on JPEG files, with a loader worker, validation, TensorBoard and checkpoints."""

from pathlib import Path

import lightning
import numpy as np
import torch
from common import SECONDS, dice
from PIL import Image
from torch import nn


class Photos(torch.utils.data.Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return torch.tensor(np.array(Image.open(self.paths[index]).resize((64, 64)))).permute(2, 0, 1) / 255


class Autoencoder(lightning.LightningModule):
    def __init__(self, width):
        super().__init__()
        down = [nn.Conv2d(3, width, 4, 2, 1), nn.GELU(), nn.Conv2d(width, 2 * width, 4, 2, 1), nn.GELU()]
        up = [nn.ConvTranspose2d(2 * width, width, 4, 2, 1), nn.GELU(), nn.ConvTranspose2d(width, 3, 4, 2, 1)]
        self.layers = nn.Sequential(*down, *up)

    def training_step(self, batch, _):
        self.log("loss", loss := nn.functional.mse_loss(self.layers(batch), batch))
        return loss

    def validation_step(self, batch, _):
        self.log("val_loss", nn.functional.mse_loss(self.layers(batch), batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


torch.set_num_threads(1)
paths = [Path(f"{number}.jpg") for number in range(3000)]
for path in paths:
    Image.effect_noise((96, 96), 40).convert("RGB").save(path)
loaders = [
    torch.utils.data.DataLoader(Photos(part), 32, shuffle=shuffle, num_workers=1)
    for part, shuffle in ((paths[300:], True), (paths[:300], False))
]
trainer = lightning.Trainer(max_time={"seconds": int(SECONDS) - 10}, max_epochs=-1, accelerator="cpu")
trainer.fit(Autoencoder(dice.choice([48, 64, 96])), *loaders)
