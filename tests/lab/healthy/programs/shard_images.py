"""Resizes images in a pool of processes, and packs them into tar shards."""

import io
import tarfile
from multiprocessing import Pool

from common import running
from PIL import Image


def thumbnail(number):
    image = Image.effect_noise((800, 600), 20 + number % 50).convert("RGB").resize((256, 256), Image.LANCZOS)
    image.save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


with Pool(2) as pool:
    while running():
        with tarfile.open("shard.tar", "w") as shard:
            for number, data in enumerate(pool.imap(thumbnail, range(1000), 8)):
                (member := tarfile.TarInfo(f"{number}.jpg")).size = len(data)
                shard.addfile(member, io.BytesIO(data))
