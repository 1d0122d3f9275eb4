"""Sends HTTP requests to a server on loopback, from a process of its own, and times each by the client's clock."""

import asyncio
import itertools
import json
import math
import random
import secrets
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


class Reply(NamedTuple):
    sent_at: float
    """On the monotonic clock."""
    first_byte_s: float
    whole_s: float
    status: int
    """0 if the connection failed."""


def percentile(values, share):
    ordered = sorted(values)
    return ordered[max(0, math.ceil(share * len(ordered)) - 1)]


@dataclass
class Load:
    process: subprocess.Popen
    path: Path

    def replies(self, since=0.0, until=math.inf):
        """Returns the replies that ended between two readings of `time.monotonic`."""
        replies = (Reply(*json.loads(line)) for line in self.path.read_text().split("\n")[:-1])
        return [reply for reply in replies if since <= reply.sent_at + reply.whole_s < until]

    def wait(self):
        """Waits for the end of a load that has a `count`, and returns its replies."""
        assert self.process.wait() == 0
        return self.replies()

    def stop(self):
        self.process.kill()
        self.process.wait()


def start_load(stage, server, *requests, cpus=None, prefix=(), **options):
    """Starts a load, and returns at once. Each request is drawn from `requests`. `options` are those of `generate`."""
    path = stage.folder / f"load-{secrets.token_hex(4)}.jsonl"
    plan = {"host": server.host, "port": server.port, "requests": requests or [server.request()]} | options
    pin = ["taskset", "-c", ",".join(map(str, cpus))] if cpus else []
    with path.open("w") as file:
        return Load(stage.start(*prefix, *pin, sys.executable, "-IS", __file__, json.dumps(plan), stdout=file), path)


async def _read_reply(reader):
    """Returns the time of the reply's first byte, its status, and whether the connection stays open."""
    await reader.readexactly(1)
    first_at = time.monotonic()
    head = (await reader.readuntil(b"\r\n\r\n")).lower()
    stays = b"connection: close" not in head
    if b"transfer-encoding: chunked" in head:
        while size := int(await reader.readuntil(b"\r\n"), 16):
            await reader.readexactly(size + 2)
        await reader.readexactly(2)
    elif b"content-length:" in head:
        await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
    else:
        await reader.read()
        stays = False
    return first_at, int(head.split()[1]), stays


async def generate(
    host, port, requests, rate=None, clients=1, count=None, keep_alive=True, poisson=False, seed=0, timeout_s=None
):
    """Sends `rate` requests a second whatever the server does, or else lets `clients` each wait for their reply."""
    dice, idle = random.Random(seed), []
    turns = iter(range(count)) if count else itertools.count()
    closing = "" if keep_alive else "Connection: close\r\n"
    head = "POST {} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: {}\r\n{}\r\n"
    messages = [(head.format(path, len(body), closing) + body).encode() for path, body in requests]

    async def ask():
        began = first_at = time.monotonic()
        status = 0
        while idle and idle[-1][0].at_eof():
            idle.pop()[1].close()
        try:
            reader, writer = idle.pop() if idle else await asyncio.open_connection(host, port)
            began = time.monotonic()
            writer.write(dice.choice(messages))
            first_at, status, stays = await asyncio.wait_for(_read_reply(reader), timeout_s)
        except asyncio.TimeoutError:
            stays = False
        except (OSError, asyncio.IncompleteReadError):
            stays, writer = False, None
        print(json.dumps([began, first_at - began, time.monotonic() - began, status]), flush=True)
        if stays and keep_alive:
            idle.append((reader, writer))
        elif writer:
            writer.close()

    async def client():
        for _ in turns:
            await ask()

    if not rate:
        await asyncio.gather(*(client() for _ in range(clients)))
        return
    due, running = time.monotonic(), set()
    for _ in turns:
        await asyncio.sleep(due - time.monotonic())
        due += dice.expovariate(rate) if poisson else 1 / rate
        running.add(task := asyncio.create_task(ask()))
        task.add_done_callback(running.discard)
    await asyncio.gather(*running)


if __name__ == "__main__":
    Path("/proc/self/comm").write_text("load")
    asyncio.run(generate(**json.loads(sys.argv[1])))
