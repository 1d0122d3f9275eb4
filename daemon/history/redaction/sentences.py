"""Replaces what is private in a sentence: known names, then paths and addresses, then every word that is not ours."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import lru_cache, partial

from stallwatch.daemon.history.redaction.aliases import Aliases
from stallwatch.daemon.history.redaction.public_code import is_public_frame
from stallwatch.daemon.history.redaction.vocabulary import WORD, is_own_word

CACHED_TEXTS = 1 << 10
# A user or a program of such a name is replaced only where a sentence names one, or our own words would be too.
_PLAIN_NAME = re.compile(
    r"\d+|[A-Za-z]{1,2}|root|user|run|check|status|flame|job|node|disk|read|write|wait|set|test|limit|loader|thread|rank"
    r"|host|kernel|memory|main|file|share|queue|busy|idle|the|for|and|its"
)
_FRAME = r"(?P<function>[\w.<>]+) \((?P<file>(?:[^()\n]|\([^()\n]*\))+?(?:\.pyx?|>)):(?P<line>\d+)\)"
# ODD stands for the known paths that hold spaces or the like.
_SHAPES = (
    r"(?P<path>(?:(?<![\w/.)\]>*%])~?|(?<=\w:))(?:ODD|/(?:[^\s/`'\",;:()]|[,:](?=[^\s/]))+)+(?<!\.))"
    r"|(?P<uuid>\b(?:GPU-|MIG-)?[0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}\b)"
    r"|(?P<pci>(?<!\w)(?i:[0-9a-f]{4,8}(?::[0-9a-f]{2}){2}(?:\.[0-7])?|[0-9a-f]{2}:[0-9a-f]{2}\.[0-7])(?!:?\w))"
    r"|(?P<ip>(?<![\w.])\d{1,3}(?:\.\d{1,3}){3}(?![\w-]|\.\d)"
    r"|(?<![\w:)>])(?i:[0-9a-f]{0,4}(?::[0-9a-f.]{0,15}){2,19})(?![\w:]))"
    r"|(?P<mac>\b(?:enx|wlx)[0-9a-f]{12}\b)"
)
# What has the shape of an address, and is a time of day or a SCSI device.
_NO_ADDRESS = re.compile(r":+|\d{1,3}(:\d{1,3}){1,3}(\.\d+)?:?")


def private_functions(texts: Iterable[str], but: Collection[str] = ()) -> Iterator[str]:
    """Yields the job's own functions that the texts cite as frames, `but` for these frames."""
    return (function for text in texts for frame, function in _private_frames(text) if frame not in but)


@lru_cache(CACHED_TEXTS)
def _private_frames(text: str) -> tuple[tuple[str, str], ...]:
    """Returns each of the job's own frames that a text cites, with its function."""
    frames = re.finditer(rf"(?<![\w.<>]){_FRAME}", text)
    return tuple((one[0], one["function"]) for one in frames if not is_public_frame(one["function"], one["file"]))


def _any_of(names: Iterable[str]) -> str:
    """Returns a pattern for the longest of the names. They are grouped by their first letter, as there may be many."""
    ends: defaultdict[str, list[str]] = defaultdict(list)
    for name in sorted(names, key=len, reverse=True):
        ends[name[:1]].append(re.escape(name[1:]))
    return "|".join(f"{re.escape(first)}(?:{'|'.join(rest)})" for first, rest in ends.items()) or "(?!)"


class Sentences:
    """Redacts free text, given the names that are known to be private or public."""

    def __init__(
        self, aliases: Aliases, names: Mapping[str, str], functions: Collection[str], public: Iterable[str]
    ) -> None:
        """`names` are private ones with their aliases, `functions` the job's own, and `public` texts that may stay."""
        self._aliases, self._names = aliases, names
        self._function_words = {word for function in functions for word in function.split(".")}
        self._public_words = {word for text in public for word in WORD.findall(text)}
        # A case may name a system call by the end of the kernel's function for it.
        self._public_words |= {word.rpartition("sys_")[2] for word in self._public_words}
        plain = set(filter(_PLAIN_NAME.fullmatch, names))
        paths = {name for name in names if name.startswith("/")}
        self._pattern = re.compile(
            rf"(?P<frame>(?<![\w.<>]){_FRAME})"
            rf"|(?P<name>(?<![\w-])(?:{_any_of(names.keys() - plain - paths)})(?![\w-])"
            rf"|(?:(?<=\()|(?<=, ))(?:{_any_of(plain)})(?=[,)])|\b(?:{_any_of(plain)})(?= \(PID))"
            rf"|{_SHAPES.replace('ODD', _any_of(paths))}|(?P<word>\w+)"
        )

    def redact_own(self, text: str, functions: Collection[str] = ()) -> str:
        """Redacts a text that stallwatch wrote. The `functions` are replaced even where they are plain words."""
        if text in self._names and not text.isdecimal():
            return self._names[text]
        return self._pattern.sub(partial(self._replace, functions), text)

    def redact_system(self, text: str) -> str:
        """Redacts a text of the kernel or a driver, whose words we do not know."""
        return self._pattern.sub(lambda found: found["word"] or self._replace((), found), text)

    def _replace(self, functions: Collection[str], match: re.Match[str]) -> str:
        found = match[0]
        if match["frame"]:
            return self._aliases.python_frame(match["function"], match["file"], match["line"])
        if match["name"]:
            return self._names[found]
        if match["word"]:
            return self._aliases.function(found) if found in functions else self._word(found)
        if match["path"]:
            return self._aliases.path(found)
        if match["pci"]:
            return found
        return self._address(found) if match["ip"] else self._aliases.alias("serial", found)

    def _word(self, word: str) -> str:
        if word in self._public_words or is_own_word(word):
            return word
        return self._aliases.alias("function" if word in self._function_words else "word", word)

    def _address(self, text: str) -> str:
        """Replaces an IP address, or other hex digits between colons, such as a MAC address or a GUID."""
        address = text.rstrip(".")
        return text if _NO_ADDRESS.fullmatch(address) else self._aliases.alias("host", address) + text[len(address) :]
