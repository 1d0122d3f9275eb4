"""Tells why the accelerators on a node are waiting.

The names in `__all__` are the whole public Python surface. Every submodule is internal.
"""

import importlib
from typing import TYPE_CHECKING

from stallwatch.errors import DaemonUnreachable, StallwatchError
from stallwatch.version import VERSION as __version__

if TYPE_CHECKING:
    from stallwatch.client import Client
    from stallwatch.schema.status import ProbeStatus, Status
    from stallwatch.schema.verdicts import (
        Answer,
        Break,
        Evidence,
        Input,
        Lost,
        Period,
        Pin,
        Silence,
        Skipped,
        Unchecked,
        Verdict,
    )

__all__ = [
    "Answer",
    "Break",
    "Client",
    "DaemonUnreachable",
    "Evidence",
    "Input",
    "Lost",
    "Period",
    "Pin",
    "ProbeStatus",
    "Silence",
    "Skipped",
    "StallwatchError",
    "Status",
    "Unchecked",
    "Verdict",
    "__version__",
]

_MODULES = {"Client": "client", "ProbeStatus": "schema.status", "Status": "schema.status"}

if not TYPE_CHECKING:
    # Importing any submodule runs this file. `--help` and the daemon's children need none of these types.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"stallwatch.{_MODULES.get(name, 'schema.verdicts')}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
