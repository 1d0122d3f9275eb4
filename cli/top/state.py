"""Holds what `top` shows: the present, or a tick of the past."""

from rich.cells import cell_len, set_cell_size
from rich.text import Text

from stallwatch.cli.top.cells import fitted
from stallwatch.cli.top.cursor import Position
from stallwatch.cli.top.panels.panel import PanelData
from stallwatch.cli.top.sparklines import Sparklines
from stallwatch.schema.verdicts import Answer, unix_time
from stallwatch.text import printable
from stallwatch.util.times import local_time, time_text, zone_name


class TopState:
    """Keeps the latest answer and the position in the history, and gives the screens whichever is to be shown."""

    def __init__(self, origin: str, *, is_recording: bool = False) -> None:
        self.origin, self.is_recording = origin, is_recording
        self.connection_error: str | None = None
        self.notice = ""
        self.playing = False
        self.position: Position | None = None
        self._names: dict[str, str] = {}
        self._present: Answer | None = None
        self._present_sparklines, self._past_sparklines = Sparklines(), Sparklines()

    @property
    def answer(self) -> Answer | None:
        return self.position.tick.answer if self.position else self._present

    def add(self, answer: Answer) -> None:
        self._present, self.connection_error = answer, None
        self._present_sparklines.add(answer.signals)
        self._learn_names(answer)

    def _learn_names(self, answer: Answer) -> None:
        """Notes the names of an answer's jobs, and keeps those of ended ones for as long as a verdict is about them."""
        judged = {verdict.job for verdict in answer.verdicts}
        self._names = {job: name for job, name in self._names.items() if job in judged}
        self._names |= {job.id: job.name for job in answer.signals.jobs or () if job.id not in self._names}

    def go_to(self, position: Position | None) -> None:
        """Shows this position from now on, or the present if it is None."""
        self.position, self.notice = position, position.notice if position else ""
        self._past_sparklines = Sparklines(answer.signals for answer in (position.recent if position else ()))
        for answer in position.recent if position else ():
            self._learn_names(answer)

    def panel_data(self, width: int, *, full_screen: bool = False) -> PanelData | None:
        sparklines = self._past_sparklines if self.position else self._present_sparklines
        answer = self.answer
        if not answer:
            return None
        return PanelData(answer.signals, sparklines, width, full_screen, answer.verdicts, past_names=self._names)

    def header(self, width: int) -> Text:
        """Returns the top bar: the host and the feed or else a notice, then whether it is paused, and the time."""
        answer, position = self.answer, self.position
        shown_time = unix_time(answer.time) if answer else 0.0
        clock = f" {local_time(shown_time, '%H:%M:%S')} {zone_name(shown_time)} " if answer else ""
        if self.connection_error and not position:
            text = f" RECONNECTING; last answer{clock or ' none '}- {printable(self.connection_error)}"
            return Text(set_cell_size(text, width), "bold white on red")
        mode = (" PLAYING " if self.playing else " PAUSED ") if position else ""
        clock = f" {time_text(shown_time)} " if position else clock
        notice = self.notice or ("only this minute's digest is kept" if position and position.tick.is_digest else "")
        if not notice and answer and answer.shedding:
            notice = "over its CPU budget, so with less detail; see status"
        left = printable(f" {notice}" if notice else f" stallwatch  {answer.host if answer else ''}  {self.origin}")
        clock = "" if self.notice and cell_len(left + mode + clock) > width else clock
        line = fitted(Text(left), width - len(mode + clock))
        line.stylize("bold yellow" if notice else "bold", 0, None if notice else 11)
        return Text.assemble(line, (mode, "bold #101010 on #e8c24f"), clock)
