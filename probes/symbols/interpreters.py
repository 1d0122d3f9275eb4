"""Works out where a build of CPython keeps its frames, so that BPF can walk them. `elf_child.py` runs it."""

import struct
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from stallwatch.probes.symbols.elf import Elf


class Layout(NamedTuple):
    """Holds the offsets in `struct layout` of `python_frames.h`, which follow its `runtime`."""

    main_interpreter: int
    first_thread: int
    next_thread: int
    thread_id: int
    frame: int
    in_cframe: int
    caller: int
    code: int
    owner: int
    name: int
    file: int
    line: int
    ascii_bytes: int
    compact_bytes: int
    collecting: int
    gil_holder: int
    gil_in_runtime: int
    generation_counts: int
    instruction: int
    bytecode: int
    line_table: int
    locals: int
    minor: int


# These layouts come from `offsetof` in the headers of each minor version.
FIXED_LAYOUTS = {
    10: Layout(40, 8, 8, 176, 24, 0, 24, 32, 0, 112, 104, 40, 48, 72, 816, 360, 1, 684, 96, 0, 120, 352, 10),
    11: Layout(48, 16, 8, 152, 56, 9, 48, 32, 0, 128, 112, 72, 48, 72, 848, 368, 1, 716, 56, 184, 136, 72, 11),
    12: Layout(48, 72, 8, 136, 56, 1, 8, 0, 70, 128, 112, 68, 40, 56, 312, 1048, 0, 180, 56, 192, 136, 72, 12),
}


class DebugOffsets(NamedTuple):
    """Holds entries of `_Py_DebugOffsets`, or their positions in it.

    From 3.13 the runtime starts with that table of offsets, whose values change within a minor version.
    """

    interpreters: int
    first_thread: int
    gc: int
    gil_holder: int
    next_thread: int
    thread_id: int
    frame: int
    caller: int
    code: int
    owner: int
    name: int
    file: int
    line: int
    ascii_bytes: int
    collecting: int
    instruction: int
    bytecode: int
    line_table: int
    locals: int


DEBUG_OFFSET_POSITIONS = {
    13: DebugOffsets(40, 72, 80, 144, 168, 192, 184, 232, 240, 264, 296, 280, 312, 560, 576, 248, 344, 304, 256),
    14: DebugOffsets(40, 72, 88, 152, 192, 216, 208, 256, 264, 288, 336, 320, 352, 640, 656, 272, 384, 344, 280),
}
TABLE_BYTES = 1024
MAX_OFFSET = 1 << 20


def _from_debug_offsets(table: bytes, minor: int, micro: int) -> Layout | None:
    """Builds a layout from `_Py_DebugOffsets`, or returns None if the table is not one that we can use."""
    if not table.startswith(b"xdebugpy") or any(table[16:24]):  # the latter marks a free-threaded build
        return None
    at = DebugOffsets(*(struct.unpack_from("<Q", table, position)[0] for position in DEBUG_OFFSET_POSITIONS[minor]))
    collecting = at.gc + at.collecting
    # The collector of 3.14.0 to 3.14.4 works in increments, and has no passes over all generations.
    counts = collecting - 132 if minor == 13 else collecting - 124 if micro >= 5 else 0
    threads = at.interpreters + 8, at.first_thread, at.next_thread, at.thread_id
    frames = at.frame, 0, at.caller, at.code, at.owner
    names = at.name, at.file, at.line, at.ascii_bytes, at.ascii_bytes + 16
    lines = at.instruction, at.bytecode, at.line_table
    layout = Layout(*threads, *frames, *names, collecting, at.gil_holder, 0, counts, *lines, at.locals, minor)
    return layout if all(0 <= offset < MAX_OFFSET for offset in layout) else None


def identify(file: "Elf") -> dict[str, Any] | None:
    """Returns the fields of `symbolizer.Python`, or None if the file is no Python.

    It uses only exported symbols, which stripping leaves in place.
    """
    found = file.defined(("Py_IsInitialized", "_PyRuntime", "Py_Version", "Py_NewRef", "_Py_ForgetReference"))
    if "Py_IsInitialized" not in found:
        return None
    if "Py_Version" in found:
        _, micro, minor, major = file.read(found["Py_Version"], 4)
    elif "Py_NewRef" in found:  # which came in 3.10, and the version in 3.11
        major, minor, micro = 3, 10, 0
    else:
        return {"version": "Python older than 3.10"}
    layout, version = None, f"Python {major}.{minor}"
    # A build that traces references has a longer head on every object.
    if major == 3 and "_PyRuntime" in found and ("_Py_ForgetReference" not in found or minor in DEBUG_OFFSET_POSITIONS):
        table = file.read(found["_PyRuntime"], TABLE_BYTES)
        layout = (
            _from_debug_offsets(table, minor, micro) if minor in DEBUG_OFFSET_POSITIONS else FIXED_LAYOUTS.get(minor)
        )
    if layout is None:
        return {
            "version": f"this build of {version}" if minor in (*FIXED_LAYOUTS, *DEBUG_OFFSET_POSITIONS) else version
        }
    return {"version": version, "runtime": found["_PyRuntime"] - file.code_shift, "layout": layout}
