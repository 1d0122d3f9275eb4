"""Lists the errors that end a rank and have no case of their own, but a remedy."""

from functools import partial

from stallwatch.signatures.jobs.signature import PUBLIC_REPORTS, JobSignature

_crash = partial(JobSignature, case="rank-crash", cause="own", owner="job", what="failed first, with {error}")
_ON_NODE = "Add `sudo dmesg -T` of its node, which tells a fault of the GPU from one of the job."

SIGNATURES = (
    _crash(
        id="job-loader-shm",
        words=("shared memory", "unable to write to file <"),
        pattern=r"workers are out of shared memory|insufficient shared memory \(shm\)"
        r"|unable to (?:write to|allocate shared memory\(shm\) for) file </torch_",
        origin="PyTorch 2.13, its DataLoader and MapAllocator",
        what="failed first, since /dev/shm is too small for its DataLoader's workers: {error}",
        remedy="Give the container more shared memory (`--shm-size=8g`, or an emptyDir with `medium: Memory` at"
        " /dev/shm), or use fewer workers.",
    ),
    _crash(
        id="job-disk-full",
        words=("No space left on device", "Disk quota exceeded", "StorageFull"),
        pattern=r"No space left on device|Disk quota exceeded|kind: StorageFull",
        origin="the C library's ENOSPC and EDQUOT",
        needs_exception=True,
        what="failed first, since a disk or a quota is full: {error}",
        remedy="See `df -h`, `df -i` and `quota` for the folder that it wrote to, and free some room. The file that it"
        " was writing is cut off, so do not resume from it.",
    ),
    _crash(
        id="job-checkpoint-write",
        words=("failed writing file", "unexpected pos"),
        pattern=r"PytorchStreamWriter failed writing file|inline_container\.cc:\d+\] \. unexpected pos",
        origin=f"torch.save, from {PUBLIC_REPORTS}",
        needs_exception=True,
        what="failed first, as it wrote a checkpoint; most often the disk or a quota is full: {error}",
        remedy="See `df -h` and `quota` for the checkpoint's folder. That checkpoint is cut off, so do not resume from"
        " it.",
    ),
    _crash(
        id="job-storage-error",
        words=("Input/output error", "Stale file handle", "ransport endpoint", "Read-only file system"),
        pattern=r"\[Errno (?:5|30|107|108|116)\] ",
        origin="Python's OSError",
        needs_exception=True,
        what="failed first, on an error of a file system: {error}",
        remedy="Add `sudo dmesg -T` of its node, which tells whether a drive or a file server has failed.",
    ),
    _crash(
        id="job-gpu-bug",
        words=("illegal memory access", "device-side assert", "misaligned address", "ILLEGAL_ADDRESS", "access fault"),
        pattern=r"(?:rror|failure).{0,200}(?:an illegal memory access|device-side assert triggered|misaligned address)"
        r"|CUDA_ERROR_ILLEGAL_ADDRESS|Memory access fault by GPU node-",
        origin=f"CUDA's runtime, errors 700, 710 and 716; ROCm's, from {PUBLIC_REPORTS}",
        remedy="This is most often a bug of the job, such as an index out of range. Run it with"
        " `CUDA_LAUNCH_BLOCKING=1` (`HIP_LAUNCH_BLOCKING=1` on ROCm), which gives the right line. If it fails on one"
        " node alone, add that node's `sudo dmesg -T`.",
    ),
    _crash(
        id="job-gpu-error",
        words=("launch failure", "unknown error", "LAUNCH_FAILED", "or unavailable", "over nvlink", "HW Exception by"),
        pattern=r"(?:CUDA|HIP|Cuda) (?:error|failure):? (?:\d+ )?'?(?:unspecified launch failure|unknown error"
        r"|(?:all )?CUDA-capable device\S* \S+ busy or unavailable|Invalid access of peer GPU memory over nvlink)"
        r"|CUDA_ERROR_LAUNCH_FAILED|HW Exception by GPU node-",
        origin=f"CUDA's runtime, errors 46, 226, 719 and 999; ROCm's, from {PUBLIC_REPORTS}",
        remedy=_ON_NODE,
    ),
    _crash(
        id="job-worker-died",
        words=("died unexpectedly", "A worker died", " died, exit code"),
        pattern=r"(?:VllmWorker-(?P<rank>\d{1,5})|Engine core proc \S+|RayWorkerProc \S+|The actor) died unexpectedly"
        r"|A worker died or was killed|Worker \w+ pid \d+ died, exit code: (?!-15\b)",
        origin=f"vLLM and Ray, from {PUBLIC_REPORTS}",
        cause="passed on",
        what="has died, and left no error of its own: {error}",
        remedy="Look for `Killed process` or a segfault in `sudo dmesg -T` on its node, and add that worker's own log.",
    ),
)
