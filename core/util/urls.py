"""Parses the URL of a server's metrics page. No message and no shown form holds its password or its query."""

import re
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

MAX_URLS = 16
_FORM = "write it as in http://127.0.0.1:8000/metrics"


class MetricsUrl(NamedTuple):
    """Holds the parts of such a URL."""

    is_https: bool
    host: str
    port: int
    target: str
    """The path and the query."""
    credentials: tuple[str, str] | None

    @property
    def shown(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'https' if self.is_https else 'http'}://{host}:{self.port}{re.split('[?;]', self.target)[0]}"

    def __repr__(self) -> str:
        return self.shown


def parse_url(text: str) -> MetricsUrl:
    """Parses a URL, in which `http://` and `/metrics` may be left out. Raises `ValueError` with the valid form."""
    text = text.strip()
    try:
        parts = urlsplit(text if re.match(r"\w+://", text) else f"http://{text}")
        host, port = parts.hostname or "", parts.port
    except ValueError:
        raise ValueError(f"a URL has no valid host and port; {_FORM}") from None
    if parts.scheme not in ("http", "https"):
        raise ValueError(f"a URL is neither http nor https; {_FORM}")
    if "@" in parts.path + parts.query + parts.fragment or not re.fullmatch(r"[!-~]+", text):
        raise ValueError("a URL has a character that needs escaping, such as a space, or a / in its password (%2F)")
    if not re.fullmatch(r"[\w.:%-]{1,253}", host) or host.isdecimal() or port == 0:
        raise ValueError(f"a URL has no valid host and port; {_FORM}")
    path, is_https = "/metrics" if parts.path in ("", "/") else parts.path, parts.scheme == "https"
    credentials = None if parts.username is None else (unquote(parts.username), unquote(parts.password or ""))
    target = f"{path}?{parts.query}" if parts.query else path
    return MetricsUrl(is_https, host, port or (443 if is_https else 80), target, credentials)


def parse_urls(texts: tuple[str, ...]) -> tuple[MetricsUrl, ...]:
    """Parses several URLs, and leaves out repeats."""
    urls = tuple(dict.fromkeys(map(parse_url, texts)))
    if len(urls) > MAX_URLS:
        raise ValueError(f"give at most {MAX_URLS} URLs")
    return urls
