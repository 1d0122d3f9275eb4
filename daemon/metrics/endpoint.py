"""Answers scrapes. Threads talk to the network, and the daemon's loop makes the page, so that they share no state."""

import socket
import threading
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from queue import SimpleQueue
from socketserver import TCPServer
from typing import Any

from stallwatch.errors import StallwatchError, reason

MAX_CLIENTS = 16
TIMEOUT_S = 5.0
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


class _Handler(BaseHTTPRequestHandler):
    server: "Endpoint"
    timeout = TIMEOUT_S
    server_version, sys_version = "stallwatch", ""

    def do_GET(self) -> None:
        if self.path.partition("?")[0] != "/metrics":
            return self.send_error(HTTPStatus.NOT_FOUND, explain="The metrics are at /metrics")
        try:
            page = self.server.page()
        except futures.TimeoutError:
            return self.send_error(HTTPStatus.SERVICE_UNAVAILABLE, explain="The daemon's loop does not answer")
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", CONTENT_TYPE)
        self.send_header("Content-Length", str(len(page)))
        self.end_headers()
        self.wfile.write(page)
        return None

    def log_message(self, format: str, *args: Any) -> None:
        """Logs nothing, since scrapes are routine."""


class Endpoint(ThreadingHTTPServer):
    """Serves `/metrics` over HTTP, with pages that the daemon's loop makes on request."""

    request_queue_size = 128

    def __init__(self, host: str, port: int) -> None:
        """Listens at once, but answers only after `start`."""
        self._asked: SimpleQueue[futures.Future[bytes]] = SimpleQueue()
        self._clients: dict[socket.socket, None] = {}
        self._lock = threading.Lock()
        try:
            self.address_family, *_, address = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)[0]
            super().__init__(address, _Handler)  # type: ignore[arg-type]
        except (OSError, UnicodeError) as error:
            raise StallwatchError(f"cannot serve metrics on {host}:{port}: {reason(error)}") from None

    def server_bind(self) -> None:
        """Binds without the base class's lookup of our own name, which can take long."""
        TCPServer.server_bind(self)

    def start(self, wake: Callable[[], None]) -> None:
        self._wake = wake
        threading.Thread(target=self.serve_forever, args=(3600,), name="metrics", daemon=True).start()

    def stop(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)  # wakes the thread, which otherwise sleeps for long
        self.shutdown()
        self.server_close()

    def page(self) -> bytes:
        """Asks the daemon's loop for a page, and waits for it."""
        self._asked.put(future := futures.Future[bytes]())
        self._wake()
        return future.result(TIMEOUT_S)

    def answer(self, make_page: Callable[[], bytes]) -> None:
        """Gives one page to all the scrapes that wait. The daemon's loop calls it."""
        page = None
        while not self._asked.empty():
            self._asked.get().set_result(page := page or make_page())

    def verify_request(self, request: Any, client_address: Any) -> bool:
        """Accepts a client and drops the oldest beyond the limit, so that silent ones cannot keep a scrape out."""
        with self._lock:
            self._clients[request] = None
            for oldest in list(self._clients)[:-MAX_CLIENTS]:
                del self._clients[oldest]
                with suppress(OSError):
                    oldest.shutdown(socket.SHUT_RDWR)
        return True

    def close_request(self, request: Any) -> None:
        with self._lock:
            self._clients.pop(request, None)
            request.close()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Ignores the error, since a client that goes away is no fault of the daemon."""
