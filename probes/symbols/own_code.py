"""Tells a job's own Python code from that of libraries, by the path of its file.

`own_code.h` applies `RULES` inside the kernel, in the same way as `origin_of`.
"""

from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache
from itertools import pairwise


class Origin(IntEnum):
    """Ranks code by how likely it is the job's own."""

    LIBRARY = 0
    """The standard library, a well-known package, or generated code."""
    INSTALLED = 1
    """Any other installed package, or its command. It counts only in a stack with nothing better."""
    OWN = 2


_WELL_KNOWN = """
    torch torchvision torchaudio torchdata torchmetrics functorch triton apex transformer_engine flash_attn deepspeed
    lightning pytorch_lightning lightning_fabric lightning_utilities accelerate transformers diffusers peft datasets
    safetensors tokenizers huggingface_hub habana_frameworks torch_xla jax jaxlib flax optax orbax tensorflow keras
    numpy scipy pandas pyarrow sklearn sympy PIL cv2 h5py webdataset fsspec filelock ray hydra omegaconf click absl
    tqdm wandb mlflow tensorboard tensorboardX requests urllib3 botocore boto3 aiohttp httpx grpc google psutil dill
    multiprocess typing_extensions.py
"""
_PACKAGE_FOLDERS = ("site-packages", "dist-packages")
ANY_FOLDER = NOT_PY = ""
RULES: dict[tuple[str, str], Origin] = {
    **{(lib, f"python3.{minor}"): Origin.LIBRARY for lib in ("lib", "lib64") for minor in range(6, 20)},
    **{(ANY_FOLDER, folder): Origin.INSTALLED for folder in _PACKAGE_FOLDERS},
    **{(folder, name): Origin.LIBRARY for folder in _PACKAGE_FOLDERS for name in _WELL_KNOWN.split()},
    ("bin", NOT_PY): Origin.INSTALLED,
}
"""By a folder and a name in it. The last rule that a path meets decides."""
# torch.compile names a file by a hash, in a folder of two letters. Its cache may be anywhere.
_COMPILED_LENGTHS = [2, 55]
# From 3.13, the interpreter puts a frame with this file between a class's caller and its `__init__`.
_INIT_SHIM = "__init__"


@lru_cache(maxsize=1024)
def origin_of(path: str) -> Origin:
    """Returns whose code a file holds. A path in angle brackets, such as `<string>`, is that of generated code."""
    *folders, file = path.split("/")
    is_compiled = [len(part) for part in (*folders[-1:], file)] == _COMPILED_LENGTHS
    if path in ("", _INIT_SHIM) or path.startswith("<") or is_compiled:
        return Origin.LIBRARY
    origin = Origin.OWN
    for folder, name in pairwise((ANY_FOLDER, *folders, file if file[-3:-2] == "." else NOT_PY)):
        origin = RULES.get((folder, name), RULES.get((ANY_FOLDER, name), origin))
    return origin


def own_frame(paths: Sequence[str]) -> int | None:
    """Returns the position of the job's innermost own frame, given the file of each frame, outermost first."""
    origin, position = max(((origin_of(path), at) for at, path in enumerate(paths)), default=(Origin.LIBRARY, 0))
    return None if origin == Origin.LIBRARY else position


def python_frame(name: str, path: str, line: int) -> str:
    """Formats a Python frame as `name (folder/file:line)`."""
    return f"{name} ({'/'.join(path.split('/')[-2:]).lstrip('/')}:{line})"
