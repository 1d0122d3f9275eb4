"""Every reader."""

from stallwatch.probes.files import unjudged
from stallwatch.probes.files.cufile import CufileJson, CufileLog, GdsCheck
from stallwatch.probes.files.ethtool import Ethtool
from stallwatch.probes.files.folded import Folded
from stallwatch.probes.files.hcl_log import HclLog
from stallwatch.probes.files.ibstat import Ibstat
from stallwatch.probes.files.kernel_messages import KernelMessages
from stallwatch.probes.files.lspci import Lspci
from stallwatch.probes.files.mdstat import Mdstat
from stallwatch.probes.files.nccl_log import NcclLog
from stallwatch.probes.files.nccl_tests import NcclTests
from stallwatch.probes.files.nccl_topology import NcclTopology
from stallwatch.probes.files.nvme_smart import NvmeSmart
from stallwatch.probes.files.perf_report import PerfReport
from stallwatch.probes.files.perf_script import PerfScript
from stallwatch.probes.files.reader import Reader
from stallwatch.probes.files.smi_links import NvlinkStatus
from stallwatch.probes.files.smi_query import SmiText, SmiXml
from stallwatch.probes.files.turbostat import Turbostat

READERS: tuple[type[Reader], ...] = (
    KernelMessages,
    NcclLog,
    NcclTests,
    NcclTopology,
    HclLog,
    Lspci,
    SmiText,
    SmiXml,
    NvlinkStatus,
    Mdstat,
    PerfScript,
    PerfReport,
    Folded,
    Turbostat,
    CufileLog,
    CufileJson,
    GdsCheck,
    Ethtool,
    Ibstat,
    NvmeSmart,
    unjudged.Iostat,
    unjudged.Mountstats,
    unjudged.LustreStats,
    unjudged.SmiTopology,
    unjudged.SmiTable,
    unjudged.BugReport,
)
