"""Tells whether a job went on after an error, from the lines that follow it."""

import re
from itertools import islice

from stallwatch.probes.files.jobs.errors import Error
from stallwatch.probes.files.jobs.log_lines import LogLine

# After so many different lines of progress, an error was handled. A dying rank redraws its last one.
STEPS_AFTER = 3
MAX_PENDING = 20_000
# So many rows after a message may be the rest of its line.
MAX_RESTS = 3
_STEP = re.compile(
    r"\b(?:step|iter|iteration|epoch|loss)\b\W{1,12}\d[\d.]*(?:.{0,200}?\| *\d+/\d+ \[)?|\| *\d+/\d+ \[\d",
    re.IGNORECASE,
)
WENT_WELL = (
    *("Application startup complete", "Avg bus bandwidth", "train_runtime", "exits successfully"),
    *("Training complete", "Training finished", "worker group successfully finished", "`Trainer.fit` stopped"),
)
_WENT_WELL = re.compile("|".join(map(re.escape, (*WENT_WELL, "100%|"))))
# A server goes on after an error in one request.
_SERVES = re.compile(r'"POST \S{1,200} HTTP/[\d.]+" [24]0\d|Avg generation throughput: [1-9]|Decode batch')
_GOES_ON = re.compile(
    r"\b(?:(?:re)?trying\b(?! to allocate)|fall(?:ing|s) back|skipping|continuing|reducing batch)", re.IGNORECASE
)
_NCCL_RETRIES = re.compile(r"retrying\(?\d+/\d+\)?after")
# In a bug report, what follows one of these is no longer the log.
_END_OF_PASTE = re.compile(r"```|### [A-Z]|Collecting environment information|PyTorch version: ")
_AFTER_ANY_END = ("wandb: ", "frame #", "[W", "warnings.warn", "Exception raised from", "/", "NCCL INFO")


class Survival:
    """Marks errors as survived, and counts the ordinary lines after each."""

    def __init__(self) -> None:
        self._pending: list[Error] = []
        self._steps: set[str] = set()
        self._last: Error | None = None
        self._message = ""
        """The end of the last error and the rows after it, with no blanks, in case its line was wrapped."""

    @property
    def is_waiting(self) -> bool:
        return bool(self._pending)

    def add(self, error: Error) -> None:
        if not (self._pending and self._pending[-1] is error) and len(self._pending) < MAX_PENDING:
            self._pending.append(error)
        self._last, self._message = error, error.text[-20:].replace(" ", "")
        # A port that keeps flapping must not hide the steps between its messages.
        self._steps = self._steps if error.signed and error.signed[0].outlasts_steps else set()

    def end(self) -> None:
        """Notes that a launcher has reported a failure, so that no later step takes back what came before."""
        self._pending, self._last = [], None

    def take(self, line: LogLine) -> None:
        """Takes a line that is no part of an error."""
        if not self._pending:
            return
        text = line.text.strip()
        if _END_OF_PASTE.match(text):
            self._last = None
        if last := self._last:
            last.lines_after += not (text.startswith(_AFTER_ANY_END) or "NCCL INFO" in text)
            is_next = last.writer == line.writer and last.lines_after <= 2
            last.is_survived |= is_next and last.cause in ("own", "device memory") and bool(_GOES_ON.search(text))
            if not last.is_exception and last.lines_after <= MAX_RESTS and " NCCL " not in text:
                self._message += text.replace(" ", "")
                last.is_survived |= bool(_NCCL_RETRIES.search(self._message))
        if "Init COMPLETE" in text:
            self._note_start(line)
        self._note_progress(text)

    def take_text(self, text: str) -> None:
        """Takes many lines, none of which is part of an error."""
        if self._pending:
            if self._last:
                self._last.lines_after += text.count("\n") - text.count("NCCL INFO")
            self._note_progress(text)

    def _note_start(self, line: LogLine) -> None:
        """Takes the line with which a process tells that its communicator has started, whatever it warned of."""
        writer = line.nccl_writer
        for error in self._pending[-64:]:
            error.is_survived |= error.writer == writer and not error.is_exception

    def _note_progress(self, text: str) -> None:
        self._steps.update(islice((step[0] for step in map(_STEP.search, text.split("\n")) if step), 64))
        if len(self._steps) >= STEPS_AFTER:
            for error in self._pending:
                error.is_survived = True
            self._pending, self._steps, self._last = [], set(), None
        elif _WENT_WELL.search(text) or _SERVES.search(text) or sum("|" not in one for one in self._steps) > 1:
            # These signs are too weak for a job of many ranks, where some may go on for a moment.
            for error in self._pending:
                error.is_survived |= error.writer.rank is None and error.cause in ("own", "device memory", "setup")
