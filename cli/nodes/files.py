"""Reads one answer or recording for each node."""

import os
import re
import stat
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from stallwatch.analyzers.cluster.node_answers import NodeAnswers
from stallwatch.cli.offline.answers import MAX_BYTES, MalformedAnswer, NoAnswer, decode_answer
from stallwatch.errors import StallwatchError, reason
from stallwatch.schema.verdicts import Answer
from stallwatch.util.times import Range

_SQLITE = b"SQLite format 3\0"
_SUFFIXES = (".json", ".rec", ".db", ".txt", ".out", ".err", ".log")
_GENERIC_NAMES = ("stallwatch", "check", "answer", "stdout", "stderr")


def files_in(paths: Sequence[str]) -> Iterator[str]:
    """Yields the files, and those below the folders. A folder that cannot be listed is yielded itself."""
    unlisted: list[OSError] = []
    for path in paths:
        if not os.path.isdir(path):
            yield path
            continue
        for folder, folders, files in os.walk(path, onerror=unlisted.append):
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            kept = (name for name in sorted(files) if not name.startswith(".") and not name.endswith(("-wal", "-shm")))
            yield from (os.path.join(folder, name) for name in kept)
    yield from (error.filename for error in unlisted)


def _node_name(path: str) -> str:
    """Returns the node that a file is named for, or its folder's name if the file has a generic one."""
    folder, name = os.path.split(os.fsencode(path).decode(errors="backslashreplace"))
    stem = name.rpartition(".")[0] if name.endswith(_SUFFIXES) else name
    return os.path.basename(folder) or stem if stem in _GENERIC_NAMES else stem


def without_pci(answer: Answer) -> Answer:
    """Drops the PCI tree, which is an answer's largest part and is not used in comparing nodes."""
    return replace(answer, signals=replace(answer.signals, pci=None))


def is_answer_or_recording(path: str) -> bool:
    """Returns whether the file begins as a recording or as a saved answer does."""
    with suppress(OSError, NoAnswer):
        if os.path.isfile(path):
            with open(path, "rb") as file, suppress(MalformedAnswer):
                if not (head := file.read(1 << 16)).startswith(_SQLITE):
                    decode_answer(head)
            return True
    return False


def read_node(path: str, within: Range) -> Answer:
    """Returns the answer in a recording or in saved JSON."""
    mode = os.stat(path).st_mode
    if stat.S_ISDIR(mode):
        os.scandir(path).close()  # if it cannot be listed, report that instead
    if not stat.S_ISREG(mode):
        raise NoAnswer("it is not a regular file")
    with open(path, "rb") as file:
        head = file.read(len(_SQLITE))
        if head != _SQLITE:
            if within:
                raise MalformedAnswer("a saved answer has no times to choose from")
            return decode_answer(head + file.read(min(MAX_BYTES, os.fstat(file.fileno()).st_size)))
    from stallwatch.daemon.history.excerpt import read_excerpt

    return read_excerpt(Path(path), within).answer


def read_named_node(path: str) -> Answer:
    """Returns the answer in the one file that a flag names. A failure is an error that names the file."""
    try:
        return read_node(path, Range())
    except (OSError, ValueError) as error:
        raise StallwatchError(f"{path}: {reason(error)}") from None


def _drop_older(found: dict[str, Answer]) -> set[str]:
    """Keeps only the latest of the files that are both from one host and named for it. Returns those hosts."""
    latest, several = dict[str, str](), set[str]()
    for path in sorted(found, key=lambda path: found[path].time):
        host = found[path].host
        if re.search(rf"(?<![^\W_]){re.escape(host.partition('.')[0])}(?![^\W_])", _node_name(path)):
            if host in latest:
                del found[latest[host]]
                several.add(host)
            latest[host] = path
    return several


def read_files(paths: Sequence[str], within: Range) -> tuple[NodeAnswers, dict[str, str]]:
    """Returns the nodes' answers, and the file of each node.

    A node goes by the host name in its answer, unless several files have the same one.
    """
    found, failed = dict[str, Answer](), dict[str, tuple[str, bool]]()
    for path in dict.fromkeys(map(os.path.normpath, files_in(paths))):
        try:
            found[path] = without_pci(read_node(path, within))
        except (OSError, StallwatchError, NoAnswer, MalformedAnswer) as error:
            failed[path] = reason(error).removeprefix(f"{path}: "), isinstance(error, NoAnswer)
    nodes, sources = NodeAnswers(), {}
    for host in _drop_older(found):
        nodes.remarks.append((host, "it has several files, and the latest counts"))
    hosts, names = Counter(answer.host for answer in found.values()), Counter(map(_node_name, found))
    for path, answer in found.items():
        node = answer.host if hosts[answer.host] == 1 else _node_name(path) if names[_node_name(path)] == 1 else path
        node = path if node in nodes.answers else node
        nodes.answers[node], sources[node] = answer, path
        if node != answer.host:
            nodes.remarks.append((node, f"named for its file, since several are of {answer.host}"))
    for path, (why, is_other_kind) in failed.items():
        if not (is_other_kind and _node_name(path) in names):  # such as the epilog's text beside its JSON
            nodes.unanswered.append((path if _node_name(path) in nodes.answers else _node_name(path), why))
    return nodes, sources
