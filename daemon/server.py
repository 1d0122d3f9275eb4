"""Moves frames between the sockets and the sessions, and never waits for a client."""

import logging
import selectors
import socket
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Protocol

import msgspec

from stallwatch import wire

log = logging.getLogger("stallwatch")

MAX_CLIENTS = 256
MAX_QUEUED_BYTES = 1 << 20
HELLO_WITHIN_S = 10.0
_REQUESTS: msgspec.msgpack.Decoder[wire.Request] = msgspec.msgpack.Decoder(wire.Request)


class Handler(Protocol):
    greeted: bool

    def handle(self, request: wire.Request) -> None: ...

    def end(self) -> None: ...


class Connection:
    def __init__(self, server: "Server", sock: socket.socket) -> None:
        self._server, self._socket = server, sock
        self._received, self._queued = bytearray(), bytearray()
        self._writing = self.closed = False
        self.opened = time.monotonic()
        self.uid: int = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[1]
        sock.setblocking(False)
        server.selector.register(sock, selectors.EVENT_READ, self._on_event)
        self.handler = server.make_handler(self)

    @property
    def behind(self) -> bool:
        return bool(self._queued)

    def send(self, message: wire.Message) -> None:
        """A client that lets too much pile up is dropped."""
        if len(self._queued) > MAX_QUEUED_BYTES:
            self.close()
        elif not self.closed:
            self._queued += wire.encode(message)
            self._write()

    def refuse(self, why: str) -> None:
        self.send(wire.Refused(why))
        self.close()

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self._server.selector.unregister(self._socket)
            self._server.connections.remove(self)
            self._socket.close()
            self.handler.end()

    def _on_event(self, events: int) -> None:
        if events & selectors.EVENT_WRITE and not self.closed:
            self._write()
        if events & selectors.EVENT_READ and not self.closed:
            self._read()

    def _write(self) -> None:
        try:
            del self._queued[: self._socket.send(self._queued, socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:
            return self.close()
        if self._writing != self.behind:
            self._writing = self.behind
            events = selectors.EVENT_READ | (selectors.EVENT_WRITE if self._writing else 0)
            self._server.selector.modify(self._socket, events, self._on_event)
        return None

    def _read(self) -> None:
        try:
            data = self._socket.recv(512)  # little at a time, so that one client's flood cannot hold up a tick
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self._received += data
        try:
            while not self.closed and (body := wire.take_frame(self._received, wire.MAX_REQUEST_BYTES)) is not None:
                self.handler.handle(_REQUESTS.decode(body))
        except (wire.BadFrame, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            self.refuse(f"bad request: {error}")
        except Exception as error:  # one request must not end the daemon
            log.exception("a request failed")
            self.refuse(f"stallwatch failed on this request ({type(error).__name__})")
        if not data:
            self.close()


class Server:
    def __init__(self, make_handler: Callable[[Connection], Handler], listener: socket.socket | None) -> None:
        self.make_handler = make_handler
        self.selector = selectors.DefaultSelector()
        self.connections: list[Connection] = []
        self._arrivals: SimpleQueue[socket.socket] = SimpleQueue()
        self._bell, self._ear = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self.selector.register(self._ear, selectors.EVENT_READ, self._on_bell)
        if listener:
            listener.setblocking(False)
            self.selector.register(listener, selectors.EVENT_READ, lambda _: self._accept(listener))

    def wake(self) -> None:
        """Ends `serve` early. Any thread or signal handler may call it."""
        with suppress(OSError):
            self._bell.send(b"!", socket.MSG_NOSIGNAL)

    def connect(self) -> socket.socket:
        """A connection from inside this process. Any thread may call it."""
        ours, theirs = socket.socketpair()
        self._arrivals.put(ours)
        self.wake()
        return theirs

    def serve(self, timeout_s: float) -> None:
        for key, events in self.selector.select(timeout_s):
            key.data(events)

    def close(self) -> None:
        for connection in list(self.connections):
            connection.close()
        self.selector.close()
        self._bell.close()
        self._ear.close()

    def _on_bell(self, _: int) -> None:
        self._ear.recv(4096)
        while not self._arrivals.empty():
            self.connections.append(Connection(self, self._arrivals.get()))

    def _accept(self, listener: socket.socket) -> None:
        with suppress(OSError):
            connection = Connection(self, listener.accept()[0])
            self.connections.append(connection)
            for other in list(self.connections):
                if not other.handler.greeted and connection.opened - other.opened > HELLO_WITHIN_S:
                    other.close()
            if len(self.connections) > MAX_CLIENTS:
                connection.refuse(f"the daemon already has {MAX_CLIENTS} clients")
