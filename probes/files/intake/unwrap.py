"""Finds the wrappers of a file, and removes them from the outside in, so that readers see a program's own lines."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from statistics import median

from stallwatch.probes.files.intake.cut_messages import CutMessages
from stallwatch.probes.files.intake.headings import Headings
from stallwatch.probes.files.intake.lines import Lines, Wrapper
from stallwatch.probes.files.intake.prefixes import Example, Prefix, find_prefix, has_log_header
from stallwatch.probes.files.intake.records import RECORD_START, find_records
from stallwatch.probes.files.intake.spacing import is_double_spaced, single_spaced
from stallwatch.probes.files.intake.terminal import CONTROL, may_have_controls, without_controls, without_padding
from stallwatch.probes.files.intake.wrapping import Wrapping, find_wrapping
from stallwatch.probes.files.reader import HEAD_CHARS, MAX_LINE_CHARS, Reader

MAX_WRAPPERS = 16
_NEAR_CHARS, _NEAR_ROWS = 4096, 20


def _only_adds_text(wrapper: Wrapper) -> bool:
    return wrapper is without_controls or (isinstance(wrapper, Prefix) and not wrapper.splits_lines)


def _mostly_true(answers: Iterable[object]) -> bool:
    return median(map(bool, answers)) > 0.5


def _is_hidden_by_controls(prefix: Prefix, lines: Lines) -> bool:
    """Returns whether some lines have the prefix only once their colours are removed, as after `grep --color`."""
    as_given, cleaned = (sum(map(bool, map(prefix.regex.match, one.rows))) for one in (lines, without_controls(lines)))
    return cleaned > as_given


def _example(text: str, offset: int) -> Example:
    """Returns the line at this offset, with the lines near it."""
    begin = text.rfind("\n", 0, offset) + 1
    line, *after = text[begin : begin + _NEAR_CHARS + MAX_LINE_CHARS].split("\n")
    before = text[max(0, begin - _NEAR_CHARS) : begin].split("\n")[begin > _NEAR_CHARS :]
    before, after = ([row for row in rows if row.strip()] for rows in (before, after))
    return Example(line, offset - begin, before[-_NEAR_ROWS:], after[:_NEAR_ROWS])


class Unwrapper:
    """Cleans the pieces of one file, in their order. A wrapper found in one piece is removed from all that follow."""

    def __init__(self, readers: Sequence[type[Reader]]) -> None:
        self._readers = readers
        self._output_starts = [kind.start for kind in readers if kind.start and kind.start_begins_line]
        self._marks = {mark for kind in readers if kind.needs_line_starts for mark in kind.marks}
        self._message_starts = [kind.start for kind in readers if kind.start and kind.messages]
        self.cut_messages = CutMessages(tuple(one for kind in readers for one in kind.messages), self._begins_message)
        self._wrappers: list[Wrapper] = []
        self._headings: Headings | None = None
        self._is_first, self._needs_line_starts = True, False

    @property
    def wrapping(self) -> Wrapping | None:
        return next((wrapper for wrapper in self._wrappers if isinstance(wrapper, Wrapping)), None)

    @property
    def may_keep_prefixes(self) -> bool:
        """Whether the next piece can be read with its prefixes, if it has no marks."""
        return not (self._is_first or self._headings) and all(map(_only_adds_text, self._wrappers))

    def unwrap(self, lines: Lines, *, is_wanted: bool = True) -> Lines:
        """Cleans the next piece. One with no marks keeps its prefixes, unless it `is_wanted` by a reader under way."""
        if not is_wanted and self.may_keep_prefixes:
            bare = without_controls(lines) if may_have_controls(lines) else lines
            if bare.words.isdisjoint(self._marks):
                return bare
        for wrapper in self._wrappers:
            lines = wrapper(lines)
        while len(self._wrappers) < MAX_WRAPPERS and (found := self._outermost(lines)):
            self._wrappers.append(found)
            lines = found(lines)
        lines = without_padding(lines)
        if self._is_first and self._message_starts:
            lines = self.cut_messages(lines)
        if self._is_first and Headings.are_in(lines):
            self._headings = Headings()
        # A job's log can be very long. Its prefixes were removed only to see what lies under them.
        if not self._needs_line_starts and all(map(_only_adds_text, self._wrappers)):
            self._wrappers = [without_controls] if without_controls in self._wrappers else []
        self._is_first = False
        if not self._headings:
            return lines
        headed = self._headings.remove(replace(lines, labels=()))
        return replace(headed, labels=(*headed.labels, *lines.labels))

    def _outermost(self, lines: Lines) -> Wrapper | None:
        """Returns the outermost wrapper that is still on the lines, if any."""
        if lines.has_syslog_headers:
            return None
        if self._is_first and is_double_spaced(lines):
            return single_spaced
        examples = list(self._examples(lines))
        has_controls = may_have_controls(lines) and without_controls(lines) is not lines
        prefix = find_prefix([one for one in examples if not (has_controls and CONTROL.search(one.line, 0, one.start))])
        if prefix and has_controls and _is_hidden_by_controls(prefix, lines):
            prefix = None
        if self._is_first and not self.wrapping:
            if 2 * lines.text.count("  \n") > len(lines.numbers):
                return without_padding
            if wrapping := find_wrapping(lines, self._begins_message):
                if self._message_starts:
                    wrapping.lacks_blank = self.cut_messages.lacks_blank
                # What was done after the wrapping was done to the rests of lines too.
                if prefix and _mostly_true(map(prefix.regex.match, wrapping.rests)):
                    return prefix
                return (
                    without_controls if has_controls and _mostly_true(map(CONTROL.match, wrapping.rests)) else wrapping
                )
        head = lines.text[:HEAD_CHARS].split("\n") if self._is_first else []
        records = find_records(head, [example.line for example in examples])
        return records or prefix or (without_controls if has_controls else None)

    def _begins_line(self, row: str) -> bool:
        line = f"{row}\n"
        return has_log_header(row) or any(start.match(line) for start in self._output_starts)

    def _begins_message(self, row: str) -> bool:
        return any(start.match(row) for start in self._message_starts) or self._begins_line(row)

    def _examples(self, lines: Lines) -> Iterator[Example]:
        """Yields the first line that each reader knows, after the first record of a structured log."""
        text = lines.text
        if self._is_first and (record := RECORD_START.search(text, 0, _NEAR_CHARS)):
            yield _example(text, record.start())
        for kind in self._readers:
            if kind.start is None or not (kind.needs_line_starts or self._is_first):
                continue
            marks = [text.find(mark) for mark in kind.marks if mark in lines.words]
            if marks or (self._is_first and (kind.shape or not kind.marks)):
                near = text.rfind("\n", 0, max(0, min(marks, default=0) - _NEAR_CHARS)) + 1
                if match := kind.start.search(text, near, near + HEAD_CHARS):
                    self._needs_line_starts |= kind.needs_line_starts
                    yield _example(text, match.start())._replace(may_be_torn=not kind.needs_line_starts)
