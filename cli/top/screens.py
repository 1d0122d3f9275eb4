"""Lays out the screens of `top`: the overview, the full-screen pages and the prompt for a time."""

from collections.abc import Callable, Sequence
from typing import ClassVar

from rich.console import RenderableType
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.screen import ModalScreen, Screen
from textual.widgets import Input, Static

from stallwatch.cli.top import pages
from stallwatch.cli.top.colours import KEY
from stallwatch.cli.top.overview import overview_lines
from stallwatch.cli.top.state import TopState
from stallwatch.cli.top.verdict_list import listed_verdicts
from stallwatch.schema.verdicts import Verdict

CSS = """
Screen { overflow: hidden; }
.bar { height: 1; background: #1f3a5f; text-wrap: nowrap; text-overflow: ellipsis; }
.keys { dock: bottom; background: #2b3440; }
#overview, #flame { height: 1fr; text-wrap: nowrap; }
VerticalScroll { scrollbar-size-vertical: 1; scrollbar-gutter: stable; }
TimePrompt { background: transparent; }
TimePrompt Input, TimePrompt Input:focus { dock: bottom; height: 1; border: none; background: #1f3a5f; }
"""
# The top bar and the bar of keys.
BAR_LINES = 2
LAST_KEYS = (("?", "help"), ("q", "quit"))


def key_bar(keys: Sequence[tuple[str, str]], width: int) -> Text:
    """Returns as many of these keys as fit, each with what it does, and then those for help and to quit."""
    entries = [Text.assemble(" ", (key, KEY), f" {does} ") for key, does in (*keys, *LAST_KEYS)]
    while len(entries) > len(LAST_KEYS) and sum(map(len, entries)) > width:
        del entries[-len(LAST_KEYS) - 1]
    return Text().join(entries)


def clipped(lines: list[Text], width: int) -> Text:
    for line in lines:
        line.truncate(width, overflow="ellipsis")
    return Text("\n", no_wrap=True).join(lines)


class FeedScreen(Screen[None]):
    """Shows what follows the feed; the other screens derive from it. Its top bar tells where the answers come from."""

    def __init__(self, state: TopState) -> None:
        super().__init__()
        self.state = state

    def show(self) -> None:
        self.query_one("#origin", Static).update(self.state.header(self.size.width), layout=False)

    def on_resize(self) -> None:
        self.show()

    def on_screen_resume(self) -> None:
        self.call_after_refresh(self.show)


class PageScreen(FeedScreen):
    """Shows one scrolling page, such as a verdict, a panel in full or the help."""

    def __init__(self, state: TopState, content: Callable[[int], RenderableType]) -> None:
        """Takes `content`, which is called with the width whenever the page is redrawn."""
        super().__init__(state)
        self._content = content

    def compose(self) -> ComposeResult:
        yield Static(id="origin", classes="bar")
        yield VerticalScroll(Static(id="page"))
        yield Static(key_bar([("↑↓", "scroll"), ("Esc", "back")], 80), classes="bar keys")

    def show(self) -> None:
        super().show()
        self.query_one("#page", Static).update(self._content(self.size.width - 1))


class OverviewScreen(FeedScreen):
    """Shows the verdicts, the jobs and the node. It is the first screen."""

    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up", "select(-1)"),
        Binding("down", "select(1)"),
        Binding("enter", "open"),
    ]

    def __init__(self, state: TopState) -> None:
        super().__init__(state)
        self._chosen: str | None = None
        """The id of the verdict that the user went to. With none, the selection follows the worst."""

    def compose(self) -> ComposeResult:
        yield Static(id="origin", classes="bar")
        yield Static(Text(" Starting the probes...", "italic"), id="overview")
        yield Static(id="keys", classes="bar keys")

    @property
    def _verdicts(self) -> list[Verdict]:
        return listed_verdicts(self.state.answer) if self.state.answer else []

    @property
    def _selected(self) -> int:
        return next((index for index, verdict in enumerate(self._verdicts) if verdict.id == self._chosen), 0)

    def _keys(self) -> list[tuple[str, str]]:
        state, verdicts = self.state, self._verdicts
        space = "pause" if state.playing or not state.position else "play" if state.is_recording else "go live"
        return [
            *([("↑↓", "choose")] if verdicts[1:] else []),
            *([("Enter", "evidence")] if verdicts else []),
            ("Space", space),
            ("←→", "time"),
            ("f", "flames"),
            ("s", "steps"),
            ("[ ]", "other stalls"),
            (":", "go to a time"),
            ("t", "PCI topology"),
        ]

    def show(self) -> None:
        super().show()
        (width, height), answer = self.size, self.state.answer
        self.query_one("#keys", Static).update(key_bar(self._keys(), width), layout=False)
        if answer and (data := self.state.panel_data(width)):
            is_current = bool(self.state.position) or not self.state.connection_error
            lines = overview_lines(answer, data, max(0, height - BAR_LINES), self._selected, is_current=is_current)
            self.query_one("#overview", Static).update(clipped(lines, width), layout=False)

    def action_select(self, step: int) -> None:
        if verdicts := self._verdicts:
            index = (self._selected + step) % len(verdicts)
            self._chosen = verdicts[index].id if index else None
            self.show()

    def action_open(self) -> None:
        if not self._verdicts:
            return
        verdict = self._verdicts[self._selected]

        def page(_: int) -> RenderableType:
            nonlocal verdict
            now = next((one for one in self._verdicts if one.id == verdict.id), None)
            verdict = now or verdict
            return pages.verdict_page(verdict, gone=now is None)

        self.app.push_screen(PageScreen(self.state, page))


class TimePrompt(ModalScreen[str]):
    """Asks for a time to go to."""

    def compose(self) -> ComposeResult:
        yield Input(placeholder="Go to a time, such as 01:47, 10m or yesterday 23:00. Enter goes, Esc stays.")

    def on_input_submitted(self, event: Input.Submitted) -> None:
        self.dismiss(event.value)
