"""Simulated metrics pages of inference servers, and a server on loopback that sends whatever a test likes."""

import socket
import threading
from contextlib import contextmanager, suppress


def family(name, kind, *lines):
    return f"# HELP {name} Some words.\n# TYPE {name} {kind}\n" + "".join(f"{line}\n" for line in lines)


def single(name, kind, value, labels=("",)):
    return family(name, kind, *(f"{name}{one} {value}" for one in labels))


def histogram(name, count, mean, labels=("",)):
    buckets = (one[:-1] + ',le="+Inf"}' if one else '{le="+Inf"}' for one in labels)
    lines = [f"{name}_bucket{one} {count}" for one in buckets]
    lines += [
        f"{name}_{part}{one} {value}" for one in labels for part, value in (("count", count), ("sum", count * mean))
    ]
    return family(name, "histogram", *lines)


def vllm(requests, *, latency=2.0, queue=0.25, cache=0.5, preempted=0, waiting=3, engines=1, old=False, started=1.7e9):
    """Each engine has these figures, and the means are of its whole life."""
    labels = [f'{{engine="{engine}",model_name="acme/chat {{v2}}"}}' for engine in range(engines)]
    between = "vllm:time_per_output_token_seconds" if old else "vllm:inter_token_latency_seconds"
    return (
        single("python_gc_collections_total", "counter", 7, ['{generation="0"}'])
        + single("process_start_time_seconds", "gauge", started)
        + single("vllm:num_requests_running", "gauge", 4.0, labels)
        + single("vllm:num_requests_waiting", "gauge", waiting, labels)
        + single("vllm:num_requests_waiting_by_reason", "gauge", waiting, labels)
        + single("vllm:gpu_cache_usage_perc" if old else "vllm:kv_cache_usage_perc", "gauge", cache, labels)
        + single("vllm:num_preemptions_total", "counter", preempted, labels)
        + single("vllm:generation_tokens_total", "counter", 100 * requests, labels)
        + ("" if old else histogram("vllm:iteration_tokens_total", 25 * requests, 4, labels))
        + histogram("vllm:time_to_first_token_seconds", requests, 0.5, labels)
        + histogram(between, 99 * requests, 0.02, labels)
        + histogram("vllm:e2e_request_latency_seconds", requests, latency, labels)
        + histogram(
            "vllm:time_in_queue_requests" if old else "vllm:request_queue_time_seconds", requests, queue, labels
        )
    )


def sglang(requests):
    """Both of its tensor-parallel ranks report, and its queue is also given by priority."""
    model = ['{model_name="chat"}']
    ranks = [f'{{model_name="chat",priority="",tp_rank="{rank}"}}' for rank in (0, 1)]
    parts = [*ranks, '{model_name="chat",priority="5",tp_rank="0"}']
    return (
        single("sglang:num_running_reqs", "gauge", 4.0, parts)
        + single("sglang:num_queue_reqs", "gauge", 3.0, parts)
        + single("sglang:token_usage", "gauge", 0.5, ranks)
        + (single("sglang:num_retracted_requests_total", "counter", 2, ranks) if requests > 10 else "")
        + single("sglang:realtime_tokens_total", "counter", 100 * requests, ranks)
        + single("sglang:generation_tokens_total", "counter", 100 * requests, model)
        + histogram("sglang:queue_time_seconds", requests, 0.25, ranks)
        + histogram("sglang:time_to_first_token_seconds", requests, 0.5, model)
        + histogram("sglang:inter_token_latency_seconds", 99 * requests, 0.02, model)
        + histogram("sglang:e2e_request_latency_seconds", requests, 2.0, model)
    )


def triton(requests):
    models = [f'{{model="{name}",version="1"}}' for name in ("detect", "rank")]
    return (
        single("nv_inference_request_success", "counter", requests, models)
        + single("nv_inference_exec_count", "counter", requests // 2, models)
        + single("nv_inference_request_duration_us", "counter", 2_000_000 * requests, models)
        + single("nv_inference_queue_duration_us", "counter", 250_000 * requests, models)
        + single("nv_inference_pending_request_count", "gauge", 3, models)
        + histogram("nv_inference_first_response_histogram_ms", requests, 500, models)
    )


def tgi(requests):
    return (
        single("tgi_request_success", "counter", requests)
        + single("tgi_batch_inference_success", "counter", 10 * requests, ['{method="decode"}', '{method="prefill"}'])
        + single("tgi_queue_size", "gauge", 3)
        + single("tgi_batch_current_size", "gauge", 4)
        + histogram("tgi_request_duration", requests, 2.0)
        + histogram("tgi_request_queue_duration", requests, 0.25)
        + histogram("tgi_request_generated_tokens", requests, 100)
        + histogram("tgi_request_mean_time_per_token_duration", requests, 0.02)
    )


def llama(requests):
    return (
        single("llamacpp:tokens_predicted_total", "counter", f"{100 * requests:g}")
        + single("llamacpp:tokens_predicted_seconds_total", "counter", f"{2.0 * requests:g}")
        + single("llamacpp:n_decode_total", "counter", f"{25 * requests:g}")
        + single("llamacpp:requests_processing", "gauge", 4)
        + single("llamacpp:requests_deferred", "gauge", 3)
    )


SEEDS = [f"1790000000\n{vllm(10)}1790000060\n{vllm(20, queue=1)}", llama(10) + llama(20), sglang(20), triton(2), tgi(2)]


def reply(page, status="200 OK", headers=""):
    return f"HTTP/1.1 {status}\r\nContent-Length: {len(page)}\r\n{headers}\r\n{page}".encode()


@contextmanager
def page_server(pieces_for):
    """Yields a port on loopback, and the requests that it has had. `pieces_for(number)` yields the bytes of a reply."""
    listener, requests = socket.create_server(("127.0.0.1", 0)), []

    def answer(connection):
        with connection, suppress(OSError):
            requests.append(connection.recv(4096).decode(errors="replace"))
            for piece in pieces_for(len(requests)):
                connection.sendall(piece)

    def serve():
        with suppress(OSError):
            while True:
                threading.Thread(target=answer, args=(listener.accept()[0],), daemon=True).start()

    threading.Thread(target=serve, daemon=True).start()
    with listener:
        try:
            yield listener.getsockname()[1], requests
        finally:
            listener.shutdown(socket.SHUT_RDWR)
