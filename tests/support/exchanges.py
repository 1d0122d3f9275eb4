"""Plays both ends of HTTP exchanges on loopback, byte by byte, and checks what the requests probe makes of each.

The live tests run these checks on this kernel, and the lab on its guests'.
"""

import contextlib
import os
import socket
import struct
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from unittest import mock

from stallwatch.config import Config
from stallwatch.probes.bpf import maps
from stallwatch.probes.host import Host
from stallwatch.probes.probe import Context
from stallwatch.probes.requests.probe import RequestsProbe
from stallwatch.samples import Job, Jobs, JobSteps, RankSteps, Steps
from support.command import wait_for

POST = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\n{}"
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
CHUNKED = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"
CLIENT_HELLO = b"\x16\x03\x01\x00\x20\x01" + bytes(31)
SUMMED = ("started", "count", "abandoned", "streamed", "request_bytes", "reply_bytes")
SUMMED += ("total_s", "client_s", "busy_s", "flight_s")
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def send(sender, receiver, *parts):
    """Sends each part by itself, and reads it at the other end."""
    for part in parts:
        for start in range(0, len(part), 30000):
            piece = part[start : start + 30000]
            sender.sendall(piece)
            assert receiver.recv(len(piece), socket.MSG_WAITALL) == piece


def each_byte(data):
    return [data[index : index + 1] for index in range(len(data))]


class Wire(contextlib.ExitStack):
    """Makes this process a job for a probe of its own. Each `listen` starts another job, so that one probe will do."""

    def __init__(self):
        super().__init__()
        self.context = Context(Host(), Config())
        self.probe, self._read_at, self._jobs = RequestsProbe(self.context), time.monotonic(), 0
        self.callback(self.probe.close)
        self._sockets = self.enter_context(contextlib.ExitStack())

    def listen(self, host="127.0.0.1", backlog=16, watch=True, **job):
        self._sockets.close()
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self.listener = self._sockets.enter_context(socket.create_server((host, 0), family=family, backlog=backlog))
        self.sums, self._jobs = Counter(), self._jobs + 1
        self.job = Job(id=f"job{self._jobs}", name="server", origin="named", pids=(os.getpid(),), **job)
        if watch:
            self.watch()

    def watch(self):
        self.context.publish(Jobs(jobs=(self.job,)))
        self.read()

    def dial(self):
        client = self._sockets.enter_context(socket.create_connection(self.listener.getsockname()[:2]))
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return client

    def accept(self):
        server = self._sockets.enter_context(self.listener.accept()[0])
        server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return server

    def connect(self):
        return self.dial(), self.accept()

    def connect_from_a_child(self):
        """Lets another process make the connection, as a client that is no part of the job would."""
        client = self._sockets.enter_context(socket.socket())
        code = f"import socket; socket.socket(fileno={client.fileno()}).connect({self.listener.getsockname()})"
        subprocess.run([sys.executable, "-IS", "-c", code], pass_fds=[client.fileno()], check=True)
        return client, self.accept()

    def read(self):
        """Returns the job's requests since the last read, or None if it is no server, and adds them to `sums`."""
        before, self._read_at = self._read_at, time.monotonic()
        self.last = next(iter(self.probe.read(self._read_at - before).jobs), None)
        if self.last:
            self.sums.update({name: getattr(self.last, name) for name in SUMMED})
            self.sums["first_bytes"] += sum(self.last.first_byte_times.values())
        return self.last

    def expect(self, in_flight=0, **sums):
        def holds():
            last = self.read()
            return last and not last.reason and last.in_flight == in_flight and sums.items() <= self.sums.items()

        wait_for(holds, lambda: f"wanted {in_flight=} {sums}, got {self.sums} {self.last}")

    def expect_reason(self, words):
        wait_for(lambda: (last := self.read()) and words in (last.reason or ""), lambda: repr(self.last))
        assert not self.last.count and not self.last.in_flight

    def exchange(self, request=POST, reply=OK, ends=None):
        client, server = ends or self.connect()
        send(client, server, request)
        send(server, client, reply)
        return client, server


@check
def a_request_counts_from_its_arrival_before_it_is_accepted(wire):
    for host in ("127.0.0.1", "::1"):
        wire.listen(host)
        client, sent_at = wire.dial(), time.monotonic()
        client.sendall(POST)
        wire.expect(in_flight=1, started=1, count=0)
        seen_at = time.monotonic()
        wait_for(lambda: wire.read().silent_s > 0.02)
        server, replied_at = wire.accept(), time.monotonic()
        send(server, client, OK)
        wire.expect(count=1, first_bytes=1, request_bytes=len(POST), reply_bytes=len(OK))
        assert replied_at - seen_at < wire.sums["total_s"] < time.monotonic() - sent_at
        assert abs(wire.sums["flight_s"] / wire.sums["total_s"] - 1) < 0.01 and not wire.last.silent_s


@check
def a_stream_is_in_flight_until_its_last_chunk(wire):
    wire.listen()
    client, server = wire.exchange(reply=CHUNKED + chunk(b"a line\r\n0\r\n"))
    wire.expect(in_flight=1, first_bytes=1, count=0, streamed=0)
    send(server, client, chunk(b"x" * 100_000), b"0\r\nX-Checksum: 1\r\n")
    wire.expect(in_flight=1, count=0)
    send(server, client, b"\r\n")
    wire.expect(count=1, first_bytes=1)
    assert wire.sums["streamed"] >= 3
    wire.exchange(reply=CHUNKED + chunk(b"token") * 2000, ends=(client, server))
    wire.expect(in_flight=1, count=1)
    send(server, client, b"0\r\n\r\n")
    wire.exchange(ends=(client, server))
    wire.expect(count=3)


@check
def a_message_may_be_cut_anywhere(wire):
    wire.listen()
    client, server = wire.connect()
    for reply in (OK, CHUNKED + chunk(b"data: [DONE]\n\n") + b"0\r\n\r\n"):
        send(client, server, *each_byte(POST))
        send(server, client, *each_byte(reply))
    wire.expect(started=2, count=2, first_bytes=2)


@check
def a_head_may_be_cut_in_two_anywhere_and_spelt_in_any_case(wire):
    wire.listen()
    client, server = wire.connect()
    request = b"POST /ask?a=1 HTTP/1.1\r\nContent-Type: a/b\r\nUser-Agent: curl/8\r\nCONTENT-LENGTH:  2\r\n\r\n{}"
    reply = b"HTTP/1.1 200 OK\r\nContent-Language: 99\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n"
    for cut in range(len(request)):
        send(client, server, request[:cut], request[cut:])
        send(server, client, reply[:cut], reply[cut:])
        padding = b"\r\nX: %s\r\n" % (b"x" * (cut + 20))  # moves each name across the end of a piece
        wire.exchange(request.replace(b"\r\n", padding, 1), reply.replace(b"\r\n", padding, 1), (client, server))
    wire.expect(started=2 * len(request), count=2 * len(request))


@check
def any_call_may_send_the_reply(wire):
    wire.listen()
    client, server = wire.connect()
    with tempfile.TemporaryFile(buffering=0) as file:
        file.write(OK)
        for reply in (
            lambda: os.writev(server.fileno(), each_byte(OK)),
            lambda: server.sendmsg([OK[:9], OK[9:]]),
            lambda: os.sendfile(server.fileno(), file.fileno(), 0, len(OK)),
        ):
            send(client, server, POST)
            reply()
            assert client.recv(len(OK), socket.MSG_WAITALL) == OK
    wire.expect(count=3)


@check
def replies_with_no_length_end_by_their_status_or_with_the_connection(wire):
    wire.listen()
    ends = wire.exchange(reply=b"HTTP/1.1 204 No Content\r\n\r\n")
    wire.exchange(b"HEAD /model HTTP/1.1\r\n\r\n", OK[:-2], ends)
    wire.exchange(b"GET /predict?x=1 HTTP/1.0\r\n\r\n", b"HTTP/1.0 200 OK\r\n\r\nwords", ends)
    wire.expect(in_flight=1, count=1)
    ends[1].close()
    wire.expect(count=2, abandoned=0)


@check
def an_upload_is_in_flight_but_the_server_is_not_silent(wire):
    wire.listen()
    head = b"POST /transcribe HTTP/1.1\r\nExpect: 100-continue\r\nContent-Length: %d\r\n\r\n" % (len(POST) * 9000)
    client, server = wire.exchange(head, b"HTTP/1.1 100 Continue\r\n\r\n")
    send(client, server, POST * 8999)
    wire.expect(in_flight=1, first_bytes=0)
    assert not wire.last.silent_s
    send(client, server, POST)
    wait_for(lambda: wire.read().silent_s)
    send(server, client, OK)
    head = b"POST /transcribe HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n"
    wire.exchange(head + chunk(POST) + b"0\r\n\r\n", ends=(client, server))
    wire.expect(started=2, count=2, first_bytes=2)
    assert 0 < wire.sums["client_s"] < wire.sums["total_s"]


@check
def an_upload_that_the_server_does_not_read_is_its_silence(wire):
    wire.listen()
    client, _ = wire.exchange(b"POST /transcribe HTTP/1.1\r\nContent-Length: 999999999\r\n\r\n", b"")
    client.send(bytes(20 << 20), socket.MSG_DONTWAIT)
    wait_for(lambda: wire.read().silent_s > 0.02, lambda: repr(wire.last))


@check
def a_client_that_does_not_read_is_no_silence_of_the_server(wire):
    wire.listen()
    client, server = wire.exchange(reply=b"HTTP/1.0 200 OK\r\n\r\n")
    server.send(bytes(20 << 20), socket.MSG_DONTWAIT)
    wait_for(lambda: wire.read().in_flight and not wire.last.silent_s, lambda: repr(wire.last))
    full_at = time.monotonic()
    server.close()
    waited_s = time.monotonic() - full_at
    while client.recv(1 << 20):
        pass
    wire.expect(count=1)
    assert waited_s < wire.sums["client_s"] < wire.sums["total_s"]


@check
def clients_that_hang_up_abandon_their_requests_unless_the_stream_was_done(wire):
    wire.listen()
    wire.exchange(reply=CHUNKED + chunk(b"data: word12\n\n"))[0].close()
    client, server = wire.connect()
    send(client, server, POST)
    client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    client.close()
    wire.expect(abandoned=2, count=0)
    wire.exchange(reply=CHUNKED + chunk(b"data: [DONE]\n\n"))[0].close()
    wire.expect(abandoned=2, count=1)


@check
def refusals_are_not_timed(wire):
    wire.listen()
    ends = wire.exchange(reply=OK.replace(b"200", b"503"))
    wire.exchange(reply=OK.replace(b"200", b"429"), ends=ends)
    wire.expect(started=2, count=0, first_bytes=0)


@check
def checks_and_other_protocols_make_no_server(wire):
    wire.listen()
    wire.connect()[0].close()
    ends = wire.connect()
    paths = (
        b"/health /healthz/ /ready /live /ping /metrics?a=b /v2/health/ready /v2/models/m/ready /v1/models /a/Health"
    )
    for path in paths.split():
        wire.exchange(b"GET %s HTTP/1.1\r\n\r\n" % path, ends=ends)
    wire.exchange(b"GET / HTTP/1.1\r\nUser-Agent: kube-probe/1.31\r\n\r\n", ends=ends)
    browser = b" HTTP/1.1\r\nUser-Agent: Mozilla/5.0 (X11)\r\n\r\n"
    wire.exchange(b"GET /dashboard" + browser, ends=ends)
    wire.exchange(b"GET /updates" + browser, b"HTTP/1.1 101 Switching Protocols\r\n\r\n")
    wire.exchange(b"OPTIONS /v1/completions HTTP/1.1\r\n\r\n", ends=ends)
    for greeting in (b"\xff" + bytes(8) + b"\x7f\x03", b"GET key\r\n", bytes(range(256))):
        wire.exchange(POST, ends=wire.exchange(greeting, greeting))
    wire.exchange(CLIENT_HELLO, OK.replace(b"200", b"400"))
    assert wire.read() is None
    for path in (b"/v2/models/m/infer", b"/v1/models/m:predict", b"/healthcare/ask"):
        wire.exchange(POST.replace(b"/v1/completions", path), ends=ends)
    wire.exchange(b"POST /chat" + browser, ends=ends)
    wire.expect(started=4, count=4)


@check
def a_connection_from_before_is_joined_at_its_next_request(wire):
    wire.listen(watch=False)
    client, server = ends = wire.exchange(POST[:-1], b"")
    wire.watch()
    send(client, server, b"}")
    send(server, client, OK)
    wire.exchange(ends=ends)
    wire.expect(started=1, count=1)


@check
def a_request_that_comes_with_the_handshake_counts(wire):
    wire.listen()
    wire.listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 30)
    client = wire.dial()
    client.sendall(POST)
    server = wire.accept()
    assert server.recv(len(POST)) == POST
    send(server, client, OK)
    wire.expect(count=1)


@check
def requests_that_cannot_be_told_apart_are_unknown(wire):
    record, upgrade = b"\x17\x03\x03\x00\x10" + bytes(16), b"HTTP/1.1 101 Switching Protocols\r\n\r\n"
    preface = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
    call = b"\0\0\2\1\4\0\0\0\7ab" + b"\0\0\1\0\1\0\0\0\7c"
    for words, request, reply, is_old in (
        ("TLS", CLIENT_HELLO, record, False),
        ("TLS", record, record, True),
        ("gRPC", preface, call, False),
        ("gRPC", call, call, True),
        ("WebSocket", b"GET /chat HTTP/1.1\r\n\r\n", upgrade, False),
        ("to their end", POST.replace(b"Host: a", b"Cookie: " + b"a" * 9000), OK, False),
        ("without waiting", POST * 2, OK * 2, False),
    ):
        wire.listen(watch=not is_old)
        ends = wire.connect()
        wire.watch()
        wire.exchange(request, reply, wire.exchange(request, reply, ends))
        wire.expect_reason(words)
    wire.listen(collective=True)
    wire.exchange(call, call, wire.exchange(preface, call))
    assert wire.read() is None


@check
def a_request_through_a_proxy_of_the_job_counts_once(wire):
    for request, reply in ((POST, OK), (CLIENT_HELLO, b"\x17")):
        wire.listen(watch=False)
        with socket.create_server(("127.0.0.1", 0)) as inner:
            wire.watch()
            client, proxy = wire.connect_from_a_child()
            with socket.create_connection(inner.getsockname()) as back, inner.accept()[0] as engine:
                for _ in range(2):
                    send(client, proxy, request)
                    wire.exchange(ends=(back, engine))
                    send(proxy, client, reply)
            wire.expect(started=2, count=2)
            assert wire.last.ports == ((proxy if request == POST else inner).getsockname()[1],)


@check
def a_connection_is_joined_again_after_its_listener_was_out_of_sight(wire):
    wire.listen()
    ends = wire.exchange()
    wire.expect(count=1)
    wire.probe._tracer.watch(frozenset())
    wire.read()
    wire.exchange(ends=wire.exchange(ends=ends))
    wait_for(lambda: wire.read() and wire.sums["count"] > 1)


@check
def the_program_is_detached_between_servers_and_is_not_loaded_again(wire):
    wire.listen()
    wire.exchange()
    wire.expect(count=1)
    program = wire.probe._tracer.program
    wire.context.publish(Jobs())
    with mock.patch("stallwatch.probes.requests.probe.KEEP_GONE_S", 0):
        wire.read()
    assert not program._links and list(program.map(maps.CONNECTIONS).items())
    wire.listen()
    assert wire.probe._tracer.program is program and not list(program.map(maps.CONNECTIONS).items())
    wire.exchange()
    wire.expect(count=1)


@check
def a_port_that_a_known_job_opens_later_is_found(wire):
    wire.listen()
    with socket.create_server(("127.0.0.1", 0)) as later:

        def is_timed():
            with socket.create_connection(later.getsockname()) as client, later.accept()[0] as server:
                wire.exchange(ends=(client, server))
            return wire.read()

        wait_for(is_timed)
        assert wire.last.ports == (later.getsockname()[1],)


@check
def a_job_that_trains_is_no_server(wire):
    wire.listen()
    wire.context.publish(Steps(jobs=(JobSteps(id=wire.job.id, ranks=(RankSteps(pid=1, counted_by="optimizer"),)),)))
    wire.exchange()
    assert wire.read() is None


def failed_checks():
    """Runs every check in a guest, and returns the error of each that fails."""
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    errors = {}
    with Wire() as wire:
        for name, run in CHECKS.items():
            try:
                run(wire)
            except AssertionError:
                errors[name] = traceback.format_exc(-2)
    return errors
