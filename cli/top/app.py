"""The keys of `top`, and how answers reach its screens."""

import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import ClassVar

from rich.console import RenderableType
from textual.app import App
from textual.binding import Binding, BindingType
from textual.message import Message
from textual.screen import Screen

from stallwatch.cli.top import pages
from stallwatch.cli.top.cursor import Moment, Position
from stallwatch.cli.top.feeds import Feed
from stallwatch.cli.top.flame import FlameScreen
from stallwatch.cli.top.pages import PANELS
from stallwatch.cli.top.panels import panel_lines
from stallwatch.cli.top.screens import CSS, AskTime, Live, Overview, Page, clipped
from stallwatch.cli.top.state import State
from stallwatch.errors import reason
from stallwatch.schema.verdicts import Answer, unix_time

MAX_WAITING_MOVES = 8

Move = Callable[[Moment | float], Position | None]
"""From where `top` is to where it goes; None is the present."""


class News(Message):
    """From the feed's thread: an answer, or why there is none."""

    def __init__(self, news: Answer | str) -> None:
        super().__init__()
        self.news = news


class Moved(Message):
    """From the thread that travels: where it came to, or why it could not."""

    def __init__(self, result: Position | str | None) -> None:
        super().__init__()
        self.result = result


class Top(App[None]):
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
        self._feed, self._state = feed, State(feed.origin)
        self._moves: SimpleQueue[tuple[Move, float]] = SimpleQueue()
        self._state.go_to(feed.start)

    def get_default_screen(self) -> Overview:
        return Overview(self._state)

    def on_mount(self) -> None:
        def post(news: Answer | str) -> None:
            self.post_message(News(news))

        threading.Thread(target=self._feed.run, args=(post, post), name="feed", daemon=True).start()
        threading.Thread(target=self._travel, name="travel", daemon=True).start()
        self.set_interval(1.0, self._play)

    def on_news(self, message: News) -> None:
        if isinstance(message.news, str):
            self._state.trouble = message.news
        else:
            self._state.add(message.news)
        self._show()

    def on_moved(self, message: Moved) -> None:
        state, result = self._state, message.result
        if isinstance(result, str):
            state.remark, state.playing = result, False
            self.set_timer(5.0, lambda: setattr(state, "remark", "") if state.remark is result else None)
        else:
            state.go_to(result)
            state.playing = state.playing and bool(result and not result.is_last)
            if isinstance(self.screen, FlameScreen) and not state.playing:
                self.screen.action_load()
        self._show()

    def _show(self) -> None:
        if isinstance(self.screen, Live) and self.screen.is_mounted:
            self.screen.show()

    def _travel(self) -> None:
        """Each move starts where the one before it ended, however fast the keys come."""
        here = self._feed.start
        while True:
            move, shown = self._moves.get()
            try:
                here = move(here.moment if here else shown)
                self.post_message(Moved(here))
            except Exception as error:  # or the keys would do nothing from now on
                self.post_message(Moved(reason(error)))

    def _move(self, move: Move) -> None:
        answer = self._state.answer
        if answer and self._moves.qsize() < MAX_WAITING_MOVES:
            self._moves.put((move, unix_time(answer.time) + 0.5))

    def _play(self) -> None:
        if self._state.playing and self._moves.empty():
            self._move(lambda here: self._feed.travel.step(here, 1))

    def action_pause(self) -> None:
        """On a daemon, it goes back to the present. A recording plays."""
        if self._feed.start:
            self._state.playing, self._state.remark = not self._state.playing, ""
            self._show()
        else:
            self._move(lambda here: None if isinstance(here, Moment) else self._feed.travel.step(here, 0))

    def action_step(self, ticks: int) -> None:
        self._state.playing = False
        self._move(lambda here: self._feed.travel.step(here, ticks))

    def action_verdict(self, direction: int) -> None:
        self._state.playing = False
        self._move(lambda here: self._feed.travel.to_verdict(here, direction))

    def action_end(self, direction: int) -> None:
        self._move(lambda _: self._feed.travel.to_end(direction) if self._feed.start or direction < 0 else None)

    def action_ask_time(self) -> None:
        def go(text: str | None) -> None:
            if text and text.strip():
                self._move(lambda _: self._feed.travel.to_time(text))

        self._state.playing = False
        self.push_screen(AskTime(), go)

    def action_overview(self) -> None:
        if len(self.screen_stack) > 1:
            self.pop_screen()

    def action_keys(self) -> None:
        self._open(Page(self._state, lambda _: pages.help_page()))

    def action_coverage(self) -> None:
        self._open(Page(self._state, lambda _: pages.coverage_page(self._state.answer) if self._state.answer else ""))

    def action_flame(self) -> None:
        feed, state = self._feed, self._state
        self._open(FlameScreen(lambda: feed.travel.flame(stop.moment) if (stop := state.stop) else (feed.flame(), "")))

    def action_panel(self, index: int) -> None:
        def page(width: int) -> RenderableType:
            view = self._state.view(width, whole=True)
            return clipped(panel_lines(PANELS[index], view), width) if view else ""

        self._open(Page(self._state, page))

    def _open(self, screen: Screen[None]) -> None:
        self.action_overview()
        self.push_screen(screen)
