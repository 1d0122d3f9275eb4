"""An inference server: uvicorn before a small PyTorch model. Run it as `model_servers_app.py [OPTION=VALUE ...]`.

`/generate` takes `tokens` (steps of the engine, each of which adds a word to the reply), `work` (passes of the model in
a step), `sleep_ms` (a wait in each step, as for a GPU), `pad` (more bytes in each word) and `stream=1` (server-sent
events). The engine takes one step at a time. `/health?KNOB=VALUE` sets a knob; a request's own parameters override it.
"""

import asyncio
import gc
import mmap
import multiprocessing
import os
import random
import socket
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import torch
import uvicorn
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse, StreamingResponse
from starlette.routing import Route

OPTIONS = {
    "port": 0,
    "host": "127.0.0.1",
    "name": "model-server",
    "engine": "thread",  # or `process`, as in vLLM, or `loop`, which blocks the event loop
    "workers": 1,  # processes that share the listening socket
    "weights": "",  # a file that it reads before it listens
    "file": "",  # what `read_kib` and `touch_mib` read
    "heap": 0,  # objects that each full collection has to visit
    "hold_mib": 0,
    "certificate": "",  # a PEM file with its key, for TLS
}
KNOBS = {
    "tokens": 1,
    "work": 10,
    "sleep_ms": 0.0,
    "pad": 0,
    "stream": 0,
    "read_kib": 0,  # of `file` for each request, past the page cache
    "touch_mib": 0,  # of `file` for each request, through a mapping
    "garbage": 0,  # lasting cycles for each request, which make the collector run by itself
    "collect": 0,  # 1: a full collection for each request
    "hang": 0,  # 1: the engine waits for a lock for good; 2: it polls; 3: it spins
    "exit": 0,  # the engine ends its process with this status
}
for name, _, value in (argument.partition("=") for argument in sys.argv[1:]):
    table = OPTIONS if name in OPTIONS else KNOBS
    table[name] = type(table[name])(value)

torch.set_num_threads(1)
MODEL = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.GELU(), torch.nn.Linear(512, 256), torch.nn.Tanh())
HEAP = [[] for _ in range(OPTIONS["heap"])]
HELD = b"x" * (OPTIONS["hold_mib"] << 20)
COUNTS = {"steps": 0, "running": 0, "finished": 0, "seconds": 0.0}
state = {"cycles": []}


def rename(name):
    Path("/proc/self/comm").write_text(name)


def read_features(kib):
    descriptor = os.open(OPTIONS["file"], os.O_RDONLY | os.O_DIRECT)
    with mmap.mmap(-1, kib << 10) as buffer:
        blocks = os.lseek(descriptor, 0, os.SEEK_END) // len(buffer)
        os.preadv(descriptor, [buffer], random.randrange(blocks) * len(buffer))
    os.close(descriptor)


def touch_weights(mib):
    if "mapping" not in state:
        with open(OPTIONS["file"], "rb") as file:
            state["mapping"] = mmap.mmap(file.fileno(), file.seek(0, os.SEEK_END), prot=mmap.PROT_READ)
    start = random.randrange(len(state["mapping"]) // (mib << 20)) * (mib << 20)
    return state["mapping"][start : start + (mib << 20) : mmap.PAGESIZE]


def make_garbage(count):
    state["cycles"] = [[] for _ in range(count)]
    for cycle in state["cycles"]:
        cycle.append(cycle)


def wait_for_cache_lock():
    lock = threading.Lock()
    with lock:
        lock.acquire()


def engine_step(knobs, first):
    if knobs["exit"]:
        os._exit(knobs["exit"])
    if knobs["hang"] == 1:
        wait_for_cache_lock()
    while knobs["hang"]:
        time.sleep(0.1) if knobs["hang"] == 2 else None
    if first:
        for knob, act in (("read_kib", read_features), ("touch_mib", touch_weights), ("garbage", make_garbage)):
            if knobs[knob]:
                act(knobs[knob])
        if knobs["collect"]:
            gc.collect()
    with torch.inference_mode():
        hidden = torch.ones(8, 256)
        for _ in range(knobs["work"]):
            hidden = MODEL(hidden)
    if knobs["sleep_ms"]:
        time.sleep(knobs["sleep_ms"] / 1000)
    return f"word{int(hidden.argmax())}" + "x" * knobs["pad"]


def knobs_of(request):
    return {name: type(KNOBS[name])(value) for name, value in request.query_params.items()}


async def words(knobs):
    began = time.monotonic()
    COUNTS["running"] += 1
    try:
        for token in range(knobs["tokens"]):
            if state["engine"]:
                yield await asyncio.get_running_loop().run_in_executor(state["engine"], engine_step, knobs, not token)
            else:
                yield engine_step(knobs, not token)
            COUNTS["steps"] += 1
            knobs["hang"] |= KNOBS["hang"]
    finally:
        COUNTS["running"] -= 1
        COUNTS["finished"] += 1
        COUNTS["seconds"] += time.monotonic() - began


async def generate(request):
    await request.body()
    knobs = KNOBS | knobs_of(request)
    if knobs["stream"]:
        return StreamingResponse((f"data: {word}\n\n" async for word in words(knobs)), media_type="text/event-stream")
    return PlainTextResponse(" ".join([word async for word in words(knobs)]))


async def events(request):
    """Sends one event, and then keeps the stream open."""

    async def stream():
        yield "data: hello\n\n"
        await asyncio.Event().wait()

    return StreamingResponse(stream(), media_type="text/event-stream")


async def health(request):
    KNOBS.update(knobs_of(request))
    return PlainTextResponse("ok")


async def metrics(request):
    """Uses vLLM's names."""
    return PlainTextResponse(
        "# TYPE vllm:num_requests_running gauge\n"
        f"vllm:num_requests_running {min(1, COUNTS['running'])}\n"
        "# TYPE vllm:num_requests_waiting gauge\n"
        f"vllm:num_requests_waiting {max(0, COUNTS['running'] - 1)}\n"
        "# TYPE vllm:generation_tokens_total counter\n"
        f"vllm:generation_tokens_total {COUNTS['steps']}\n"
        "# TYPE vllm:e2e_request_latency_seconds histogram\n"
        f'vllm:e2e_request_latency_seconds_bucket{{le="+Inf"}} {COUNTS["finished"]}\n'
        f"vllm:e2e_request_latency_seconds_count {COUNTS['finished']}\n"
        f"vllm:e2e_request_latency_seconds_sum {COUNTS['seconds']}\n"
    )


def load_weights():
    with open(OPTIONS["weights"], "rb", buffering=0) as file:
        while file.read(1 << 20):
            pass


def start_engine():
    if OPTIONS["engine"] == "process":
        engine = ProcessPoolExecutor(1, multiprocessing.get_context("fork"), rename, ("EngineCore",))
        engine.submit(int).result()
        return engine
    return ThreadPoolExecutor(1) if OPTIONS["engine"] == "thread" else None


def main():
    rename(OPTIONS["name"])
    if OPTIONS["weights"]:
        load_weights()
    family = socket.AF_INET6 if ":" in OPTIONS["host"] else socket.AF_INET
    listener = socket.create_server((OPTIONS["host"], OPTIONS["port"]), family=family, backlog=2048)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(listener.getsockname()[1], flush=True)
    for _ in range(OPTIONS["workers"] - 1):
        if not os.fork():
            break
    state["engine"] = start_engine()
    routes = [Route("/generate", generate, methods=["GET", "POST"]), Route("/health", health)]
    app = Starlette(routes=[*routes, Route("/metrics", metrics), Route("/events", events, methods=["POST"])])
    tls = {"ssl_certfile": OPTIONS["certificate"] or None}
    uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_keep_alive=600, **tls)).run([listener])


if __name__ == "__main__":
    main()
