"""What `top` shows: the present, or a moment of the past."""

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from stallwatch.cli.top.cursor import Position
from stallwatch.cli.top.history import History
from stallwatch.cli.top.panels import View
from stallwatch.schema.verdicts import Answer, unix_time
from stallwatch.text import printable
from stallwatch.util.times import local_time, time_text, zone_name


class State:
    def __init__(self, origin: str) -> None:
        self.origin = origin
        self.trouble: str | None = None
        self.remark = ""
        self.playing = False
        self.stop: Position | None = None
        self._present: Answer | None = None
        self._history, self._then = History(), History()

    @property
    def answer(self) -> Answer | None:
        return self.stop.moment.answer if self.stop else self._present

    def add(self, answer: Answer) -> None:
        self._present, self.trouble = answer, None
        self._history.add(answer.signals)

    def go_to(self, stop: Position | None) -> None:
        """None is the present."""
        self.stop, self.remark = stop, stop.remark if stop else ""
        self._then = History(answer.signals for answer in (stop.trail if stop else ()))

    def view(self, width: int, *, whole: bool = False) -> View | None:
        return (
            View(self.answer.signals, self._then if self.stop else self._history, width, whole) if self.answer else None
        )

    def header(self, width: int) -> Text:
        answer, stop = self.answer, self.stop
        moment = unix_time(answer.time) if answer else 0.0
        clock = f" {local_time(moment, '%H:%M:%S')} {zone_name(moment)} " if answer else ""
        if self.trouble and not stop:
            text = f" RECONNECTING; last answer{clock or ' none '}- {printable(self.trouble)}"
            return Text(set_cell_size(text, width), "bold white on red")
        mode = (" PLAYING " if self.playing else " PAUSED ") if stop else ""
        clock = f" {time_text(moment)} " if stop else clock
        remark = self.remark or "only this minute's digest is kept" * bool(stop and stop.moment.coarse)
        remark = remark or "over its CPU budget, so with less detail; see status" * bool(answer and answer.shedding)
        left = printable(f" {remark}" if remark else f" stallwatch  {answer.host if answer else ''}  {self.origin}")
        clock = "" if remark and cell_len(left + mode + clock) > width and self.remark else clock
        line = Text(set_cell_size(left, max(0, width - len(mode + clock))))
        line.stylize("bold yellow" if remark else "bold", 0, None if remark else 11)
        return Text.assemble(line, (mode, "bold #101010 on #e8c24f"), clock)
