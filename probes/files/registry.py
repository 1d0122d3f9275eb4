"""Lists every reader that `analyze` uses. An answer lists the kinds in one file in this order."""

from stallwatch.probes.files import unjudged
from stallwatch.probes.files.collectives import hcl_log, nccl_log, nccl_tests, nccl_topology
from stallwatch.probes.files.devices import (
    amd_smi,
    cufile,
    dcgm,
    ethtool,
    gpu_burn,
    ibstat,
    nvme_smart,
    perfquery,
    rocm_smi,
    smart_text,
    smi_columns,
    smi_links,
    smi_query,
    smi_table,
)
from stallwatch.probes.files.jobs import flight_recorder, job_log, py_spy, ras
from stallwatch.probes.files.procfs import mdstat
from stallwatch.probes.files.profiles import folded, perf_report, perf_script
from stallwatch.probes.files.reader import BaseReader
from stallwatch.probes.files.servers import scrapes
from stallwatch.probes.files.system import kernel_messages, lspci, turbostat
from stallwatch.probes.files.traces import kineto

READERS: tuple[type[BaseReader], ...] = (
    kernel_messages.KernelMessages,
    nccl_log.NcclLog,
    nccl_tests.NcclTests,
    nccl_topology.NcclTopology,
    hcl_log.HclLog,
    job_log.JobLog,
    flight_recorder.FlightRecorder,
    flight_recorder.PastedDump,
    kineto.TraceFile,
    kineto.PastedTrace,
    kineto.NsightReport,
    ras.Ras,
    py_spy.PySpy,
    lspci.Lspci,
    smi_query.SmiText,
    smi_query.SmiXml,
    smi_links.NvlinkStatus,
    mdstat.Mdstat,
    perf_script.PerfScript,
    perf_report.PerfReport,
    folded.Folded,
    turbostat.Turbostat,
    cufile.CufileLog,
    cufile.CufileJson,
    cufile.GdsCheck,
    ethtool.Ethtool,
    ibstat.Ibstat,
    perfquery.Perfquery,
    nvme_smart.NvmeSmart,
    smart_text.SmartText,
    unjudged.Iostat,
    unjudged.Mountstats,
    unjudged.LustreStats,
    unjudged.SmiTopology,
    smi_table.SmiTable,
    smi_table.SmiErrors,
    smi_columns.SmiCsv,
    smi_columns.SmiDmon,
    dcgm.Dcgm,
    amd_smi.AmdSmi,
    rocm_smi.RocmSmi,
    gpu_burn.GpuBurn,
    scrapes.Scrapes,
    unjudged.BugReport,
    unjudged.HostLoad,
    unjudged.Inventory,
    unjudged.JobState,
    unjudged.FabricTool,
)
