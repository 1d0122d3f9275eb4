"""Puts one cause into plain words, for a report's first screen and for its card.

Sentences are built from a verdict's fields and its case's phrase. So they can have either tense, whichever version
stored the verdict.
"""

from collections.abc import Sequence
from functools import cached_property

from msgspec.structs import replace

from stallwatch.cli.render import cost_text, is_timeless
from stallwatch.cli.reports.causes import Cause, event_of, loss_of, phrase_of
from stallwatch.cli.reports.quotes import first_sentence, later_sentences, quotation
from stallwatch.cli.reports.remedies import actions
from stallwatch.cli.reports.setting import Setting
from stallwatch.cli.step_text import what_rows
from stallwatch.schema.verdicts import Verdict, unix_time, without_share
from stallwatch.text import count, duration, percent, some_of, step_time
from stallwatch.util.request_text import change_line
from stallwatch.util.stacks import ranks_text
from stallwatch.util.times import local_time, span_text, time_text

MAX_OCCURRENCES = 6
OWNERS = {"job": "the job's owner", "node": "the node's operator", "shared": "whoever runs the network or the storage"}
_LABELS = {"steps": "Steps", "grew": "Slower lines", "server": "Server"}
_REPLICAS = {True: " More replicas would have helped.", False: " More replicas on this node would not have helped."}

Row = tuple[str, str]


def length_text(seconds: float) -> str:
    """Formats a time in up to two units, as in `3 h 24 min`."""
    for unit, size, small_unit, small_size in (("d", 86400, "h", 3600), ("h", 3600, "min", 60), ("min", 60, "s", 1)):
        if seconds >= 2 * size:
            whole, rest = divmod(round(seconds / small_size), size // small_size)
            return f"{whole} {unit} {rest} {small_unit}" if rest else f"{whole} {unit}"
    return duration(seconds)


def _sentence(text: str) -> str:
    return text and f"{text[0].upper()}{text[1:]}."


class Card:
    """Provides the words on one cause."""

    def __init__(self, cause: Cause, setting: Setting) -> None:
        self.cause, self.lead, self._setting = cause, cause.lead, setting
        self.phrase, self.event = phrase_of(cause.lead), event_of(cause.lead)
        self.title, self.owner = _sentence(self.phrase)[:-1], OWNERS[cause.lead.owner]
        self._is_over, self._jobs = cause.lead.state == "closed", cause.jobs
        self._since = min(unix_time(one.since) for one in cause.all_verdicts)
        self._until = max(map(setting.end_of, cause.verdicts))
        self._whole_s = sum(one.lost.seconds for one in cause.all_verdicts if one.lost)
        self._reaches_beyond = self._whole_s - cause.loss.seconds >= max(1.0, 0.02 * self._whole_s)
        """A part of its loss fell outside the report's period."""

    @cached_property
    def _times(self) -> int:
        """Returns how often it came. Verdicts that overlap in time, as on several jobs, are one coming."""
        if self.event == "crash":
            return len(self.cause.verdicts)
        counts, reached = list[int](), 0.0
        for verdict in sorted(self.cause.verdicts, key=lambda one: one.since):
            counts.append(max(verdict.count, counts.pop() if counts and unix_time(verdict.since) <= reached else 0))
            reached = max(reached, self._setting.end_of(verdict))
        return sum(counts)

    @property
    def _length_s(self) -> float:
        """Returns how long it lasted. All of a hang is lost time, so the two figures are not let differ by rounding."""
        length_s = max(0.0, self._until - self._since)
        return self._whole_s if self.event == "hang" and abs(length_s - self._whole_s) <= 2 else length_s

    @property
    def state(self) -> str:
        """Returns a word or two on whether it is over. Files do not tell, and a crash is only a moment."""
        if self.event == "crash" or (self._setting.of_files and not self._is_over):
            return ""
        return "ongoing" if not self._is_over else "over" if self.lead.lost else "no longer seen"

    @property
    def headline(self) -> str:
        """Returns one sentence on what happened."""
        lead, setting, is_over = self.lead, self._setting, self._is_over
        if (setting.of_files and (self.event or not is_over)) or not (is_over or lead.lost or self.event):
            return first_sentence(lead)
        hit = (one.job for one in self.cause.verdicts if one.job and (is_over or (one.lost and not one.until)))
        jobs = list(dict.fromkeys(hit)) or self._jobs
        who = count(len(jobs), "job") if jobs[1:] else setting.job_label(jobs[0]) if jobs else setting.host
        was = ("were" if is_over else "are") if jobs[1:] else ("was" if is_over else "is")
        if self.event == "crash":
            return f"{who} crashed{f' {self._times} times' if self._times > 1 else ''}."
        if self.event == "hang":
            place = f" in {lead.culprit}" if lead.culprit else ""
            if lead.subject.startswith("PID ") and not lead.ranks:
                who = f"{'Workers' if jobs[1:] else 'A worker'} of {who}"
            if self.cause.verdicts[1:] or self._times > 1 or not lead.lost:
                return f"{who} {'hung' if is_over else f'{was} hung'}{place}."
            held = f", held up by {ranks_text(lead.ranks, lead.ranks).lower()}" if lead.ranks else ""
            return f"{who} {'hung' if is_over else 'has been hung'} for {length_text(self._length_s)}{held}{place}."
        if not lead.lost:
            return f"{who} {was} {'exposed to' if lead.kind == 'note' else 'at risk from'} {self.phrase}."
        if lead.requests:
            server = setting.jobs.get(jobs[0]) if len(jobs) == 1 else None
            who = f"The server {server.name}" if server and server.name else who
            return f"{who} {was}{'' if is_over else ' being'} slowed by {self.phrase}."
        if is_over:
            return f"{who} lost {length_text(self.cause.loss.seconds) if self.lost else 'time'} to {self.phrase}."
        share = (
            f"{percent(lead.lost.share)} of its time"
            if not (self.cause.verdicts[1:] or self._reaches_beyond)
            else "time"
        )
        return f"{who} {was} losing {share} to {self.phrase}."

    @property
    def when(self) -> str:
        if self._setting.of_files and is_timeless(self.lead):
            return ""
        if self.event == "crash":
            first, *later = sorted(unix_time(one.since) for one in self.cause.verdicts)
            return f"{self._times} times, from {span_text(first, later[-1])}" if later else time_text(first)
        span = span_text(self._since, self._until) if self._is_over else f"since {time_text(self._since)}"
        if self._times > 1:
            return f"{self._times} times, {'from ' if self._is_over else ''}{span}"
        if self._length_s < 1 or not self.state:
            return time_text(self._since) if self._is_over else span
        return f"{span}, for {length_text(self._length_s)}{'' if self._is_over else ' so far'}"

    @property
    def lost(self) -> str:
        """Returns the time that it cost in the report's period, and what that is worth. It is empty if none."""
        loss, currency = self.cause.loss, next((one.lost.currency for one in self.cause.verdicts if one.lost), None)
        worth = cost_text(loss.gpu_hours or None, loss.money or None, currency)
        return f"{length_text(loss.seconds)}{worth}" if loss.seconds >= 0.05 else ""

    @property
    def _cost(self) -> str:
        if self._setting.of_files and self._whole_s < 1:  # a trace is of a few steps
            lost = self.lead.lost
            return f"{percent(lost.share)} of the job's time" if lost else "the files do not show what it cost"
        if not (self.lost or self._whole_s):
            restart = "not measured: a restart, and the work since the last checkpoint"
            return restart if self.event else "no loss was measured"
        text = f"{self.lost or 'nothing'} lost{' by these jobs together' if self._jobs[1:] else ''}"
        if self._reaches_beyond:
            job = self._setting.jobs.get(self._jobs[0]) if len(self._jobs) == 1 else None
            share = min(1.0, self.cause.loss.seconds / job.watched_s) if job and job.watched_s else None
            of_job = "" if share is None else f", {percent(share)} of the job's time"
            return f"{text} in this period{of_job}; {length_text(self._whole_s)} with the time outside it"
        stalls = [one.lost for one in self.cause.verdicts if one.lost and one.lost.share and one.lost.seconds]
        if self.event or not stalls:
            return text
        mean = sum(one.seconds for one in stalls) / sum(one.seconds / one.share for one in stalls)
        whose = "their time" if self._jobs[1:] else "the time with requests" if self.lead.requests else "the job's time"
        came_and_went = any(one.count > 1 for one in self.cause.verdicts)
        during = "while it came and went" if came_and_went else "while it lasted" if self._is_over else "so far"
        return (
            f"{text}, {percent(mean if stalls[1:] else stalls[0].share)} of {whose}{f' {during}' if self.state else ''}"
        )

    @property
    def _effect(self) -> str:
        """Returns a sentence on what it did to the steps or the requests, if that is known."""
        steps, requests = self.lead.steps, self.lead.requests
        was, took = ("was", "took") if self._is_over else ("is", "takes")
        if requests and requests.p99_s and requests.before_p99_s:
            latency = f"{step_time(requests.p99_s)}, against {step_time(requests.before_p99_s)} before"
            return f"The p99 latency {was} {latency}."
        if steps and steps.before_s and steps.now_s > steps.before_s and not (self._jobs[1:] or self.event):
            return f"A step {took} {step_time(steps.now_s)} instead of {step_time(steps.before_s)}."
        return ""

    @property
    def _status(self) -> str:
        setting, silence, until = self._setting, self.lead.silenced, time_text(self._until)
        fate = setting.fate_of(self._jobs, is_ongoing=self.state == "ongoing")
        if self.event == "crash":
            text = "" if fate else "Whether the job was started again is not known."
        elif not self.state:
            text = "The files do not show whether it is over."
        elif not self._is_over:
            text = f"Not over at {time_text(setting.aftermath.time)}, the latest time that this report knows of."
        elif setting.is_at_a_break(self._until):
            text = f"Last seen at {until}, when the node stopped being watched for a while."
        elif self.lead.lost:
            text = f"Over since {until}."
        else:
            text = f"Last seen at {until}. That does not show that it was repaired."
        accepted = f"It was silenced until {time_text(unix_time(silence.until))}: {silence.reason}" if silence else ""
        return " ".join(filter(None, (text, fate, accepted)))

    @property
    def _who_acts(self) -> str:
        jobs = (self._setting.jobs.get(job) for job in self._jobs if self.lead.owner == "job")
        users = some_of(dict.fromkeys(job.user for job in jobs if job and job.user))
        who = f"{self.owner} ({users})" if users else self.owner
        if self.lead.drain:
            return f"{who}. The node should be drained"
        return f"{who}, so that it does not return" if self.state == "over" else who

    @property
    def _cause(self) -> str:
        if self._setting.of_files and not self._is_over:
            return f"{'' if self.event else f'{self.title}.'} {later_sentences(self.lead)}".strip()
        if self.event == "hang" and not self._is_over:
            return later_sentences(self.lead) or self._what
        return self._what if self.event else f"{self.title}."

    def facts(self, *, in_full: bool = False) -> list[Row]:
        """Returns what a manager asks: who was hit, when, at what cost, whether it is over, and who should act.

        `in_full` adds the cause and its effect, which a card has in its title and its details.
        """
        jobs, setting = self._jobs, self._setting
        rows = [
            ("Job", setting.job_in_full(jobs[0])) if len(jobs) == 1 else ("Jobs", some_of(map(setting.job_name, jobs))),
            ("Nodes" if self.lead.hosts[1:] else "Node", some_of(self.lead.hosts, 8)),
            ("When", _sentence(self.when)),
            ("Cost", f"{_sentence(self._cost)} {self._effect if in_full else ''}".strip()),
            ("Cause", self._cause if in_full else ""),
            ("Status", self._status),
            ("Who should act", _sentence(self._who_acts)),
        ]
        return [row for row in rows if row[1]]

    @property
    def overview(self) -> Sequence[str]:
        """Returns its cells in the list of all causes."""
        title = first_sentence(self.lead)[:-1] if self.event == "crash" or not self.state else self.title
        names = [self._setting.job_name(job) for job in self._jobs]
        jobs = count(len(names), "job") if names[2:] else ", ".join(names)
        state = (
            "silenced" if self.lead.silenced else self.state or ("crashed" if self.event == "crash" else "not known")
        )
        return title + (f", {self._times} times" if self._times > 1 else ""), jobs, self.lost, state, self.owner

    def _time_of(self, verdict: Verdict) -> str:
        """Returns when a verdict's words were logged. The day is left out where the card has only one."""
        is_one_day = local_time(self._since, "%F") == local_time(self._until, "%F")
        return local_time(self._setting.end_of(verdict), "%T" if is_one_day else "%F %T")

    @property
    def _what(self) -> str:
        """Returns the verdict's own words: as they are while they hold, and later as a quotation."""
        if self._is_over and self.event != "crash":
            return quotation(self.lead, self._time_of(self.lead))
        what = f"{what_rows(self.lead)[0][1].removesuffix('.')}."
        return without_share(what) if self._reaches_beyond or self.cause.verdicts[1:] else what

    def details(self) -> list[Row]:
        """Returns the rows for an engineer that come before the evidence."""
        lead = self.lead
        rows = [("What", self._what)]
        if lead.ranks and self.state == "over" and not self.event:
            rows.append(("Began on", ranks_text(lead.ranks, lead.ranks)))
        if lead.requests and self._is_over:
            figures = change_line(replace(lead, requests=replace(lead.requests, replicas_help=None))) or ""
            helped = lead.requests.replicas_help
            rows.append(("Server", figures + ("" if helped is None else _REPLICAS[helped])))
        else:
            rows += ((_LABELS[name], text) for name, text in what_rows(replace(lead, lost=None))[1:])
        if ending := next((one for one in self.cause.companions if event_of(one)), None):
            rows.append(("Then", first_sentence(ending)))
        if signs := dict.fromkeys(one.case for one in self.cause.companions if not event_of(one)):
            rows.append(("Also seen as", ", ".join(signs)))
        return rows

    @property
    def measured_at(self) -> str:
        """Returns the words that date the evidence and the stacks of a cause that is over."""
        return f"at {self._time_of(self.lead)}" if self._is_over and self.event != "crash" else ""

    def actions(self) -> list[Row]:
        return actions(self.lead, self._setting.aftermath)

    def occurrences(self) -> tuple[Sequence[str], list[Sequence[str]], str]:
        """Returns the headings and rows of a table of its verdicts, if it has several, and a line on those left out."""
        verdicts, setting = self.cause.verdicts, self._setting

        def cells(one: Verdict) -> dict[str, str]:
            since, lost_s = unix_time(one.since), loss_of(one, setting.spans.get(one.id)).seconds
            when = span_text(since, unix_time(one.until)) if one.until else f"since {time_text(since)}"
            return {
                "when": time_text(since) if self.event == "crash" else when,
                "job": setting.job_name(one.job) if one.job else "",
                "what": first_sentence(one) if self.event == "crash" or not (one.lost or one.until) else one.subject,
                "lost": length_text(lost_s) if lost_s else "",
                "verdict": one.id,
            }

        rows = [cells(one) for one in sorted(verdicts[:MAX_OCCURRENCES], key=lambda one: one.since)]
        columns = [name for name in rows[0] if name == "when" or len({row[name] for row in rows}) > 1]
        rest = f"These are the {len(rows)} worst of {len(verdicts)} verdicts." if len(verdicts) > len(rows) else ""
        return columns, [[row[name] for name in columns] for row in rows if rows[1:]], rest
