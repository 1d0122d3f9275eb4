"""Lists the libraries through which a job feeds a GPU, and the functions to probe in each."""

from typing import NamedTuple


class Runtime(NamedTuple):
    """Names a library by a pattern, and its functions by the kind of call that `queue.bpf.c` takes each for."""

    library: str
    launch: tuple[str, ...] = ()
    slow_launch: tuple[str, ...] = ()
    """These do so much work on the host that a long call is no sign of a wait."""
    sync: tuple[str, ...] = ()
    copy: tuple[str, ...] = ()

    @property
    def targets(self) -> dict[str, tuple[str, ...]]:
        """Returns the symbol for each BPF function."""
        kinds = {"launch": self.launch, "slow_launch": self.slow_launch, "sync": self.sync, "copy": self.copy}
        return {f"on_{kind}_{at}": (name,) for kind, names in kinds.items() for at, name in enumerate(names)}


# `__cudaLaunchKernel` jumps to `cudaLaunchKernel`. A `_ptsz` twin serves code that has a default stream per thread.
CUDA_RUNTIME = Runtime(
    r"libcudart(-\w+)?\.so[.\d]*",
    launch=("cudaLaunchKernel", "cudaLaunchKernel_ptsz", "cudaLaunchKernelExC", "cudaLaunchKernelExC_ptsz"),
    slow_launch=("cudaGraphLaunch", "cudaGraphLaunch_ptsz"),
    sync=("cudaStreamSynchronize", "cudaStreamSynchronize_ptsz", "cudaDeviceSynchronize", "cudaEventSynchronize"),
    copy=("cudaMemcpyAsync", "cudaMemcpyAsync_ptsz", "cudaMemcpy"),
)
HIP_RUNTIME = Runtime(
    r"libamdhip64(-\w+)?\.so[.\d]*",
    launch=("hipLaunchKernel", "hipModuleLaunchKernel", "hipExtModuleLaunchKernel", "_Z24hipExtModuleLaunchKernel"),
    slow_launch=("hipGraphLaunch",),
    sync=("hipStreamSynchronize", "hipDeviceSynchronize", "hipEventSynchronize"),
    copy=("hipMemcpyAsync", "hipMemcpyWithStream", "hipMemcpy"),
)
RUNTIMES = (CUDA_RUNTIME, HIP_RUNTIME)
# These launch past libcudart, about one kernel for each call, and so fill the same queue.
MATH_LIBRARIES = (
    Runtime(
        r"libcublas\.so[.\d]*",
        slow_launch=("cublasSgemm_v2", "cublasSgemmStridedBatched", "cublasGemmEx", "cublasGemmStridedBatchedEx"),
    ),
    Runtime(r"libcublasLt\.so[.\d]*", slow_launch=("cublasLtMatmul",)),
    Runtime(r"libcudnn\.so[.\d]*", slow_launch=("cudnnBackendExecute",)),
)
