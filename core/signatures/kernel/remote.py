"""Lists the signatures of NFS and Lustre servers that do not answer. The daemon measures a job's wait instead."""

from functools import partial

from stallwatch.signatures.kernel.signature import LINUX, KernelSignature

_TARGET = r"(?P<server>MGC[\d.]{7,15}|[\w-]{1,32}-(?:OST|MDT)[0-9a-f]{4})"
_LUSTRE = rf"(?:Lustre(?:Error)?: (?:[0-9a-f]{{2,3}}-[0-9a-f]: )?)?\b{_TARGET}\S{{0,64}}: "
_server = partial(
    KernelSignature,
    case="remote-storage",
    owner="shared",
    subject="{server}",
    ending="it has answered since",
    remedy="If other nodes log the same, send this to whoever runs the storage. If not, look at this node's path to"
    " {server}: its link, MTU and firewall.",
    verify="`ls` answers on the mount, and `sudo dmesg` shows no new timeout.",
)
_lustre = partial(_server, origin="Lustre: lustre/ptlrpc/{import,client}.c")

SIGNATURES = (
    _server(
        id="nfs-not-responding",
        words=("nfs: server ",),
        pattern=r"nfs: server (?P<server>\S{1,255}) not responding",
        origin=f"{LINUX}net/sunrpc/clnt.c",
        ended_by=r"nfs: server (?P<server>\S{1,255}) OK",
        what="The NFS server {server} stopped answering",
    ),
    _lustre(
        id="lustre-evicted",
        words=("This client was evicted by",),
        pattern=rf"{_LUSTRE}This client was evicted by",
        ends_jobs=True,
        what="The Lustre server {server} evicted this node, which fails the reads and writes under way",
    ),
    _lustre(
        id="lustre-connection-lost",
        words=("was lost; in progress operations", ": Connection restored to "),
        pattern=rf"{_LUSTRE}Connection to .{{1,200}} was lost",
        ended_by=rf"{_LUSTRE}Connection restored",
        what="The connection to the Lustre server {server} was lost",
    ),
    _lustre(
        id="lustre-timeouts",
        words=("Request sent has ", ": Connection restored to "),
        pattern=rf"(?:Lustre: \S{{1,80}} )?@@@ Request sent has (?:timed out|failed).{{1,200}}? o\d+->{_TARGET}",
        min_count=3,
        apart_s=5,
        ended_by=rf"{_LUSTRE}Connection restored",
        what="Requests to the Lustre server {server} time out again and again",
    ),
)
