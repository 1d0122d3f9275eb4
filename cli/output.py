"""Output files: refused before the work if they cannot be written, and never left half written."""

import os
from pathlib import Path

from stallwatch.errors import StallwatchError, reason


def check_writable(path: Path) -> None:
    if path.is_dir():
        raise StallwatchError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise StallwatchError(f"cannot write {path}: there is no folder {path.parent}")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise StallwatchError(f"cannot write {path}: permission denied")


def write_file(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        if path.is_symlink() or (path.exists() and not (path.is_file() and os.access(path.parent, os.W_OK))):
            path.write_text(text, encoding="utf-8")  # such as /dev/stdout
            return
        try:
            draft.write_text(text, encoding="utf-8")
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise StallwatchError(f"cannot write {path}: {reason(error)}") from None
