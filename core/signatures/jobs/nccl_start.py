"""Lists the errors with which NCCL or RCCL fails to start. The more telling ones come first."""

from functools import partial

from stallwatch.signatures.jobs.signature import PUBLIC_REPORTS, JobSignature

_start = partial(
    JobSignature,
    case="nccl-init-failure",
    cause="setup",
    owner="job",
    subject="NCCL",
    names_rank=False,
    verify="With NCCL_DEBUG=INFO, every rank logs `Init COMPLETE`, and the job makes steps.",
)
_FABRIC_MANAGER = (
    "On that node, `systemctl status nvidia-fabricmanager` has to show it running, in the driver's version, and"
    " `nvidia-smi -q` the fabric's state as Completed."
)
_DEBUG = "Run the job with `NCCL_DEBUG=INFO`, and read the first line with NCCL WARN, on any rank."

SIGNATURES = (
    _start(
        id="nccl-shm",
        words=("shared memory segment", "/dev/shm/nccl-", "posix_fallocate"),
        pattern=r"Error while creating shared memory segment|failed to extend /dev/shm/nccl-"
        r"|Call to posix_fallocate failed",
        origin="NCCL, src/misc/shmutils.cc",
        what="NCCL cannot start, since /dev/shm is too small or full: {error}",
        remedy="Give the container more shared memory: `--shm-size=8g` or `--ipc=host`; in Kubernetes, an emptyDir with"
        " `medium: Memory` at /dev/shm.",
    ),
    _start(
        id="nccl-shm-attach",
        words=("shared memory segment",),
        pattern=r"Error while attaching to shared memory segment",
        origin="NCCL, src/misc/shmutils.cc",
        may_follow=True,
        what="NCCL cannot start, since a rank does not find another's file in /dev/shm: {error}",
        remedy="Have the ranks of a node share one /dev/shm, and keep systemd from emptying it at a logout:"
        " `RemoveIPC=no` in logind.conf.",
    ),
    _start(
        id="nccl-nvls",
        words=("NVLink SHARP", "nvls.cc"),
        pattern=r"Failed to bind NVLink SHARP|nvls\.cc:\d+ NCCL WARN Cuda failure",
        origin="NCCL, src/transport/nvls.cc",
        owner="node",
        what="NCCL cannot set up NVLS (NVLink SHARP), which the fabric manager and the NVSwitches provide: {error}",
        remedy=f"{_FABRIC_MANAGER} If it was restarted, reset the GPUs. `NCCL_NVLS_ENABLE=0` runs the job meanwhile.",
    ),
    _start(
        id="nccl-fabric-manager",
        words=("system not yet initialized", "SYSTEM_NOT_READY", "cudaErrorSystemNotReady"),
        pattern=r"system not yet initialized|CUDA_ERROR_SYSTEM_NOT_READY|cudaErrorSystemNotReady",
        origin="CUDA's runtime, error 802",
        owner="node",
        what="CUDA and NCCL cannot start, since the fabric manager has not set up the NVSwitches: {error}",
        remedy=_FABRIC_MANAGER,
    ),
    _start(
        id="nccl-imex",
        words=("is available but not",),
        pattern=r"MNNVL \(cliqueSize \d+\) is available but not",
        origin="NCCL, src/mnnvl.cc",
        what="NCCL cannot use NVLink between nodes, since IMEX does not work: {error}",
        remedy="Check `nvidia-imex-ctl -N`, and give the job a channel in /dev/nvidia-caps-imex-channels."
        " `NCCL_MNNVL_ENABLE=0` runs it meanwhile.",
    ),
    _start(
        id="nccl-registration",
        words=("Call to ibv_", "Unable to register memory"),
        pattern=r"Call to ibv_(?:reg_(?:dmabuf_)?mr|create_[cq][qp]|alloc_pd)\w{0,20} failed"
        r"|NET/OFI Unable to register memory",
        origin=f"NCCL, src/misc/ibvwrap.cc; aws-ofi-nccl, from {PUBLIC_REPORTS}",
        what="NCCL cannot register memory for RDMA: {error}",
        remedy="Let the job lock memory: `ulimit -l` has to be unlimited inside it (`--ulimit memlock=-1`,"
        " LimitMEMLOCK=infinity for slurmd or containerd). After `Bad address` or `Invalid argument`, load"
        " nvidia-peermem.",
    ),
    _start(
        id="nccl-queue-pair",
        words=("Call to ibv_modify_qp", "incompatible"),
        pattern=r"Call to ibv_modify_qp failed(?!.*retrying)"
        r"|NET/IB ?: (?:Attempted to (?:connect|merge)|Remote \S+ device is) incompatible",
        origin="NCCL, src/misc/ibvwrap.cc and src/transport/net_ib/",
        what="NCCL cannot connect two RDMA ports: {error}",
        remedy="Choose ports of one network with NCCL_IB_HCA, and on RoCE a routed address with NCCL_IB_GID_INDEX."
        " `show_gids` lists them.",
    ),
    _start(
        id="nccl-plugin",
        words=("any NET plugin", "Error: network ", "NCCL WARN NET/OFI"),
        pattern=r"Failed to initialize any NET plugin|Error: network .{1,40} not found"
        r"|NCCL WARN NET/OFI (?:Couldn't (?:open|create|enable)|Creating new endpoint .{0,60}failed)",
        origin=f"NCCL, src/plugin/net.cc; aws-ofi-nccl, from {PUBLIC_REPORTS}",
        what="NCCL cannot start its network plugin: {error}",
        remedy="Unset NCCL_NET, or give the job the plugin that it names, with its libraries and devices. The lines"
        " with NET/ in a log at `NCCL_DEBUG=INFO` tell what is missing.",
    ),
    _start(
        id="nccl-interface",
        words=("no socket interface", "No usable listening", "no interface found"),
        pattern=r"Bootstrap ?: no socket interface found|No usable listening interface found"
        r"|NET/Socket ?: no interface found",
        origin="NCCL, src/bootstrap.cc",
        what="NCCL cannot start, since it finds no network interface: {error}",
        remedy="Set NCCL_SOCKET_IFNAME to an interface that `ip addr` shows inside the job, on every node.",
    ),
    _start(
        id="nccl-duplicate-gpu",
        words=("Duplicate GPU detected", "are using the same GPU"),
        pattern=r"Duplicate GPU detected|Multiple Ranks are using the same GPU",
        origin="NCCL, src/init.cc",
        what="NCCL cannot start, since two ranks use one GPU: {error}",
        remedy="Start no more ranks than the node has GPUs, and call `torch.cuda.set_device(local_rank)` in each"
        " before its first collective.",
    ),
    _start(
        id="nccl-versions",
        words=("Mismatched NCCL version", "driver version is insufficient", "libnvidia-ml.so", "nvmlInit"),
        pattern=r"Mismatched NCCL version detected|Cuda failure (?:\d+ )?'CUDA driver version is insufficient"
        r"|Failed to open libnvidia-ml\.so|nvmlInit(?:_v2)?\(\) failed",
        origin="NCCL, src/init.cc and src/misc/nvmlwrap.cc",
        what="NCCL cannot start, since it does not fit the driver or another rank's NCCL: {error}",
        remedy="Use one NCCL on all nodes, built for a CUDA that their drivers support. After an upgrade of the driver,"
        " reboot the node.",
    ),
    _start(
        id="nccl-peer-access",
        words=("peer access is not", "P2P is disabled between", "failed to peer with", "hipIpcGetMemHandle failed"),
        pattern=r"failure:? (?:\d+ )?'peer access is not supported|failed to peer with device"
        r"|(?:WARN |^)P2P is disabled between NVLINK connected GPUs|hipIpcGetMemHandle failed",
        origin=f"NCCL, src/transport/p2p.cc and src/graph/paths.cc; RCCL, from {PUBLIC_REPORTS}",
        what="NCCL cannot start, since two GPUs cannot reach each other's memory: {error}",
        remedy="`nvidia-smi topo -p2p r` shows which can. `NCCL_P2P_DISABLE=1` runs the job without that; on ROCm, see"
        " HSA_ENABLE_IPC_MODE_LEGACY.",
    ),
    _start(
        id="nccl-connect",
        words=("onnect to ", "onnect returned"),
        pattern=r"(?:[sS]ocket\w{1,20}|Net ?): [Cc]onnect (?:to \S{1,300} (?:failed ?: |returned )|returned )"
        r"(?!.*retrying)",
        origin="NCCL, src/misc/socket.cc",
        may_follow=True,
        what="NCCL cannot start, since a rank cannot connect to another: {error}",
        remedy="Set NCCL_SOCKET_IFNAME to an interface on which all nodes reach each other, and open the firewall"
        " between them. If the log of that peer is not among these, add it: it may have died first.",
    ),
    _start(
        id="nccl-start",
        words=("NCCLUtils.", "ncclCommInitRank"),
        pattern=r"NCCL error in: \S{0,300}NCCLUtils\.[ch]pp:\d+, (?:unhandled|internal|invalid)"
        r"|ncclCommInitRank\w{0,10}\W.{0,200}failed",
        origin=f"PyTorch, XLA and Horovod, from {PUBLIC_REPORTS}",
        may_follow=True,
        is_generic=True,
        raised_under=frozenset(
            (
                "init_process_group",
                "_verify_param_shape_across_processes",
                "_sync_params_and_buffers",
                "ncclCommInitRank",
            )
        ),
        what="NCCL cannot start: {error}",
        remedy=_DEBUG,
    ),
)
