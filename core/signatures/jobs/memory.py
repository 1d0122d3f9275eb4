"""Lists the errors of a job that has run out of device memory, or of the host's."""

from functools import partial

from stallwatch.signatures.jobs.signature import PUBLIC_REPORTS, JobSignature

_device = partial(
    JobSignature,
    case="hbm-pressure",
    cause="device memory",
    owner="job",
    what="ran out of device memory, with {error}",
)
_host = partial(
    JobSignature,
    case="memory-pressure",
    cause="host memory",
    owner="job",
    what="ran out of the host's memory, and ended with {error}",
    remedy="Give the job more memory (--mem, limits.memory), or have it keep less: fewer workers, less prefetching."
    " `sudo dmesg -T` on its node tells whether it met its own limit or the node's.",
    verify="The job's peak memory stays under its limit.",
)
_LESS = "Leave it some room: a smaller batch, or recomputed activations, which cost time."
_OTHERS = "`nvidia-smi` shows whether another process holds some of it."

SIGNATURES = (
    _host(
        id="job-ray-memory",
        words=("running low on memory", "RayOutOfMemoryError", "due to memory pressure"),
        pattern=r"killed due to the node running low on memory|RayOutOfMemoryError: More than"
        r"|\b[1-9]\d{0,5} Workers \(tasks / actors\) killed due to memory pressure",
        origin=f"Ray's manual, on out-of-memory prevention, and {PUBLIC_REPORTS}",
    ),
    _device(
        id="job-device-memory",
        words=("out of memory", "OutOfMemoryError", "_ALLOC_FAILED", "OUT_OF_MEMORY", "hipErrorOutOfMemory"),
        pattern=r"(?:CUDA|HIP|XPU|HPU|NPU) out of memory\. |(?:CUDA|HIP) error:? out of memory"
        r"|^torch\.(?:\w+\.)?OutOfMemoryError|(?:CU|HIP)(?:BLAS|DNN)_STATUS_ALLOC_FAILED"
        r"|(?:Error|Exception).{0,200}(?:CUDA_ERROR_OUT_OF_MEMORY|hipErrorOutOfMemory|(?:CUDA|HIP) out of memory)"
        r"|(?:Cuda|HIP) failure:? (?:\d+ )?'out of memory'|Error \[CUDA\]: out of memory"
        r"|CUDA [Ee]rror: out of memory",
        origin="PyTorch's caching allocator; NCCL, src/include/checks.h",
        remedy=f"{_LESS} Against fragmentation in PyTorch, `PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True`."
        f" {_OTHERS}",
    ),
    _device(
        id="job-xla-memory",
        words=("RESOURCE_EXHAUSTED", "Resource exhausted", "ResourceExhaustedError"),
        pattern=r"Error.{0,40}(?:RESOURCE_EXHAUSTED|Resource exhausted).{0,200}(?:[Oo]ut of memory|[Aa]llocat)"
        r"|ResourceExhaustedError: .{0,300}(?:OOM|allocate memory|Graph execution)",
        origin=f"jaxlib 0.10; TensorFlow, from {PUBLIC_REPORTS}",
        remedy=f"{_LESS} JAX takes 75% of it unless XLA_PYTHON_CLIENT_MEM_FRACTION says more. {_OTHERS}",
    ),
    _device(
        id="job-kv-cache",
        words=("desired GPU memory utilization", "memory for the cache blocks", "KV cache", "mem-fraction-static"),
        pattern=r"is less than desired GPU memory utilization|No available memory for the cache blocks"
        r"|larger than the (?:maximum number of tokens that can be stored in|available) KV cache"
        r"|Not enough memory\. Please try to increase --mem-fraction-static",
        origin=f"vLLM and SGLang, from {PUBLIC_REPORTS}",
        needs_exception=True,
        what="has too little device memory for the model and its KV cache, and ended with {error}",
        remedy=f"Change `--gpu-memory-utilization`, shorten `--max-model-len`, or use more GPUs. {_OTHERS}",
    ),
    _host(
        id="job-host-memory",
        words=("MemoryError", "DefaultCPUAllocator", "Cannot allocate memory", "bad_alloc"),
        pattern=r"^(?:[\w.]+\._?Array)?MemoryError|DefaultCPUAllocator: (?:can't allocate|not enough) memory"
        r"|\[Errno 12\] Cannot allocate memory|unable to mmap .{0,400}Cannot allocate memory|std::bad_alloc",
        origin="Python, NumPy and PyTorch's CPU allocator",
        needs_exception=True,
    ),
    _host(
        id="job-oom-kill",
        words=("OOMKilled",),
        pattern=r"\b[Rr]eason\"?[:=] *\"?OOMKilled|(?<!\d)\d+/\d+ +OOMKilled|\(OOMKilled\)",
        origin="Kubernetes, a container's status. The kills that Slurm reports are worded by it too",
    ),
)
