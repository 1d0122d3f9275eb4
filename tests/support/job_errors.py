"""Simulated errors in the logs of jobs, with one example for each signature."""

from support.job_files import CUDA_OOM, labelled, traceback


def warning(text, host="gpu17", pid=300, where="misc/socket.cc:50"):
    return f"\n{host}:{pid}:{pid + 40} [0] {where} NCCL WARN {text}\n"


def started(rank, host="gpu17", size=4, bus="19000"):
    words = f"comm 0x1 rank {rank} nranks {size} cudaDev 0 nvmlDev 0 busId {bus} commId 0x2 - Init COMPLETE"
    return f"{host}:{300 + rank}:340 [0] NCCL INFO {words}\n"


def completion(status="status=12", host="gpu17", pid=300):
    words = f"with {status} opcode=129 len=0 vendor err 129 (Recv) localGid ::1 remoteGids::2 hca mlx5_5"
    return warning(f"NET/IB: Got completion from peer 10.0.0.18<46211> {words}", host, pid)


def port_event(event, host="gpu17", pid=300):
    return warning(f"NET/IB : mlx5_4:1 Got async event : {event}", host, pid)


def of_vllm(process, text, level="ERROR"):
    return labelled(f"({process}) {level} 03-09 02:41:17 [core.py:515] ", text)


def raised_by(text):
    return traceback(text, 1)


# By signature: a log that has it, and words of the verdict's summary.
EXAMPLES = {
    "job-ecc": (raised_by("torch.AcceleratorError: CUDA error: uncorrectable ECC error encountered"), "Rank 1 met"),
    "job-nvlink": (raised_by("RuntimeError: CUDA error: uncorrectable NVLink error detected"), "NVLink"),
    "job-gpu-lost": (raised_by("pynvml.NVMLError_GpuIsLost: GPU is lost"), "lost"),
    "job-amd-ecc": ("HW Exception by GPU node-4 (Agent handle: 0x1eb) reason :ECC\n", "ECC"),
    "job-port-down": (port_event("port error"), "mlx5_4:1 on gpu17 went down 1 time"),
    "job-retries-exceeded": (completion(), "mlx5_5 on gpu17 to 10.0.0.18 ran out of retries"),
    "job-completion-error": (completion("status=IBV_WC_LOC_PROT_ERR(4)"), "status 4"),
    "job-libfabric-error": (warning("NET/OFI Request 0x7f completed with error. RC: 5. Error: 15"), "libfabric"),
    "job-ray-memory": (
        traceback("ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory."),
        "host's memory",
    ),
    "job-device-memory": (raised_by(CUDA_OOM), "Tried to allocate 2.00 GiB"),
    "job-xla-memory": (
        traceback("jax.errors.JaxRuntimeError: RESOURCE_EXHAUSTED: Out of memory allocating 9000 bytes."),
        "The job ran out of device memory",
    ),
    "job-kv-cache": (traceback("ValueError: No available memory for the cache blocks."), "KV cache"),
    "job-host-memory": (raised_by("OSError: [Errno 12] Cannot allocate memory"), "host's memory"),
    "job-oom-kill": ("    Last State:     Terminated\n      Reason:       OOMKilled\n", "host's memory"),
    "nccl-shm": (warning("Error while creating shared memory segment /dev/shm/nccl-Qm (size 96)"), "too small"),
    "nccl-shm-attach": (warning("Error while attaching to shared memory segment /dev/shm/nccl-Qm (size 9)"), "find"),
    "nccl-nvls": (warning("Cuda failure 1 'invalid argument'", where="transport/nvls.cc:158"), "NVLS"),
    "nccl-fabric-manager": (
        raised_by("RuntimeError: Unexpected error from cudaGetDeviceCount(). Error 802: system not yet initialized"),
        "fabric manager",
    ),
    "nccl-imex": (warning("MNNVL (cliqueSize 8) is available but not working on this system."), "IMEX"),
    "nccl-registration": (warning("Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory"), "register"),
    "nccl-queue-pair": (warning("Call to ibv_modify_qp failed with error Network is unreachable"), "two RDMA ports"),
    "nccl-plugin": (warning("Error: network AWS Libfabric not found."), "plugin"),
    "nccl-interface": (warning("Bootstrap : no socket interface found"), "no network interface"),
    "nccl-duplicate-gpu": (warning("Duplicate GPU detected : rank 0 and rank 1 both on CUDA device 1000"), "one GPU"),
    "nccl-versions": (warning("Cuda failure 'CUDA driver version is insufficient for CUDA runtime version'"), "fit"),
    "nccl-peer-access": (warning("Cuda failure 217 'peer access is not supported between these two devices'"), "reach"),
    "nccl-connect": (warning("socketStartConnect: Connect to 10.0.0.9<4711> failed : No route to host"), "connect"),
    "nccl-start": (raised_by("RuntimeError: NCCL error in: /c10d/NCCLUtils.hpp:275, invalid usage"), "cannot start"),
    "job-loader-shm": (
        raised_by("RuntimeError: unable to write to file </torch_18_39_0>: No space left on device (28)"),
        "/dev/shm",
    ),
    "job-disk-full": (raised_by("OSError: [Errno 28] No space left on device"), "a disk or a quota is full"),
    "job-checkpoint-write": (raised_by("RuntimeError: PytorchStreamWriter failed writing file data/9"), "checkpoint"),
    "job-storage-error": (raised_by("OSError: [Errno 116] Stale file handle"), "file system"),
    "job-gpu-bug": (" 33%|###Memory access fault by GPU node-3 (Agent handle: 0x5a) on address 0x70\n", "with Memory"),
    "job-gpu-error": (raised_by("RuntimeError: CUDA error: unspecified launch failure"), "launch failure"),
    "job-worker-died": (
        of_vllm("EngineCore pid=9", "Worker proc VllmWorker-3 died unexpectedly, shutting down executor."),
        "Rank 3 has died",
    ),
}
SEEDS = [
    started(0) + port_event("port error") + completion() + EXAMPLES["nccl-shm"][0],
    of_vllm("Worker_TP1 pid=7", traceback(CUDA_OOM)) + EXAMPLES["job-worker-died"][0] + "run.sh: line 5: 77 Killed\n",
]
