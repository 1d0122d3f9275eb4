"""Simulated traces of PyTorch's profiler: a host that launches, waits and works, and a GPU that runs what is queued."""

import json

LOADER = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"
ALL_REDUCE = "ncclDevKernel_AllReduce_Sum_f32_RING_LL(ncclDevKernelArgsStorage<4096ul>)"
OF_2021 = {"kernel": "Kernel", "gpu_memcpy": "Memcpy", "cuda_runtime": "Runtime", "cpu_op": "Operator"}
OF_2021["user_annotation"] = "Operator"


class Job:
    """Plays one rank. Times are in microseconds."""

    def __init__(self, rank=None, world_size=4, start=5e12):
        self.events, self.now, self.done, self.calls = [], start, {}, 0
        self.header = {"schemaVersion": 1, "deviceProperties": [{"id": 0, "name": "Acme 100"}]}
        if rank is not None:
            self.header["distributedInfo"] = {"backend": "nccl", "rank": rank, "world_size": world_size}

    def event(self, category, name, start, length, pid=70, tid=70, **args):
        fields = {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid, "ts": start, "dur": length}
        self.events.append(fields | {"args": args})

    def work(self, length, name=None, category="user_annotation"):
        if name:
            self.event(category, name, self.now, length)
        self.now += length

    def call(self, name, length):
        self.calls += 1
        self.event("cuda_runtime", name, self.now, length, correlation=self.calls)
        self.now += length

    def run(self, length, name="gemm", stream=7, category="kernel", overlaps=False):
        """Queues an operation for the latest call."""
        start = max(self.now + 3, self.done.get(stream, 0) if overlaps else max(self.done.values(), default=0))
        self.event(category, name, start, length, pid=0, tid=stream, correlation=self.calls)
        self.done[stream] = start + length

    def launch(self, length, name="gemm", times=1, **how):
        for _ in range(times):
            self.event("cpu_op", "aten::mm", self.now, 20)
            self.work(15)
            self.call("cudaLaunchKernel", 5)
            self.run(length, name, **how)

    def wait(self, operator="aten::item", call="cudaStreamSynchronize"):
        length = max(self.now, *self.done.values()) - self.now + 4
        self.event("cpu_op", operator, self.now, length)
        self.call(call, length)

    def copy(self, length, way):
        self.call("cudaMemcpyAsync", 5)
        self.run(length, f"Memcpy {way}", category="gpu_memcpy")
        self.wait("aten::to")

    def steps(self, step, count=4, marked=True):
        """Calls `step` with the job and the step's number."""
        for number in range(count):
            start = self.now
            step(self, number)
            if marked:
                self.event("user_annotation", f"ProfilerStep#{number + 2}", start, self.now - start)
        return self

    def text(self):
        """One event a line, from the second line on."""
        events = ",\n".join(map(json.dumps, self.events))
        return f'{json.dumps(self.header)[:-1]}, "traceEvents": [\n{events}\n], "traceName": "worker.json"}}\n'


def healthy(job, _):
    job.launch(2000, times=5)
    job.wait()


def loads(job, _):
    job.work(10_000, LOADER)
    healthy(job, _)


def reads_values(job, _):
    for _ in range(3):
        job.launch(1000)
        job.wait()
        job.work(640)


def small_kernels(job, _):
    job.launch(4, times=12)


def reduces(job, _, compute=10_000, collective=10_000):
    job.launch(compute)
    job.launch(collective, ALL_REDUCE, stream=20)
    job.wait()


SEEDS = [Job(rank=1).steps(step, 2).text() for step in (loads, reads_values, reduces)]
SEEDS += ["NVIDIA Tegra Profiler Report 2025@1@1@1v0.\n", f"My trace:\n{SEEDS[2]}"]
