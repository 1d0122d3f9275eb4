"""Tells the code that everybody has from a job's own.

A Python frame holds only its file's name and that file's folder, and a job's `data/dataloader.py` looks like PyTorch's.
So a frame is public only if the public file of that name really defines its function.
"""

import re
import sys
import sysconfig
from functools import cache
from pathlib import Path

from stallwatch.daemon.history.redaction.public_functions import PUBLIC_FUNCTIONS

_DEFINITION = re.compile(r"^\s*(?:async def|def|class) (\w+)", re.MULTILINE)
_STANDARD_MODULE = re.compile(r"python3[\d.]*t?/(\w+)\.py|<frozen (\w+)[\w.]*>")
_IN_A_PACKAGE = re.compile(r"\w+/\w+\.py")
_NO_STANDARD_PACKAGES = ("site-packages", "test", "tests", "idlelib", "tkinter")
# Many projects have files of these names, and such functions in them.
_COMMON_FILES = re.compile(
    r"(data/(dataset|sampler)|(v2|transforms)/\w+|modules/(loss|transformer)|trainer/trainer)\.py"
)
_COMMON_FUNCTION = re.compile(r"__\w+__|<\w+>|forward|transform|fit|train|test|validate|predict")

_LIBRARIES = (
    *("c", "m", "dl", "rt", "z", "zstd", "lzma", "bz2", "pthread", "gomp", "omp", "iomp5", "tbb", r"stdc\+\+", "gcc_s"),
    *("ssl", "crypto", "curl", "ffi", "numa", "aio", "uring", "fuse3?", "jemalloc", "tcmalloc(_minimal)?"),
    *(r"python[\d.]*t?", "c10(_cuda|_hip)?", "torch(_(cpu|cuda|hip|python|cuda_linalg))?", "gloo", "arrow"),
    *("cuda", "cudart", "cudnn(_(ops|cnn|adv|graph|heuristic|engines_precompiled))?", "cublas(Lt)?", "cufile", "cufft"),
    *("cusparse", "cusolver", "curand", "cupti", "nvrtc", "nvidia-ml", "nccl(-net(-(ofi|ibext|gcp))?)?", "rccl", "hcl"),
    *("Synapse", "hsa-runtime64", "amdhip64", "ibverbs", "rdmacm", "mlx5", "fabric", "mpi", "uc[pst]"),
    *("(scipy_)?openblas(64_)?", "mkl_(core|avx2|avx512|intel_thread|gnu_thread)", "jpeg", "turbojpeg", "png16"),
    *("webp", "avcodec", "avformat", "avutil", "swscale", "jax_common", "tensorflow_(cc|framework)"),
)
# A wheel's copy of a library has a hash in its name.
_PUBLIC_LIBRARY = re.compile(
    rf"(lib({'|'.join(_LIBRARIES)})|ld-linux(-x86-64|-aarch64)?)(-[\d.]+|-[0-9a-f]{{8}})*\.so[\d.]*"
    r"|\[?vdso\]?|python[\d.]*t?|bash|dash|busybox"
)
_EXTENSION = re.compile(r"(\w+)\.(cpython-[\w-]+|abi3)\.so")
_PUBLIC_EXTENSIONS = ("_multiarray_umath", "_imaging", "_safetensors_rust", "tokenizers", "cv2", "xla_extension")


def is_public_library(name: str) -> bool:
    """Tells whether a native file is the system's or a well-known package's, and so its functions too."""
    if extension := _EXTENSION.fullmatch(name):
        return extension[1] in sys.stdlib_module_names or extension[1] in _PUBLIC_EXTENSIONS
    return bool(_PUBLIC_LIBRARY.fullmatch(name))


@cache
def _of_packages() -> dict[str, frozenset[str]]:
    entries = (entry.split() for entry in PUBLIC_FUNCTIONS.strip().split("\n\n"))
    return {file: frozenset(names) for file, *names in entries}


@cache
def _of_standard_library(file: str) -> frozenset[str]:
    """Returns what a file of a standard package defines in our own Python. The job's may differ a little."""
    if not _IN_A_PACKAGE.fullmatch(file):
        return frozenset()
    root = Path(sysconfig.get_path("stdlib"))
    sources = (source for source in (root / file, *root.glob(f"*/{file}")) if source.is_file())
    standard = (source for source in sources if source.relative_to(root).parts[0] not in _NO_STANDARD_PACKAGES)
    return frozenset(name for source in standard for name in _DEFINITION.findall(source.read_text("utf-8", "replace")))


def is_public_frame(function: str, file: str) -> bool:
    """Tells whether a Python function, with or without its class, is the standard library's or a known package's."""
    if module := _STANDARD_MODULE.fullmatch(file):
        return (module[1] or module[2]) in sys.stdlib_module_names
    parts = function.split(".")
    if _COMMON_FILES.fullmatch(file) and all(map(_COMMON_FUNCTION.fullmatch, parts)):
        return False
    defined = _of_packages().get(file) or _of_standard_library(file)
    return bool(defined) and all(part in defined or re.fullmatch(r"<\w+>", part) for part in parts)
