"""Names the metrics of each inference server from which a `ServerReading` is made.

Where a figure has several names, the newest comes first, and the first that a page has is used.

Models and engines are summed, so Triton counts an ensemble's request once for each of its models. The KV cache is that
of the fullest engine.
"""

from typing import NamedTuple


class Mean(NamedTuple):
    """Names the two counters whose rises give a mean time."""

    total: str
    events: str
    unit_s: float = 1.0


def histograms(*names: str, unit_s: float = 1.0) -> tuple[Mean, ...]:
    return tuple(Mean(f"{name}_sum", f"{name}_count", unit_s) for name in names)


class Table(NamedTuple):
    """Maps the fields of `ServerReading` to one server's metrics."""

    server: str
    gauges: dict[str, tuple[str, ...]]
    counters: dict[str, tuple[str, ...]]
    means: dict[str, tuple[Mean, ...]]
    copied_over: tuple[str, ...] = ()
    """Series that differ only in these labels report the same requests."""
    split_by: str = ""
    """A gauge with a value for this label is a part of the one with none."""
    digits: int | None = None
    """It prints only so many significant digits."""

    @property
    def gauge_names(self) -> set[str]:
        return {name for names in self.gauges.values() for name in names}

    @property
    def names(self) -> set[str]:
        of_means = {name for means in self.means.values() for mean in means for name in (mean.total, mean.events)}
        return self.gauge_names | {name for names in self.counters.values() for name in names} | of_means


VLLM = Table(
    "vLLM",
    gauges={
        "running": ("vllm:num_requests_running",),
        "waiting": ("vllm:num_requests_waiting",),
        "kv_cache_share": ("vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"),
    },
    counters={
        "preemptions": ("vllm:num_preemptions_total",),
        "finished": ("vllm:e2e_request_latency_seconds_count", "vllm:request_success_total"),
        "generated_tokens": ("vllm:generation_tokens_total",),
        "progress": ("vllm:iteration_tokens_total_count", "vllm:generation_tokens_total"),
    },
    means={
        "latency_s": histograms("vllm:e2e_request_latency_seconds"),
        "queue_s": histograms("vllm:request_queue_time_seconds", "vllm:time_in_queue_requests"),
        "first_token_s": histograms("vllm:time_to_first_token_seconds"),
        "between_tokens_s": histograms("vllm:inter_token_latency_seconds", "vllm:time_per_output_token_seconds"),
    },
)

SGLANG = Table(
    "SGLang",
    gauges={
        "running": ("sglang:num_running_reqs",),
        "waiting": ("sglang:num_queue_reqs",),
        "kv_cache_share": ("sglang:token_usage",),
    },
    counters={
        "preemptions": ("sglang:num_retracted_requests_total",),
        "finished": ("sglang:e2e_request_latency_seconds_count", "sglang:num_requests_total"),
        "generated_tokens": ("sglang:generation_tokens_total",),
        "progress": ("sglang:realtime_tokens_total",),  # the one above moves only when a request ends
    },
    means={
        "latency_s": histograms("sglang:e2e_request_latency_seconds"),
        "queue_s": histograms("sglang:queue_time_seconds"),
        "first_token_s": histograms("sglang:time_to_first_token_seconds"),
        "between_tokens_s": histograms("sglang:inter_token_latency_seconds", "sglang:time_per_output_token_seconds"),
    },
    copied_over=("tp_rank", "pp_rank", "moe_ep_rank"),
    split_by="priority",
)

TRITON = Table(
    "Triton",
    gauges={"waiting": ("nv_inference_pending_request_count",)},
    counters={"finished": ("nv_inference_request_success",), "progress": ("nv_inference_exec_count",)},
    means={
        "latency_s": (
            Mean("nv_inference_request_duration_us", "nv_inference_request_success", 1e-6),
            *histograms("nv_inference_request_summary_us", unit_s=1e-6),
        ),
        "queue_s": (
            Mean("nv_inference_queue_duration_us", "nv_inference_request_success", 1e-6),
            *histograms("nv_inference_queue_summary_us", unit_s=1e-6),
        ),
        "first_token_s": histograms("nv_inference_first_response_histogram_ms", unit_s=1e-3),
    },
)

TGI = Table(
    "TGI",
    gauges={"running": ("tgi_batch_current_size",), "waiting": ("tgi_queue_size",)},
    counters={
        "finished": ("tgi_request_duration_count", "tgi_request_success"),
        "generated_tokens": ("tgi_request_generated_tokens_sum",),
        "progress": ("tgi_batch_inference_success", "tgi_batch_inference_count"),
    },
    means={
        "latency_s": histograms("tgi_request_duration"),
        "queue_s": histograms("tgi_request_queue_duration"),
        "between_tokens_s": histograms("tgi_request_mean_time_per_token_duration"),
    },
)

LLAMA_CPP = Table(
    "llama.cpp",
    gauges={
        "running": ("llamacpp:requests_processing",),
        "waiting": ("llamacpp:requests_deferred",),
        "kv_cache_share": ("llamacpp:kv_cache_usage_ratio",),
    },
    counters={"generated_tokens": ("llamacpp:tokens_predicted_total",), "progress": ("llamacpp:n_decode_total",)},
    means={"between_tokens_s": (Mean("llamacpp:tokens_predicted_seconds_total", "llamacpp:tokens_predicted_total"),)},
    digits=6,
)

TABLES = (TRITON, VLLM, SGLANG, TGI, LLAMA_CPP)
"""Triton comes first, since its page also has the metrics of a vLLM that it runs."""
