"""Reads one answer or recording for each node."""

import os
import re
import stat
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

from stallwatch.analyzers.cluster.node_answers import NodeAnswers
from stallwatch.analyzers.cluster.packed_answers import PackedAnswer, pack
from stallwatch.cli.offline.answers import MAX_BYTES, MalformedAnswer, NoAnswer, decode_answer
from stallwatch.errors import StallwatchError, reason
from stallwatch.schema.verdicts import Answer
from stallwatch.text import size, some_of
from stallwatch.util.times import Range

MAX_FILES = 200_000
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


def packed(answer: Answer) -> PackedAnswer:
    """Returns the answer as it is kept among those of many nodes. Raises `MalformedAnswer`."""
    try:
        return pack(answer)
    except OverflowError:
        raise MalformedAnswer("a figure in its answer is too large") from None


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
            if os.fstat(file.fileno()).st_size > MAX_BYTES:
                with suppress(MalformedAnswer):
                    decode_answer(head + file.read(1 << 16))  # if it is no answer at all, report that instead
                raise MalformedAnswer(f"it is over {size(MAX_BYTES)}, the limit for an answer")
            return decode_answer(head + file.read())
    from stallwatch.daemon.history.excerpt import read_excerpt

    return read_excerpt(Path(path), within).answer


def read_named_node(path: str) -> Answer:
    """Returns the answer in the one file that a flag names. A failure is an error that names the file."""
    try:
        return read_node(path, Range())
    except (OSError, ValueError) as error:
        raise StallwatchError(f"{path}: {reason(error)}") from None


def _is_named_for(path: str, host: str) -> bool:
    return bool(re.search(rf"(?<![^\W_]){re.escape(host.partition('.')[0])}(?![^\W_])", _node_name(path)))


def _drop_older(found: dict[str, PackedAnswer]) -> set[str]:
    """Keeps only the latest of the files that are both from one host and named for it. Returns those hosts."""
    latest, several = dict[str, str](), set[str]()
    files_of = Counter(one.brief.host for one in found.values())
    for path in sorted(found, key=lambda path: found[path].brief.time):
        host = found[path].brief.host
        if files_of[host] > 1 and _is_named_for(path, host):
            if host in latest:
                del found[latest[host]]
                several.add(host)
            latest[host] = path
    return several


def read_files(paths: Sequence[str], within: Range) -> tuple[NodeAnswers, dict[str, str]]:
    """Returns the nodes' answers, and the file of each node.

    A node goes by the host name in its answer, unless several files have the same one.
    """
    found, failed = dict[str, PackedAnswer](), dict[str, tuple[str, bool]]()
    if len(files := list(islice(files_in(paths), MAX_FILES + 1))) > MAX_FILES:
        raise StallwatchError(f"there are more than {MAX_FILES:,} files in {some_of(paths)}, which is the limit")
    for path in dict.fromkeys(map(os.path.normpath, files)):
        try:
            found[path] = packed(read_node(path, within))
        except (OSError, StallwatchError, NoAnswer, MalformedAnswer) as error:
            failed[path] = reason(error).removeprefix(f"{path}: "), isinstance(error, NoAnswer)
    remarks = [(host, "it has several files, and the latest counts") for host in _drop_older(found)]
    hosts, names = Counter(one.brief.host for one in found.values()), Counter(map(_node_name, found))
    sources: dict[str, str] = {}
    for path, host in ((path, one.brief.host) for path, one in found.items()):
        node = host if hosts[host] == 1 else _node_name(path) if names[_node_name(path)] == 1 else path
        node = path if node in sources else node
        sources[node] = path
        if node != host:
            remarks.append((node, f"named for its file, since several are of {host}"))
    nodes = NodeAnswers({node: found[path] for node, path in sources.items()})
    nodes.remarks += remarks
    for path, (why, is_other_kind) in failed.items():
        if not (is_other_kind and _node_name(path) in names):  # such as the epilog's text beside its JSON
            nodes.unanswered.append((path if _node_name(path) in nodes.answers else _node_name(path), why))
    return nodes, sources
