"""Lists every reader that `analyze` uses. An answer lists the kinds in one file in this order."""

from stallwatch.probes.files import unjudged
from stallwatch.probes.files.collectives.hcl_log import HclLog
from stallwatch.probes.files.collectives.nccl_log import NcclLog
from stallwatch.probes.files.collectives.nccl_tests import NcclTests
from stallwatch.probes.files.collectives.nccl_topology import NcclTopology
from stallwatch.probes.files.devices.cufile import CufileJson, CufileLog, GdsCheck
from stallwatch.probes.files.devices.ethtool import Ethtool
from stallwatch.probes.files.devices.ibstat import Ibstat
from stallwatch.probes.files.devices.nvme_smart import NvmeSmart
from stallwatch.probes.files.devices.smi_links import NvlinkStatus
from stallwatch.probes.files.devices.smi_query import SmiText, SmiXml
from stallwatch.probes.files.procfs.mdstat import Mdstat
from stallwatch.probes.files.profiles.folded import Folded
from stallwatch.probes.files.profiles.perf_report import PerfReport
from stallwatch.probes.files.profiles.perf_script import PerfScript
from stallwatch.probes.files.reader import BaseReader
from stallwatch.probes.files.system.kernel_messages import KernelMessages
from stallwatch.probes.files.system.lspci import Lspci
from stallwatch.probes.files.system.turbostat import Turbostat

READERS: tuple[type[BaseReader], ...] = (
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
