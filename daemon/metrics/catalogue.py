"""Lists every metric. Names, types and labels are public: they are only ever added."""

from typing import Literal, NamedTuple

Series = tuple[str, ...]
"""A metric's name, then its labels' values."""
Value = tuple[Series, float | None]
Buckets = tuple[list[tuple[str, float]], float]
"""A histogram's upper edges, each with the count up to it, and then its sum."""


class Metric(NamedTuple):
    """Describes one metric: its type, its labels and its help text."""

    kind: Literal["counter", "gauge", "histogram"]
    labels: tuple[str, ...]
    help: str


def _table(kind: Literal["counter", "gauge", "histogram"], *rows: tuple[str, str, str]) -> dict[str, Metric]:
    return {name: Metric(kind, tuple(labels.split()), text) for name, labels, text in rows}


PREFIX = "stallwatch_"
METRICS = {
    **_table(
        "gauge",
        ("build_info", "version", "Always 1."),
        ("last_tick_timestamp_seconds", "", "When the node was last sampled."),
        ("verdicts_open", "case kind owner drain silenced", "Open verdicts."),
        ("case_state", "case state", "1 for how far a case is judged: checked, idle, unchecked or not applicable."),
        ("probe_state", "probe state", "1 for a probe's state, as in `stallwatch status`, or paused."),
        ("resident_memory_bytes", "", "Of the daemon's main process."),
        ("store_failing", "", "1 while the history cannot be written."),
        ("shedding", "", "1 while detail is left out to keep to the CPU budget."),
        ("jobs", "", "Jobs that are watched."),
        ("step_median_seconds", "gpu", "A job's median step in the last minute. The label is its first GPU."),
        ("step_p99_seconds", "gpu", "The 99th percentile of the same steps."),
        ("step_baseline_seconds", "gpu", "The job's own healthy median step."),
        ("step_idle_seconds", "gpu", "Time since the job's latest step ended."),
        ("goodput_ratio", "gpu", "The part of the job's last minute that its steps needed at the baseline pace."),
        ("requests_in_flight", "gpu port", "A server's requests in flight. The labels are its first GPU and its port."),
        ("request_median_seconds", "gpu port", "A server's median latency in the last minute."),
        ("request_p99_seconds", "gpu port", "The 99th percentile of the same requests."),
        ("request_baseline_median_seconds", "gpu port", "The server's own healthy median latency."),
        ("request_baseline_p99_seconds", "gpu port", "Its healthy 99th percentile."),
        ("server_host_stalled", "gpu port", "1 while a cause on the host stalls the server, else 0."),
        ("busy_cpu_hertz", "", "Median clock of the busy CPUs."),
        ("gpu_utilisation_ratio", "gpu", "Time in which any kernel ran, be it one that only waits."),
        ("gpu_sm_active_ratio", "gpu", "SM activity."),
        ("gpu_tensor_active_ratio", "gpu", "Tensor core activity."),
        ("gpu_memory_used_bytes", "gpu", "Memory in use."),
        ("gpu_memory_bytes", "gpu", "All memory."),
        ("gpu_sm_hertz", "gpu", "SM clock."),
        ("gpu_temperature_celsius", "gpu", "Temperature."),
        ("gpu_power_watts", "gpu", "Power draw."),
        ("headroom_ratio", "dimension", "The free part of the capacity, as `stallwatch place` reads it."),
    ),
    **_table(
        "counter",
        ("lost_seconds_total", "case silenced", "Wall time that jobs lost, summed over the jobs."),
        ("lost_gpu_seconds_total", "case silenced", "The same, times each job's accelerators."),
        ("job_seconds_total", "", "Wall time of the watched jobs, summed."),
        ("job_gpu_seconds_total", "", "The same, times each job's accelerators."),
        ("productive_gpu_seconds_total", "", "The part of that which is goodput, or where that is unknown, not lost."),
        ("steps_total", "gpu", "A job's training steps. The label is its first GPU."),
        ("step_seconds_total", "gpu phase", "The wall time of those steps, as the mean over the job's ranks."),
        ("requests_total", "gpu port", "Requests that arrived at a server."),
        ("requests_abandoned_total", "gpu port", "Requests whose clients left before the reply had ended."),
        ("rank_seconds_total", "part", "The ledger: time of the ranks' critical threads."),
        ("cpu_seconds_total", "mode", "Time of all CPUs: user, system, irq, steal or idle."),
        ("pressure_seconds_total", "resource", "Time in which some task stalled."),
        ("disk_requests_total", "device operation", "Completed requests."),
        ("disk_bytes_total", "device operation", "Their size."),
        ("disk_wait_seconds_total", "device operation", "Their latency, summed."),
        ("port_bytes_total", "port direction", "Traffic of RDMA ports and NICs."),
        ("port_events_total", "port", "Congestion and loss events."),
        ("probe_cpu_seconds_total", "probe", "CPU time of reading a probe, without that of its BPF programs."),
        ("probe_dropped_total", "probe", "Events that found a kernel map full."),
        ("process_cpu_seconds_total", "", "CPU time of the daemon's main process."),
    ),
    **_table(
        "histogram",
        ("disk_request_duration_seconds", "class operation", "Latency of block requests."),
        ("request_duration_seconds", "gpu port", "Latency of a server's requests, to the last byte of the reply."),
        ("request_first_byte_seconds", "gpu port", "The same, to its first byte."),
    ),
}
