"""What one user's clients can take from the others. The sockets are real, and the users and replies are made up."""

import errno
import socket
import time
from contextlib import ExitStack, suppress

import pytest

from stallwatch import Client, StallwatchError, wire
from stallwatch.daemon import server as serving
from stallwatch.daemon.server import MAX_ALL_QUEUED_BYTES, Server

HELLO = wire.encode(wire.Hello(wire.PROTOCOL))
MOST = 8


class Bench(ExitStack):
    def __init__(self, path, listener):
        super().__init__()
        self.path, self.uid, self.served, self.reply = path, 0, [], lambda: wire.Hello(1)
        self.enter_context(listener).bind(path)
        self.server = Server(self._handler, listener)
        self.callback(self.server.close)

    def _handler(self, connection):
        bench, connection.uid = self, self.uid

        class Handler:
            greeted = False

            def handle(self, request):
                self.greeted = True
                bench.served.append(connection.uid)
                connection.send(bench.reply())

            def end(self):
                pass

        return Handler()

    def connect(self, uid, data=HELLO):
        client, self.uid, before = self.enter_context(socket.socket(socket.AF_UNIX)), uid, len(self.served)
        client.connect(self.path)
        client.sendall(data)
        self.server.serve(1)
        while len(self.served) == before and data and not heard(client):
            self.server.serve(1)
        return client


def heard(client):
    with suppress(BlockingIOError):
        return client.recv(4096, socket.MSG_DONTWAIT | socket.MSG_PEEK)
    return b""


@pytest.fixture
def bench(stage, monkeypatch):
    monkeypatch.setattr(serving, "MAX_CLIENTS", MOST)
    monkeypatch.setattr(serving, "REST_FACTOR", 0)
    with Bench(str(stage.socket), socket.socket(socket.AF_UNIX)) as made:
        yield made


def test_clients_that_never_greet_make_room(bench):
    silent = [bench.connect(1000, b"") for _ in range(MOST)]
    assert b"hello" in heard(bench.connect(1000))
    assert [b"already has" in heard(client) for client in silent] == [True] + [False] * (MOST - 1)


def test_the_user_with_the_most_clients_makes_room(bench):
    for _ in range(MOST):
        bench.connect(1000)
    assert b"already has" in heard(bench.connect(1000))
    answered = [b"hello" in heard(bench.connect(2000)) for _ in range(MOST)]
    assert answered == [True] * (MOST // 2) + [False] * (MOST // 2) and len(bench.server.connections) == MOST


def test_a_client_that_is_turned_away_before_its_hello_reads_why(bench):
    for _ in range(MOST):
        bench.connect(1000)
    with pytest.raises(StallwatchError, match=f"already has {MOST} clients"):
        Client(bench.connect(1000, b""))


def test_one_users_flood_keeps_no_other_waiting(bench, monkeypatch):
    monkeypatch.setattr(serving, "TURN_S", 0)
    other, flooding = bench.connect(2000), [bench.connect(1000) for _ in range(MOST - 1)]
    for client in flooding:
        client.sendall(HELLO * 100)
    other.sendall(HELLO * 2)
    bench.served.clear()
    for _ in range(4):
        bench.server.serve(1)
    assert bench.served == [2000, 1000, 2000, 1000]


def test_unread_replies_are_bounded_in_sum_and_the_latest_is_kept(bench):
    bench.reply = lambda: wire.Refused("x" * (MAX_ALL_QUEUED_BYTES // 2))
    for uid in range(MOST):
        bench.connect(uid)
    assert [connection.uid for connection in bench.server.connections] == [MOST - 3, MOST - 2, MOST - 1]


def test_a_reply_that_cannot_be_encoded_costs_only_its_client(bench):
    first, bench.reply = bench.connect(1), lambda: wire.Refused("\udcff")
    assert b"failed on this request" in heard(bench.connect(2))
    assert b"hello" in heard(first) and [connection.uid for connection in bench.server.connections] == [1]


def test_with_no_descriptor_left_it_rests_and_then_accepts(stage):
    class Listener(socket.socket):
        refusals = 2

        def accept(self):
            if self.refusals:
                self.refusals -= 1
                raise OSError(errno.EMFILE, "Too many open files")
            return super().accept()

    with Bench(str(stage.socket), Listener(socket.AF_UNIX)) as bench:
        began = time.monotonic()
        assert b"hello" in heard(bench.connect(0)) and time.monotonic() - began >= 2 * serving.MAX_REST_S
