"""Records NVML's answers as the bytes that it wrote, and plays them back through pynvml to stallwatch's reader."""

import ctypes
import gzip
import importlib
import json
import sys
from collections import defaultdict, deque
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import pynvml

from stallwatch.probes.gpu import nvidia

RECORDINGS = Path(__file__).with_name("recordings")
PATTERN = "nvml-*.json.gz"


def _memory_of(argument):
    """The object that a function may write to through an argument, if there is one."""
    if isinstance(argument, ctypes.Array):
        return argument
    return getattr(argument, "_obj", None)  # what `ctypes.byref` points at


def _question(name, arguments):
    """A call's function, with its handles and numbers."""

    def shown(argument):
        if isinstance(argument, ctypes._Pointer):
            return ctypes.cast(argument, ctypes.c_void_p).value
        return "*" if _memory_of(argument) is not None else getattr(argument, "value", argument)

    return f"{name}({', '.join(str(shown(argument)) for argument in arguments)})"


class _Recorder:
    """Takes the place of the library, and passes each call on."""

    def __init__(self):
        self._library, self.calls = ctypes.CDLL("libnvidia-ml.so.1"), []

    def __getattr__(self, name):
        function = getattr(self._library, name)
        return function if name == "nvmlErrorString" else partial(self._call, name, function)

    def _call(self, name, function, *arguments):
        status, memories = function(*arguments), (one for one in map(_memory_of, arguments) if one is not None)
        self.calls.append((_question(name, arguments), status, [bytes(one).rstrip(b"\0").hex() for one in memories]))
        return status


class _Player:
    """Gives each question its recorded answers in turn, and then the last one again."""

    def __init__(self, calls):
        self._answers = defaultdict(deque)
        for question, *answer in calls:
            self._answers[question].append(answer)
        self._names = {question.partition("(")[0] for question in self._answers}

    def __getattr__(self, name):
        if name == "nvmlErrorString":
            return lambda code: b"an error that was recorded"
        if name not in self._names:
            raise AttributeError(name)
        return partial(self._call, name)

    def _call(self, name, *arguments):
        if not (answers := self._answers[_question(name, arguments)]):
            return pynvml.NVML_ERROR_NOT_SUPPORTED
        status, written = answers.popleft() if len(answers) > 1 else answers[0]
        for memory, text in zip((one for one in map(_memory_of, arguments) if one is not None), written, strict=True):
            size = ctypes.sizeof(memory)
            ctypes.memmove(ctypes.addressof(memory), bytes.fromhex(text).ljust(size, b"\0"), size)
        return status


@contextmanager
def _reader_over(library):
    """Yields a function that takes one reading with the product's reader, which is loaded as its child process does."""
    with ExitStack() as undo:
        undo.enter_context(mock.patch.object(sys, "path", [*nvidia.__path__, *sys.path]))
        undo.enter_context(mock.patch.multiple(pynvml, nvmlLib=library, _nvmlGetFunctionPointer_cache={}))
        module = importlib.import_module("stallwatch.probes.gpu.nvidia.nvml")
        undo.enter_context(mock.patch.object(module, "MIN_GPM_SPAN_S", 0.0))
        yield partial(module.Reader().read, lambda *_: None)


@contextmanager
def recording(path, about):
    """Yields a function that takes a reading. At the end it saves them all, with the dict `about` as it is then."""
    recorder, readings = _Recorder(), []
    with _reader_over(recorder) as read:
        yield lambda: readings.append(read())
    path.write_bytes(gzip.compress(json.dumps({**about, "readings": readings, "calls": recorder.calls}).encode()))


def replay(path):
    """Returns what was saved, and the readings that today's reader makes of its answers."""
    saved = json.loads(gzip.decompress(path.read_bytes()))
    with _reader_over(_Player(saved["calls"])) as read:
        return saved, json.loads(json.dumps([read() for _ in saved["readings"]]))
