"""Lists the messages of NCCL and RCCL that show a fault of an RDMA port, or of the path between two."""

from functools import partial

from stallwatch.signatures.jobs.signature import PUBLIC_REPORTS, JobSignature

_link = partial(
    JobSignature,
    case="rdma-link",
    cause="fabric",
    owner="shared",
    subject="{device}",
    names_rank=False,
    may_follow=True,
    origin="NCCL 2.10 to 2.30, src/transport/net_ib.cc and net_ib/",
    verify="`ibstat` shows the ports active, and the job's log has no more such lines.",
)
_PEER = r"Got completion (?:from peer (?P<peer>[\w.:%-]{1,300})(?:<\d+>)? )?with "
_HCA = r"(?:.{0,400} hca (?P<device>[\w+]{1,64}))?"
_BOTH_ENDS = "On both hosts, look at `ibstat`, at `perfquery` twice, and for mlx5 in `sudo dmesg -T`."

SIGNATURES = (
    _link(
        id="job-port-down",
        words=("async event", "async fatal event"),
        pattern=r"NET/IB ?: (?:(?P<device>[\w+]{1,64}:\d{1,3}) )?(?:Got (?:non-fatal )?async (?:error )?event ?: "
        r"port error|(?:Got async event |async fatal event): local catastrophic error)",
        owner="node",
        outlasts_steps=True,
        what="RDMA port {device} on {host} went down {times} while the job used it",
        what_with_no_device="RDMA port on {host} went down {times} while the job used it",
        remedy="Check that port with `ibstat` and `mlxlink -m -c`, and reseat, clean or replace its cable and"
        " transceivers. If the ports of other hosts dropped at the same time, look at their switch.",
    ),
    _link(
        id="job-retries-exceeded",
        words=("Got completion",),
        pattern=rf"{_PEER}(?:error |status=)(?:\w+\()?(?P<status>1[23])\b{_HCA}",
        what="RDMA from {device} on {host} to {peer} ran out of retries (status {status}), and no process is seen to"
        " die before that, so the path between them has failed",
        remedy=f"{_BOTH_ENDS} If the peer's log is not among these, add it: a peer that dies looks the same. If it"
        " fails at every start, check NCCL_IB_HCA, NCCL_IB_GID_INDEX and the routes with `ib_write_bw`.",
    ),
    _link(
        id="job-completion-error",
        words=("Got completion",),
        pattern=rf"{_PEER}(?:error |status=)(?:\w+\()?(?P<status>\d{{1,2}})\b{_HCA}",
        what="RDMA from {device} on {host} to {peer} ended with a completion error (status {status})",
        remedy="Status 5 only follows an earlier error, so look for the first on any host. Status 4, 10 and 11 mean"
        f" that memory could not be reached: check ACS, the IOMMU and nvidia-peermem. {_BOTH_ENDS}",
    ),
    _link(
        id="job-libfabric-error",
        words=("completed with error",),
        pattern=r"NET/OFI Request (?:\S{1,20} )?completed with error",
        origin=f"aws-ofi-nccl, from {PUBLIC_REPORTS}",
        subject="libfabric",
        what="A transfer over libfabric failed on {host}, and no process is seen to die before that: {error}",
        remedy="Add the logs of the other hosts, since a peer that dies looks the same. If it fails at every start,"
        " check that the hosts share a zone and that their security group allows all traffic among them.",
        verify="The job's log has no more such lines.",
    ),
)
