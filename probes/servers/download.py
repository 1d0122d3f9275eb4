"""Downloads one metrics page within fixed limits of time and size. It uses no proxy, and follows no redirect."""

import base64
import http.client
import io
import socket
import time
from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING, NamedTuple, cast

from stallwatch.errors import reason
from stallwatch.probes.probe import Unavailable
from stallwatch.text import size
from stallwatch.util.urls import MetricsUrl
from stallwatch.version import VERSION

if TYPE_CHECKING:
    import ssl

    from _typeshed import WriteableBuffer

TIMEOUT_S = 5.0
MAX_PAGE_BYTES = 4 << 20
_CONNECT_HINT = (
    "check its address; for the service, run `stallwatch service install` again, which lets it connect there"
)
_STATUS_HINTS = {
    **dict.fromkeys((401, 403), "give http://USER:PASSWORD@HOST:PORT/metrics, or for an API key http://:KEY@HOST:PORT"),
    **dict.fromkeys((404, 501), "check the path; SGLang needs --enable-metrics, and llama.cpp --metrics"),
    **dict.fromkeys((301, 302, 303, 307, 308), "give the URL that it leads to, since redirects are not followed"),
}


class Download(NamedTuple):
    """Holds a page, and the address that it came from."""

    text: str
    address: str


class _LimitedStream(io.RawIOBase):
    """Reads a socket up to a deadline and a size, which hold for the whole reply, however it is cut up."""

    def __init__(self, connection: socket.socket, deadline: float, pause: Callable[[], None]) -> None:
        self._connection, self._deadline, self._pause, self._bytes = connection, deadline, pause, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        self._pause()
        if (left_s := self._deadline - time.monotonic()) <= 0:
            raise TimeoutError
        self._connection.settimeout(left_s)
        count = self._connection.recv_into(buffer)
        self._bytes += count
        if self._bytes > MAX_PAGE_BYTES:
            raise Unavailable(f"its page is over {size(MAX_PAGE_BYTES)}")
        return count

    def makefile(self, _mode: str) -> io.BufferedReader:
        """Does for `HTTPResponse` what a socket would."""
        return io.BufferedReader(self)


def _request(url: MetricsUrl) -> bytes:
    lines = [f"GET {url.target} HTTP/1.1", f"Host: {url.shown.split('/')[2]}", f"User-Agent: stallwatch/{VERSION}"]
    lines += ["Accept: text/plain;version=0.0.4", "Accept-Encoding: identity", "Connection: close"]
    if url.credentials:
        user, password = url.credentials
        basic = base64.b64encode(f"{user}:{password}".encode()).decode()
        lines.append(f"Authorization: Basic {basic}" if user else f"Authorization: Bearer {password}")
    return "\r\n".join((*lines, "", "")).encode()


class Downloader:
    """Downloads the page at one URL, on a new connection each time."""

    def __init__(self, url: MetricsUrl) -> None:
        self._url = url
        self._tls: ssl.SSLContext | None = None

    def download(self, pause: Callable[[], None]) -> Download:
        """Calls `pause` often. Raises `Unavailable` with the reason, which quotes nothing that the server has sent."""
        deadline = time.monotonic() + TIMEOUT_S
        try:
            with self._connect() as connection:
                address = connection.getpeername()[0]
                connection.sendall(_request(self._url))
                stream = cast(socket.socket, _LimitedStream(connection, deadline, pause))
                with closing(http.client.HTTPResponse(stream)) as reply:
                    return Download(_body(reply).decode(errors="replace"), address)
        except TimeoutError:
            raise Unavailable(f"it has sent no whole page in {TIMEOUT_S:g} s") from None
        except OSError as error:
            raise Unavailable(reason(error)) from None
        except http.client.IncompleteRead:
            raise Unavailable("its page is cut short") from None
        except (http.client.HTTPException, ValueError):
            raise Unavailable("its reply is not HTTP/1") from None

    def _connect(self) -> socket.socket:
        try:
            connection = socket.create_connection((self._url.host, self._url.port), TIMEOUT_S)
        except ConnectionRefusedError as error:
            raise Unavailable(reason(error), "start the server, or check the port") from None
        except (OSError, UnicodeError) as error:
            raise Unavailable(f"cannot connect: {reason(error)}", _CONNECT_HINT) from None
        if not self._url.is_https:
            return connection
        import ssl

        self._tls = self._tls or ssl.create_default_context()
        return self._tls.wrap_socket(connection, server_hostname=self._url.host)


def _body(reply: http.client.HTTPResponse) -> bytes:
    reply.begin()
    if reply.status != 200:
        raise Unavailable(f"it answers with status {reply.status}", _STATUS_HINTS.get(reply.status))
    body = bytearray()
    while piece := reply.read(1 << 12):
        body += piece
    if reply.length:
        raise http.client.IncompleteRead(b"")
    return bytes(body)
