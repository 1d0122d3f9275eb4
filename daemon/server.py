"""Moves messages between the sockets and the sessions. It never waits for a client, and none can starve the others."""

import logging
import os
import select
import selectors
import socket
import struct
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import Protocol

import msgspec

from stallwatch import wire
from stallwatch.schema.verdicts import Verdict

log = logging.getLogger("stallwatch")

MAX_CLIENTS = 256
MAX_QUEUED_BYTES, MAX_ALL_QUEUED_BYTES = 1 << 20, 16 << 20
# Clients are served in turns. A rest after each leaves the ticks their time, and the node its CPU.
TURN_S, REST_FACTOR, MAX_REST_S = 0.05, 3, 0.25
# A client that there is no room for gets this long to send its hello and read why it was turned away.
LINGER_S = 5.0
_LENGTH_BYTES = 4
_REQUESTS: msgspec.msgpack.Decoder[wire.Request] = msgspec.msgpack.Decoder(wire.Request)


class Handler(Protocol):
    """Handles the requests of one connection."""

    greeted: bool

    @property
    def awaits_ticks(self) -> bool: ...

    def handle(self, request: wire.Request) -> None: ...

    def on_frame(self, changes: Sequence[Verdict], news: Sequence[Verdict]) -> None: ...

    def end(self) -> None: ...


class Connection:
    """Buffers one client's requests and replies on a non-blocking socket."""

    def __init__(self, server: "Server", sock: socket.socket) -> None:
        self._server, self._socket = server, sock
        self._received, self._queued = bytearray(), bytearray()
        self._writing = self.closed = False
        self.served_at = time.monotonic()
        self.uid: int = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1]
        sock.setblocking(False)
        server.selector.register(sock, selectors.EVENT_READ, self)
        self.handler = server.make_handler(self)

    @property
    def unread_bytes(self) -> int:
        return len(self._queued)

    def of_same_user(self) -> list[Handler]:
        """Returns the handlers of all of this user's connections."""
        return [other.handler for other in self._server.connections if other.uid == self.uid]

    def send(self, message: wire.Message) -> None:
        """Queues a message and sends what it can. A client that leaves too much unread is dropped."""
        if len(self._queued) > MAX_QUEUED_BYTES:
            self.close()
        elif not self.closed:
            self._queued += wire.encode(message)
            self._write()
            if self._queued:
                self._server.drop_slowest(self)

    def send_in_turn(self, make: Callable[[], wire.Message]) -> None:
        """Has a costly message made and sent in the client's next turn. It replaces one that still waits."""
        if not self.closed:
            self._server.deferred[self] = make

    def refuse(self, why: str) -> None:
        self.send(wire.Refused(why))
        self.close()

    def turn_away(self, why: str) -> None:
        """Refuses a client that may not have sent its hello yet. On a closed socket, that would be a broken pipe."""
        self.send(wire.Refused(why))
        if not self.closed:
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)
                self._server.linger(self._socket.dup())
        self.close()

    def close(self) -> None:
        if not self.closed:
            self.closed, self._received, self._queued = True, bytearray(), bytearray()
            self._server.selector.unregister(self._socket)
            self._server.connections.remove(self)
            self._server.deferred.pop(self, None)
            self._socket.close()
            self.handler.end()

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """Refuses the client if the block raises, since one request must not end the daemon."""
        try:
            yield
        except Exception as error:
            log.exception("a request failed")
            self.refuse(f"stallwatch failed on this request ({type(error).__name__})")

    def take_turn(self, events: int) -> None:
        """Sends what is pending, and handles at most one request."""
        with self.guarded():
            if events & selectors.EVENT_WRITE and not self.closed:
                self._write()
            if make := self._server.deferred.pop(self, None):
                self.send(make())
            if events & selectors.EVENT_READ and not self.closed and (request := self._read()):
                self.handler.handle(request)

    def _write(self) -> None:
        try:
            del self._queued[: self._socket.send(self._queued, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:
            return self.close()
        if self._writing != bool(self._queued):
            self._writing = bool(self._queued)
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if self._writing else 0)
            self._server.selector.modify(self._socket, events, self)
        return None

    def _read(self) -> wire.Request | None:
        """Reads up to the end of one message, and returns it once it is whole. The next one waits in the socket."""
        received = self._received
        try:
            while (body := wire.take_message(received, wire.MAX_REQUEST_BYTES)) is None:
                size = int.from_bytes(received[:_LENGTH_BYTES], "big") if len(received) >= _LENGTH_BYTES else 0
                if not (data := self._socket.recv(_LENGTH_BYTES + size - len(received))):
                    raise ConnectionError
                received += data
            return _REQUESTS.decode(body)
        except BlockingIOError:
            pass
        except OSError:
            self.close()
        except (wire.BadMessage, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            self.refuse(f"bad request: {error}")
        return None


class Server:
    """Accepts clients, and serves them in turns between the daemon's ticks."""

    def __init__(self, make_handler: Callable[[Connection], Handler], listener: socket.socket | None) -> None:
        self.make_handler = make_handler
        self.selector = selectors.DefaultSelector()
        self.connections: list[Connection] = []
        """The oldest is first."""
        self.deferred: dict[Connection, Callable[[], wire.Message]] = {}
        self._most_clients = min(MAX_CLIENTS, os.sysconf("SC_OPEN_MAX") // 4)  # the probes need descriptors too
        self._served_at: dict[int, float] = {}
        self._rest_until = 0.0
        self._lingering: deque[tuple[float, socket.socket]] = deque()
        self._arrivals: SimpleQueue[socket.socket] = SimpleQueue()
        self._wake_writer, self._wake_reader = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self.selector.register(self._wake_reader, selectors.EVENT_READ, self._on_wake)
        self._wake_poll = select.poll()
        self._wake_poll.register(self._wake_reader, select.POLLIN)
        if listener:
            listener.setblocking(False)
            listener.listen(4 * MAX_CLIENTS)  # all may come at once, and during a rest
            self.selector.register(listener, selectors.EVENT_READ, lambda: self._accept(listener))

    def wake(self) -> None:
        """Ends `serve` early. Any thread or signal handler may call it."""
        with suppress(OSError):
            self._wake_writer.send(b"!", socket.MSG_NOSIGNAL)

    def connect(self) -> socket.socket:
        """Returns a connection from inside this process. Any thread may call it."""
        ours, theirs = socket.socketpair()
        self._arrivals.put(ours)
        self.wake()
        return theirs

    def linger(self, sock: socket.socket) -> None:
        """Keeps a socket open for a moment, and reads nothing from it."""
        self._lingering.append((time.monotonic() + LINGER_S, sock))
        if len(self._lingering) > 1 + self._most_clients // 4:
            self._lingering.popleft()[1].close()

    def serve(self, timeout_s: float) -> None:
        """Waits up to `timeout_s` for clients, and serves those that are ready for one turn."""
        while self._lingering and self._lingering[0][0] < time.monotonic():
            self._lingering.popleft()[1].close()
        if (rest_s := self._rest_until - time.monotonic()) > 0:
            if self._wake_poll.poll(1000 * min(rest_s, timeout_s)):
                self._on_wake()
            return
        ready = dict.fromkeys(self.deferred, 0)
        found = self.selector.select(0 if ready else timeout_s)
        began = time.monotonic()
        for key, events in found:
            if isinstance(key.data, Connection):
                ready[key.data] = events
            else:
                key.data()
        if ready:
            self._take_turns(ready, began)

    def drop_slowest(self, spared: Connection) -> None:
        """Drops the clients that were served longest ago, until the others' unread replies fit their common limit."""
        behind = [one for one in self.connections if one.unread_bytes and one is not spared]
        while sum(one.unread_bytes for one in behind) > MAX_ALL_QUEUED_BYTES:
            behind.remove(slowest := min(behind, key=lambda one: one.served_at))
            slowest.close()

    def close(self) -> None:
        for connection in list(self.connections):
            connection.close()
        for _, sock in self._lingering:
            sock.close()
        self.selector.close()
        self._wake_writer.close()
        self._wake_reader.close()

    def _take_turns(self, ready: dict[Connection, int], began: float) -> None:
        """Serves the ready connections. The user who has waited longest is first, however many the others have."""
        for connection in sorted(ready, key=lambda one: (self._served_at.get(one.uid, 0.0), one.served_at)):
            connection.take_turn(ready[connection])
            now = connection.served_at = self._served_at[connection.uid] = time.monotonic()
            if now > began + TURN_S:
                break
        self._rest_until = max(self._rest_until, now + min(MAX_REST_S, REST_FACTOR * (now - began)))

    def _on_wake(self) -> None:
        self._wake_reader.recv(4096)
        while not self._arrivals.empty():
            self.connections.append(Connection(self, self._arrivals.get()))

    def _accept(self, listener: socket.socket) -> None:
        for _ in range(1 + self._most_clients // 4):
            try:
                self.connections.append(Connection(self, listener.accept()[0]))
            except BlockingIOError:
                return
            except OSError:  # out of descriptors, and the listener stays ready
                self._rest_until = time.monotonic() + MAX_REST_S
                return
            if len(self.connections) > self._most_clients:
                why = (
                    f"the daemon already has {self._most_clients} clients, which is its limit; close one, or try later"
                )
                self._pick_to_drop().turn_away(why)

    def _pick_to_drop(self) -> Connection:
        """Picks a connection of the user who has the most: the oldest that has not said hello, or else the newest."""
        held = Counter(one.uid for one in reversed(self.connections))
        uid = held.most_common(1)[0][0]
        theirs = [one for one in self.connections if one.uid == uid]
        return next((one for one in theirs if not one.handler.greeted), theirs[-1])
