"""`--server-metrics` on a real daemon, and a server's start, with a small HTTP server that the test starts."""

import sys
from urllib.request import ProxyHandler, build_opener

import msgspec

from stallwatch import Client
from stallwatch.daemon.history.reader import open_history
from stallwatch.probes.host import Host
from stallwatch.probes.processes.listeners import has_address, listeners_of, plain_address
from support.command import assert_one_line, stallwatch, wait_for
from support.marks import needs, needs_ebpf
from support.server_pages import vllm
from support.services import free_port

pytestmark = needs_ebpf
MIB = 1 << 20
SERVER = """
import http.server, sys
port, page, model = sys.argv[1:]
with open(model, "rb", buffering=0) as file:
    for _ in range(24):
        file.read(1 << 20)

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Length", len(page))
        self.end_headers()
        self.wfile.write(page.encode())

    def log_message(self, *_): pass

http.server.HTTPServer(("", int(port)) if port == "80" else ("127.0.0.1", int(port)), Handler).serve_forever()
"""


def test_a_slow_start_and_the_servers_metrics_are_kept_without_the_password(stage):
    device, cgroup, port = stage.loop_device(), stage.cgroup("io"), free_port()
    cgroup.limit_io(device, "rbps", 8 * MIB)
    url = f"http://me:hunter2@127.0.0.1:{port}/metrics?key=hunter2"
    daemon = stage.daemon("--server-metrics", url, "--config", stage.config("interval_s = 0.2"))
    joins = f'echo $$ > {cgroup.folder}/cgroup.procs; exec "$@"'
    server = stage.start("sh", "-c", joins, "sh", sys.executable, "-IS", "-c", SERVER, port, vllm(10), device)
    with Client(stage.socket) as client:
        client.track(pids=[server.pid])

        def scrape():
            return next(probe for probe in client.status().probes if probe.name == "scrape")

        def job_with(field):
            jobs = client.check(0.4).signals.jobs or ()
            return next((job for job in jobs if job.id == f"pid:{server.pid}" and getattr(job, field)), None)

        assert wait_for(lambda: scrape().reason) == f"http://127.0.0.1:{port}/metrics: connection refused"
        wait_for(lambda: scrape().state == "ok", scrape)
        get = build_opener(ProxyHandler({})).open
        job = wait_for(lambda: get(f"http://127.0.0.1:{port}/generate").read() and job_with("start"))
        assert (job.start.read_from, job.start.throttled) == (device.name, True)
        assert 24 * MIB <= job.start.read_bytes < 48 * MIB and job.start.waited_s <= job.start.seconds
        assert wait_for(lambda: job_with("server")).server.waiting == 3
    assert_one_line(stallwatch("check", "--socket", stage.socket, "--server-metrics", url), 2, "already runs")
    daemon.terminate()
    daemon.wait()
    with open_history(stage.folder / "state/stallwatch.db") as history:
        kept = msgspec.json.encode([[history.run(one), history.ticks(one)] for one in history.segments]).decode()
    assert "vLLM" in kept and "hunter2" not in kept + daemon.log.read_text()


@needs("unshare")
def test_a_listener_in_a_container_is_found_by_its_own_address_only(stage):
    setup = 'ip link set lo up && ip address add 192.0.2.7/32 dev lo && exec "$@"'
    command = (sys.executable, "-IS", "-c", SERVER, 80, "", "/dev/null")
    server, host = stage.start("unshare", "--net", "sh", "-c", setup, "sh", *command), Host()
    (listener,) = wait_for(lambda: listeners_of(host, [server.pid]))
    assert (listener.port, listener.address.is_unspecified) == (80, True)
    leads_there = [has_address(host, server.pid, plain_address(one)) for one in ("192.0.2.7", "192.0.2.70", "::1")]
    assert leads_there == [True, False, False]
