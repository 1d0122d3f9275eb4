"""Finds the name of a host in the name of a collected file."""

import re
from collections.abc import Collection

_MAX_WORDS = 64
_ROTATION = re.compile(r"(?:\.\d{1,3}|[-_.]20\d\d-?\d\d-?\d\d(?:[-_]\d+)?)?(?:\.(?:gz|bz2|xz|zst))?$")
# These words say what a file holds or when it was made, and so name no host.
_COMMON_WORDS = {
    *("dmesg", "kern", "kernel", "kmsg", "syslog", "messages", "journal", "journalctl", "boot", "reboot", "xid"),
    *("nvidia", "smi", "query", "lspci", "vvv", "log", "logs", "txt", "text", "out", "output", "file", "json", "xml"),
    *("old", "new", "before", "after", "previous", "prev", "current", "last", "latest", "standard", "input"),
}


def _base_name(path: str) -> str:
    return path.rpartition("/")[2].lower()


def _phrases(name: str) -> list[str]:
    """Returns each run of whole words in the name, the longest first."""
    words = re.split(r"([\W_])", name)[:_MAX_WORDS]
    runs = (words[first : last + 1] for first in range(0, len(words), 2) for last in range(first, len(words), 2))
    return sorted(map("".join, runs), key=len, reverse=True)


def own_words(path: str) -> str:
    """Returns the words of a file's name that could name a host: `gpu17` of `kern-gpu17.log.1`, none of `kern.log`."""
    words = re.findall(r"[^\W_]+", _ROTATION.sub("", _base_name(path), count=1))
    stems = (word.rstrip("0123456789") for word in words)
    rests = (
        word.removeprefix(stem) if stem in _COMMON_WORDS else word for word, stem in zip(words, stems, strict=True)
    )
    return "-".join(filter(None, rests))


def series_of(name: str) -> str:
    """Returns what the names of a cluster's hosts have in common: `gpu#` for gpu17."""
    return re.sub(r"\d+", "#", name)


def host_in(path: str, hosts: Collection[str], series: Collection[str]) -> str:
    """Returns the part of a file's or folder's name that is one of the hosts or of one of the series, or nothing."""
    return next((one for one in _phrases(_base_name(path)) if one in hosts or series_of(one) in series), "")
