"""Lists the errors in a job's log that show a fault of a GPU."""

from functools import partial

from stallwatch.signatures.jobs.signature import PUBLIC_REPORTS, JobSignature

_fault = partial(
    JobSignature,
    case="gpu-fault",
    cause="device fault",
    remedy="The fault is the GPU's, and not the job's. Add `sudo dmesg -T` and `nvidia-smi -q` of that node: they name"
    " the GPU, and tell whether it needs a reset and a drain, or only a restart of the job.",
    verify="`nvidia-smi -q` shows no errors, and `sudo dmesg` no new Xid.",
)

SIGNATURES = (
    _fault(
        id="job-ecc",
        words=("uncorrectable ECC", "ECC_UNCORRECTABLE", "ECCUncorrectable"),
        pattern=r"uncorrectable ECC error (?:encountered|was detected)|[Ee]rror.{0,40}uncorrectable ECC error"
        r"|CUDA_ERROR_ECC_UNCORRECTABLE|cudaErrorECCUncorrectable",
        origin="CUDA's runtime, error 214",
        what="met an uncorrectable ECC error in its GPU, and ended with {error}",
    ),
    _fault(
        id="job-nvlink",
        words=("uncorrectable NVLink", "NVLINK_UNCORRECTABLE", "NvlinkUncorrectable"),
        pattern=r"uncorrectable NVLink error|NVLINK_UNCORRECTABLE|cudaErrorNvlinkUncorrectable",
        origin="CUDA's runtime, error 220",
        what="met an uncorrectable NVLink error, and ended with {error}",
    ),
    _fault(
        id="job-gpu-lost",
        words=("GPU is lost", "GpuIsLost", "GPU_IS_LOST", "GPU requires reset", "nvmlDeviceGetHandleBy"),
        pattern=r"(?:[Ee]rror|failed|WARN).{0,200}(?:GPU is lost|GPU requires reset)|NVMLError_GpuIsLost"
        r"|NVML_ERROR_GPU_IS_LOST|nvmlDeviceGetHandleBy\w{1,20}\(.{0,80}\) failed: Unknown Error",
        origin="NVML's error strings; NCCL, src/misc/nvmlwrap.cc",
        what="found a GPU of its node lost, and ended with {error}",
    ),
    _fault(
        id="job-amd-ecc",
        words=("HW Exception by GPU", "hipErrorECCNotCorrectable"),
        pattern=r"HW Exception by GPU node-\d+ .{0,80}reason :ECC|hipErrorECCNotCorrectable",
        origin=f"ROCm's runtime, from {PUBLIC_REPORTS}",
        what="met an uncorrectable ECC error in its GPU, and ended with {error}",
        remedy="The fault is the GPU's, and not the job's. Add `sudo dmesg -T` and `amd-smi metric --ecc` of that"
        " node: they name the GPU, and tell whether it needs a drain.",
        verify="`amd-smi metric --ecc` shows no new uncorrectable error.",
    ),
)
