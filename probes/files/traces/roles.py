"""Tells from its category and name what an event of PyTorch's profiler is, on NVIDIA's and AMD's GPUs."""

import re
from enum import IntEnum


class Role(IntEnum):
    """Classifies an event. Of the GPU's operations that run at once, the one with the lowest role counts."""

    COMPUTE = 0
    COLLECTIVE = 1
    UPLOAD = 2
    DOWNLOAD = 3
    COPY = 4
    # Calls of CUDA or HIP
    LAUNCH = 5
    WAIT = 6
    COPY_CALL = 7
    OTHER_CALL = 8
    # What else the host does
    OPERATOR = 9
    FUNCTION = 10
    STEP = 11
    OPTIMIZER = 12
    LOADER = 13
    HOST_COLLECTIVE = 14
    PAUSE = 15
    NONE = 16


# The capitalised categories are those of 2021.
DEFAULT_ROLES = {
    **dict.fromkeys(("kernel", "Kernel"), Role.COMPUTE),
    **dict.fromkeys(("gpu_memcpy", "gpu_memset", "Memcpy", "Memset"), Role.COPY),
    **dict.fromkeys(("cuda_runtime", "cuda_driver", "Runtime"), Role.OTHER_CALL),
    **dict.fromkeys(("cpu_op", "user_annotation", "Operator"), Role.OPERATOR),
    "python_function": Role.FUNCTION,
    "overhead": Role.PAUSE,
}
_PATTERNS = {
    Role.COMPUTE: {
        # NCCL and RCCL; then vLLM's, SGLang's and PyTorch's own all-reduces, and the exchanges of experts.
        Role.COLLECTIVE: r"(?i)[nr]ccl|mscc?l|nvshmem|cross_device_reduce|(one|two)_?shot_?all_?reduce"
        r"|multimem_all_|deep_ep::",
        Role.COPY: r"__amd_rocclr_(copy|fill)Buffer",
    },
    Role.COPY: {Role.UPLOAD: r"Pageable -> Device", Role.DOWNLOAD: r"Device -> Pageable"},
    Role.OTHER_CALL: {
        Role.LAUNCH: r"Launch(Cooperative)?Kernel|GraphLaunch",
        Role.WAIT: r"Synchronize|Memcpy(2D|DtoH|HtoD|WithStream)?(_v2)?$",
        Role.COPY_CALL: r"Memcpy",
        Role.PAUSE: r"(Malloc|Free)(Host)?$|Host(Alloc|Register)|(Module|Library)Load|GraphInstantiate",
        Role.NONE: r"Get|Query|Occupancy|IsCapturing|Peek|Attribute|Event(Record|Create|Destroy)|WaitEvent",
    },
    Role.OPERATOR: {
        Role.STEP: r"^ProfilerStep#\d{1,18}$",
        Role.OPTIMIZER: r"^Optimizer\.step#",
        Role.LOADER: r"(?i)^enumerate\(Data(Loader|Pipe)\)|dataloader_next|^(data_?load(er|ing)?|(get|next)_batch)$",
        Role.HOST_COLLECTIVE: r"^gloo:",
        Role.PAUSE: r"\(dynamo_timed\)|^_compile\.|^(entire_frame|backend|inductor)_compile|(?i:save_checkpoint)",
    },
    Role.FUNCTION: {
        Role.LOADER: r"utils/data/dataloader\.py\(\d+\): __next__",
        Role.PAUSE: r"serialization\.py\(\d+\): (save|load)$|state_dict_saver\.py\(\d+\): save$"
        r"|_dynamo/convert_frame\.py\(\d+\): _compile$|profiler/profiler\.py\(\d+\): (step|start|stop)$",
        Role.NONE: r"^<|^nn\.Module: ",
    },
}
_COMPILED = {
    default: [(role, re.compile(pattern)) for role, pattern in patterns.items()]
    for default, patterns in _PATTERNS.items()
}
_LIBRARY = re.compile(r"^(torch|threading|runpy|contextlib)[/.]|-packages/torch/|/lib/python[\d.]+/\w+\.py|^<")


def role_of(default: Role, name: str) -> Role:
    """Returns the role of an event whose category has this default."""
    return next((role for role, pattern in _COMPILED.get(default, ()) if pattern.search(name)), default)


def is_own_code(frame: str) -> bool:
    """Tells whether a frame, such as `train.py(31): step`, is outside PyTorch and Python's own library."""
    return not _LIBRARY.search(frame)
