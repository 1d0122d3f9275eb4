"""Gives the `Jobs` sample: each job's ranks, and where their time went.

It reads the scheduler tracepoints through `ledger.bpf.c`, or else `/proc/PID/task/TID/schedstat`. The rest comes from
`/proc/PID` and from the cgroups' CPU files.
"""

from collections import defaultdict

from stallwatch.probes.gpu.state import GpuState
from stallwatch.probes.jobs.accounting.bpf_threads import BpfThreads
from stallwatch.probes.jobs.accounting.proc_threads import ProcThreads
from stallwatch.probes.jobs.activity import ThreadSource
from stallwatch.probes.jobs.describe import JobSampleBuilder
from stallwatch.probes.jobs.discovery.finder import JobFinder
from stallwatch.probes.jobs.discovery.gpu_users import GpuUsers
from stallwatch.probes.jobs.discovery.programs import ProgramCache
from stallwatch.probes.probe import Context, Probe, Unavailable
from stallwatch.probes.processes.cgroups import Hierarchies
from stallwatch.probes.processes.table import ProcessTable
from stallwatch.probes.symbols.cache import SymbolCache
from stallwatch.samples import Jobs
from stallwatch.samples.devices import Gpus

# A process that wants this share of a core may have opened an accelerator.
WORKING_SHARE = 0.01


class JobsProbe(Probe):
    """Reads the threads' times, groups the processes into jobs, and describes each job."""

    name = "jobs"
    yields = Jobs
    needs = (Gpus,)
    loader = "ebpf, libbpf"
    deadline_s = 1.0

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._table, self._gpu_users = ProcessTable(), GpuUsers()
        hierarchies = Hierarchies(self.host)
        programs = ProgramCache(self.host, self._table)
        self._finder = JobFinder(context, self._table, self._gpu_users, hierarchies, programs)
        self._builder = JobSampleBuilder(context, self._table, self._gpu_users, hierarchies, programs)
        self._threads: ThreadSource
        try:
            self._threads = traced = BpfThreads(context, self._table)
            self.limit = traced.limit
        except Unavailable as error:
            self.loader = "procfs"
            self.limit = Unavailable(f"no disk waits, and CPU holders are estimated: {error.reason}", error.enable)
            self._threads = ProcThreads(context, self._table)

    def read(self, span_s: float | None) -> Jobs:
        activity = self._threads.read()
        self.dropped = self._threads.dropped
        demand: defaultdict[int, float] = defaultdict(float)
        for pid, _, running_s, cpu_wait_s, quota_s, disk_s, memory_s in activity.threads.values() if span_s else ():
            demand[pid] += (running_s + cpu_wait_s + quota_s + disk_s + memory_s) / (span_s or 1)
        self.context.working_pids = tuple(pid for pid, share in demand.items() if share >= WORKING_SHARE)
        self._gpu_users.update(self.host, self._table, self.context.working_pids, self.context.shared(GpuState).users)
        members = self._finder.jobs(demand)
        if symbols := self.context.shared_if_made(SymbolCache):
            symbols.follow(process for job in members for process in job.processes.values())
        self._threads.explain(activity, [job.processes for job in members], span_s or 0.0)
        jobs = self._builder.describe(members, activity, span_s)
        waiting = self._threads.off_cpu_stacks({thread.tid for job in jobs for thread in job.threads})
        self._table.remove_dead()
        return Jobs(source=self._threads.source, jobs=jobs, waiting=waiting, page_bytes=self.host.page_bytes())

    def close(self) -> None:
        self.context.publish(Jobs())  # other probes must not go on using jobs that may have ended
        self._threads.close()
