"""Lays out the screens of `top`: the overview, the full-screen pages and the prompt for a time."""

from collections.abc import Callable

from rich.console import RenderableType
from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Horizontal, VerticalScroll
from textual.screen import ModalScreen, Screen
from textual.widget import Widget
from textual.widgets import Input, OptionList, Static
from textual.widgets.option_list import Option

from stallwatch.cli.render import headline
from stallwatch.cli.top import device_panels, pages, panels, server_panel, step_panel
from stallwatch.cli.top.panels import Panel, panel_lines
from stallwatch.cli.top.state import TopState
from stallwatch.schema.verdicts import Answer, Verdict
from stallwatch.text import count

CSS = """
Screen { overflow: hidden; }
.bar { height: 1; background: #1f3a5f; text-wrap: nowrap; text-overflow: ellipsis; }
.keys { dock: bottom; background: #2b3440; }
#verdicts, #verdicts:focus { height: auto; max-height: 28%; border: none; padding: 0; background: transparent;
    background-tint: transparent; scrollbar-size-vertical: 1; scrollbar-gutter: stable; }
#verdicts > .option-list--option-highlighted { background: #333c4a; color: $foreground; text-style: none; }
Horizontal, PanelWidget { height: 4fr; }
Horizontal.short { height: 3fr; }
Horizontal > PanelWidget { width: 1fr; height: 100%; }
Horizontal > PanelWidget:first-child { margin-right: 1; }
VerticalScroll { scrollbar-size-vertical: 1; scrollbar-gutter: stable; }
#servers, #steps, #gpus { display: none; }
TimePrompt { background: transparent; }
TimePrompt Input, TimePrompt Input:focus { dock: bottom; height: 1; border: none; background: #1f3a5f; }
#flame { height: 1fr; }
"""
KEYS = " Enter evidence  f flame  Space pause  ←→ step  [] verdict  ? keys  q quit"


def clipped(lines: list[Text], width: int) -> Text:
    for line in lines:
        line.truncate(width, overflow="ellipsis")
    return Text("\n", no_wrap=True).join(lines)


class PanelWidget(Widget):
    """Draws one `Panel` in the room that the overview gives it."""

    def __init__(self, state: TopState, panel: Panel, name: str | None = None) -> None:
        super().__init__(id=name)
        self._state, self._panel = state, panel

    def render(self) -> Text:
        data = self._state.panel_data(self.size.width)
        return clipped(panel_lines(self._panel, data, self.size.height), data.width) if data else Text()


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
        yield Static(" ↑↓ scroll   Esc back   ? keys   q quit", classes="bar keys")

    def show(self) -> None:
        super().show()
        self.query_one("#page", Static).update(self._content(self.size.width - 1))


class OverviewScreen(FeedScreen):
    """Shows the list of verdicts above all the panels. It is the first screen."""

    def __init__(self, state: TopState) -> None:
        super().__init__(state)
        self._listed: tuple[Verdict, ...] = ()
        self._coverage = Text()

    def compose(self) -> ComposeResult:
        state = self.state
        yield Static(id="origin", classes="bar")
        yield OptionList(id="verdicts")
        yield Static(id="coverage")
        yield PanelWidget(state, server_panel.SERVERS, "servers")
        yield PanelWidget(state, step_panel.STEPS, "steps")
        yield PanelWidget(state, panels.JOBS)
        yield PanelWidget(state, device_panels.GPUS, "gpus")
        yield Horizontal(PanelWidget(state, panels.KERNEL), PanelWidget(state, panels.CPUS))
        yield PanelWidget(state, panels.DISKS)
        yield Horizontal(PanelWidget(state, panels.NUMA), PanelWidget(state, panels.FABRIC), classes="short")
        yield Static(Text(KEYS), classes="bar keys")

    def show(self) -> None:
        super().show()
        answer = self.state.answer
        self._list_verdicts(answer.verdicts if answer else ())
        coverage = self._coverage_text(answer) if answer else Text(" Starting the probes...", "italic")
        if coverage != self._coverage:
            self._coverage = coverage
            self.query_one("#coverage", Static).update(coverage)
        self._fit_servers(answer)
        self._fit_steps(answer)
        self._fit_gpus(answer)
        for panel in self.query(PanelWidget):
            panel.refresh()

    def _fit_servers(self, answer: Answer | None) -> None:
        """Sizes the panel of servers, and hides it where no job is one."""
        rows = sum(job.is_server for job in answer.signals.jobs or ()) if answer else 0
        self._fit("#servers", bool(rows), min(1 + rows, max(2, self.size.height // 6)))

    def _fit_steps(self, answer: Answer | None) -> None:
        """Sizes the panel of steps, and hides it where no job's steps are known."""
        rows = sum(bool(job.steps) for job in answer.signals.jobs or ()) if answer else 0
        self._fit("#steps", bool(rows), min(1 + rows, max(2, self.size.height // 8)))

    def _fit_gpus(self, answer: Answer | None) -> None:
        """Sizes the GPU panel, and hides it where the node has no accelerators."""
        gpus = answer.signals.gpus if answer else None
        known = gpus is not None or bool(answer and any(one.role == "gpu" for one in answer.signals.pci or ()))
        self._fit("#gpus", known, min(1 + max(1, len(gpus or ())), max(2, self.size.height // 5)))

    def _fit(self, selector: str, shown: bool, height: int) -> None:
        panel = self.query_one(selector)
        if (panel.display, panel.size.height if shown else height) != (shown, height):
            panel.display, panel.styles.height = shown, height

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        verdict = self._listed[event.option_index]

        def page(_: int) -> RenderableType:
            nonlocal verdict
            shown = self.state.answer.verdicts if self.state.answer else ()
            now = next((one for one in shown if one.id == verdict.id), None)
            verdict = now or verdict
            return pages.verdict_page(verdict, gone=now is None)

        self.app.push_screen(PageScreen(self.state, page))

    def _coverage_text(self, answer: Answer) -> Text:
        verdicts = f"{len(answer.verdicts)} verdicts, " if len(answer.verdicts) > 1 else ""
        ruled_out = count(len(answer.ruled_out), "case")
        counts = f" {verdicts}{ruled_out} ruled out, {len(answer.not_applicable)} not applicable, "
        text = Text.assemble(
            (counts, "dim"), (f"{len(answer.unjudged)} unchecked (u)", "yellow" if answer.unjudged else "dim")
        )
        if any(verdict.alarming for verdict in answer.verdicts):
            return text
        healthy = answer.ruled_out and not self.state.connection_error
        return Text.assemble((f" {headline(answer)}\n", "bold green" if healthy else "bold"), text)

    def _list_verdicts(self, verdicts: tuple[Verdict, ...]) -> None:
        """Rebuilds the list if its rows have changed, and keeps the same verdict selected."""
        options = self.query_one(OptionList)
        options.display = bool(verdicts)
        before, self._listed = self._listed, verdicts
        if list(map(pages.row_key, verdicts)) != list(map(pages.row_key, before)):
            selected = before[options.highlighted].id if options.highlighted and before else None
            options.set_options(Option(pages.verdict_row(verdict)) for verdict in verdicts)
            options.highlighted = next((i for i, v in enumerate(verdicts) if v.id == selected), 0 if verdicts else None)
            options.focus()


class TimePrompt(ModalScreen[str]):
    """Asks for a time to go to."""

    def compose(self) -> ComposeResult:
        yield Input(placeholder="Go to a time, such as 01:47, 10m or yesterday 23:00. Enter goes, Esc stays.")

    def on_input_submitted(self, event: Input.Submitted) -> None:
        self.dismiss(event.value)
