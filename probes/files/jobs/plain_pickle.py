"""Loads the plain data in a pickle that nobody vouches for: dicts, lists, strings, numbers and None.

Every opcode is checked before any is carried out, so nothing is imported or called. A pattern does that, since
`pickletools` takes ten times as long.
"""

import pickle
import re

_SHORT_STRINGS = b"|".join(re.escape(bytes([length])) + rb"\0\0\0.{%d}" % length for length in range(48))
_PLAIN_OPCODES = re.compile(
    rb"(?:[hqK]."  # a memo's entry, a small integer
    rb"|[(\]}aesuN\x88\x89\x94]"  # lists, dicts, None, booleans
    rb"|[jr]..[\0-\x1f]\0"  # The unpickler allocates a memo that is as long as its largest index.
    rb"|J.{4}|M..|G.{8}|\x8a(?:\x04.{4}|\x05.{5}|\x06.{6}|\x07.{7}|\x08.{8}|\x09.{9})"  # numbers
    rb"|X(?:" + _SHORT_STRINGS + rb")|\x80[\x02-\x05]|\x95.{4}\0{4}){0,1000}",
    re.DOTALL,
)
_LENGTH_BYTES = {pickle.BINUNICODE: 4, pickle.SHORT_BINUNICODE: 1}
# Hashing a deeply nested tuple crashes Python, so none is built. A pair becomes its first item.
_IN_PLACE_OF_TUPLES = {pickle.EMPTY_TUPLE: pickle.EMPTY_LIST, pickle.TUPLE: pickle.LIST, pickle.TUPLE2: pickle.POP}


def _checked(data: bytes) -> bytearray:
    """Returns the pickle with no tuples. Raises `ValueError` unless all of its opcodes build plain data."""
    checked, at = bytearray(data), 0
    while at < len(data):
        run = _PLAIN_OPCODES.match(data, at)
        start, at = at, run.end() if run else at
        opcode = data[at : at + 1]
        if opcode == pickle.STOP:
            return checked
        if width := _LENGTH_BYTES.get(opcode):
            at += 1 + width + int.from_bytes(data[at + 1 : at + 1 + width], "little")
        elif opcode in _IN_PLACE_OF_TUPLES:
            checked[at : at + 1] = _IN_PLACE_OF_TUPLES[opcode]
            at += 1
        elif at == start:
            if len(data) - at < 64 and not data.endswith(pickle.STOP):
                break
            raise ValueError(f"the pickle holds more than plain data (opcode 0x{data[at]:02x} at byte {at})")
    raise ValueError("the pickle is cut off")


def load_plain(data: bytes) -> object:
    """Returns the data in a pickle, with lists for tuples and the first item for a pair. Raises `ValueError`."""
    checked = _checked(data)
    try:
        return pickle.loads(checked)
    except (pickle.UnpicklingError, EOFError, TypeError, AttributeError, IndexError, OverflowError, UnicodeError):
        raise ValueError("the pickle is damaged") from None
