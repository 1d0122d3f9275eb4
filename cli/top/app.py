"""Binds the keys of `top`, and passes the answers of the feed and of the history cursor to its screens."""

import threading
from collections.abc import Callable
from functools import partial
from queue import SimpleQueue
from typing import ClassVar

from rich.console import RenderableType
from textual.app import App
from textual.binding import Binding, BindingType
from textual.screen import Screen

from stallwatch.cli.top import pages
from stallwatch.cli.top.cursor import PastTick, Position
from stallwatch.cli.top.feeds import Feed
from stallwatch.cli.top.flame import FlameScreen
from stallwatch.cli.top.pages import PANELS
from stallwatch.cli.top.panels.panel import page_lines
from stallwatch.cli.top.screens import CSS, FeedScreen, OverviewScreen, PageScreen, TimePrompt, clipped
from stallwatch.cli.top.state import TopState
from stallwatch.errors import reason
from stallwatch.schema.verdicts import Answer, unix_time
from stallwatch.util.profiles import Folded

MAX_WAITING_MOVES = 8

Move = Callable[[PastTick | float], Position | None]
"""Takes the tick or the time that is shown, and returns the position to show next. None means the present."""


class TopApp(App[None]):
    """Runs `top`. The feed and the history cursor both block, so each has a thread that reports by `call_later`."""

    CSS = CSS
    ENABLE_COMMAND_PALETTE = False
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("q", "quit"),
        Binding("ctrl+c", "quit", priority=True),
        Binding("escape", "overview", priority=True),
        Binding("question_mark", "keys"),
        Binding("u", "coverage"),
        Binding("f", "flame"),
        *(Binding(panel.key, f"panel({index})") for index, panel in enumerate(PANELS)),
        Binding("space", "pause"),
        Binding("left", "step(-1)"),
        Binding("right", "step(1)"),
        Binding("less_than_sign,shift+left", "step(-60)"),
        Binding("greater_than_sign,shift+right", "step(60)"),
        Binding("left_square_bracket", "verdict(-1)"),
        Binding("right_square_bracket", "verdict(1)"),
        Binding("colon", "ask_time"),
        Binding("b", "end(-1)"),
        Binding("l", "end(1)"),
    ]

    def __init__(self, feed: Feed) -> None:
        super().__init__()
        self._feed, self._state = feed, TopState(feed.origin, is_recording=bool(feed.start))
        self._moves: SimpleQueue[tuple[Move, float]] = SimpleQueue()
        self._state.go_to(feed.start)

    def get_default_screen(self) -> OverviewScreen:
        return OverviewScreen(self._state)

    def on_mount(self) -> None:
        callbacks = partial(self.call_later, self._show_answer), partial(self.call_later, self._show_lost_connection)
        threading.Thread(target=self._feed.run, args=callbacks, name="feed", daemon=True).start()
        threading.Thread(target=self._run_moves, name="cursor", daemon=True).start()
        self.set_interval(1.0, self._play)

    def _show_answer(self, answer: Answer) -> None:
        self._state.add(answer)
        self._show()

    def _show_lost_connection(self, why: str) -> None:
        self._state.connection_error = why
        self._show()

    def _show_position(self, position: Position | None) -> None:
        state = self._state
        state.go_to(position)
        state.playing = state.playing and bool(position and not position.is_last)
        if isinstance(self.screen, FlameScreen) and not state.playing:
            self.screen.action_load()
        self._show()

    def _show_failed_move(self, why: str) -> None:
        state = self._state
        state.notice, state.playing = why, False
        self.set_timer(5.0, lambda: setattr(state, "notice", "") if state.notice is why else None)
        self._show()

    def _show(self) -> None:
        if isinstance(self.screen, FeedScreen) and self.screen.is_mounted:
            self.screen.show()

    def _run_moves(self) -> None:
        """Runs the queued moves in order, so that each starts where the last one ended, however fast keys come."""
        here = self._feed.start
        while True:
            move, shown = self._moves.get()
            try:
                here = move(here.tick if here else shown)
                self.call_later(self._show_position, here)
            except Exception as error:  # if this thread died, the keys would do nothing from now on
                self.call_later(self._show_failed_move, reason(error))

    def _queue_move(self, move: Move) -> None:
        answer = self._state.answer
        if answer and self._moves.qsize() < MAX_WAITING_MOVES:
            self._moves.put((move, unix_time(answer.time) + 0.5))

    def _play(self) -> None:
        """Steps one tick forward while a recording is playing."""
        if self._state.playing and self._moves.empty():
            self._queue_move(lambda here: self._feed.cursor.step(here, 1))

    def action_pause(self) -> None:
        """Plays or pauses a recording. On a daemon, it freezes the present, or returns to it from the past."""
        if self._feed.start:
            self._state.playing, self._state.notice = not self._state.playing, ""
            self._show()
        else:
            self._queue_move(lambda here: None if isinstance(here, PastTick) else self._feed.cursor.step(here, 0))

    def action_step(self, ticks: int) -> None:
        self._state.playing = False
        self._queue_move(lambda here: self._feed.cursor.step(here, ticks))

    def action_verdict(self, direction: int) -> None:
        self._state.playing = False
        self._queue_move(lambda here: self._feed.cursor.to_verdict(here, direction))

    def action_end(self, direction: int) -> None:
        """Goes to the start of the history, or to its end, which on a daemon is the present."""
        self._queue_move(lambda _: self._feed.cursor.to_end(direction) if self._feed.start or direction < 0 else None)

    def action_ask_time(self) -> None:
        def go(text: str | None) -> None:
            if text and text.strip():
                self._queue_move(lambda _: self._feed.cursor.to_time(text))

        self._state.playing = False
        self.push_screen(TimePrompt(), go)

    def action_overview(self) -> None:
        if len(self.screen_stack) > 1:
            self.pop_screen()

    def action_keys(self) -> None:
        self._open(PageScreen(self._state, lambda _: pages.help_page()))

    def action_coverage(self) -> None:
        self._open(
            PageScreen(self._state, lambda _: pages.coverage_page(self._state.answer) if self._state.answer else "")
        )

    def action_flame(self) -> None:
        def read() -> tuple[Folded, str]:
            position = self._state.position
            return self._feed.cursor.flame(position.tick) if position else (self._feed.flame(), "")

        self._open(FlameScreen(read))

    def action_panel(self, index: int) -> None:
        def page(width: int) -> RenderableType:
            data = self._state.panel_data(width, full_screen=True)
            return clipped(page_lines(PANELS[index], data), width) if data else ""

        self._open(PageScreen(self._state, page))

    def _open(self, screen: Screen[None]) -> None:
        self.action_overview()
        self.push_screen(screen)
