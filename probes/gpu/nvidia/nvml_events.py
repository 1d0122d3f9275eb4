"""Collects the Xids that NVML delivers as events, which takes no access to the kernel's log. It runs in `child.py`."""

import ctypes
from collections import defaultdict
from typing import Any

XID_EVENT = 0x8
UNKNOWN_ERROR = 999
# One reading takes at most this many events. The rest wait for the next.
MAX_EVENTS = 256


def _address_of(handle: Any) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value


class XidEvents:
    """Owns the NVML event set in which the GPUs are registered for their Xids."""

    def __init__(self, api: Any) -> None:
        self._api = api
        self._set: Any = None
        self._indices: dict[int | None, int] = {}
        self._broken = False

    def watch(self, index: int, handle: Any) -> None:
        """Registers a GPU for its Xids from now on, if it offers them."""
        if self._broken:
            return
        try:
            if self._set is None:
                self._set = self._api.nvmlEventSetCreate()
            self._api.nvmlDeviceRegisterEvents(handle, XID_EVENT, self._set)
        except self._api.NVMLError as error:
            if error.value == UNKNOWN_ERROR:  # it leaves the whole set in an undefined state
                self._broken, self._indices = True, {}
        else:
            self._indices[_address_of(handle)] = index

    def is_watching(self, index: int) -> bool:
        return index in self._indices.values()

    def take(self) -> dict[int, list[int]]:
        """Returns the Xids since the last call by the index of their GPU, without waiting for any."""
        codes = defaultdict(list)
        for _ in range(MAX_EVENTS if self._indices else 0):
            try:
                event = self._api.nvmlEventSetWait_v2(self._set, 0)
            except self._api.NVMLError:  # a timeout means that none is left, and a lost GPU shows in its own reading
                break
            if event.eventType == XID_EVENT and (index := self._indices.get(_address_of(event.device))) is not None:
                codes[index].append(event.eventData)
        return codes
