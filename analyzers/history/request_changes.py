"""Compares a server's requests on the two sides of a `diff`: their latency, the load, and the server's own figures."""

import math
from collections.abc import Callable, Iterator, Sequence

from stallwatch.analyzers.history.step_changes import Row
from stallwatch.schema.differences import Change, Side
from stallwatch.schema.requests import RequestSignal
from stallwatch.schema.signals import JobSignal
from stallwatch.text import figure, percent, rate_text, step_time
from stallwatch.util.request_bounds import DEVIATIONS, PERCENTILES, bounds_s

# Two healthy periods of one server differ by less than this ratio.
LEAST_RATIO = 1.2
_LABELS = {"p50_s": "median latency", "p99_s": "p99 latency"}

_Figures = dict[str, tuple[str, Callable[[float], str]]]
_OF_REQUESTS: _Figures = {
    "first_byte_p50_s": ("median time to the first byte", step_time),
    "first_byte_p99_s": ("p99 time to the first byte", step_time),
    "mean_in_flight": ("requests in flight", figure),
    "mean_reply_bytes": ("mean reply", lambda value: f"{value:,.0f} bytes"),
}
_OF_THE_SERVER: _Figures = {
    "queue_s": ("time in the queue", step_time),
    "first_token_s": ("time to the first token", step_time),
    "between_tokens_s": ("time between tokens", step_time),
    "kv_cache_share": ("KV cache in use", percent),
    "preemptions": ("preemptions", figure),
}


def have_requests(a: Side, b: Side) -> bool:
    """Tells whether requests ended on both sides."""
    return bool(a.requests and b.requests and a.requests.count and b.requests.count)


def most_changed(a: Sequence[JobSignal], b: Sequence[JobSignal]) -> str | None:
    """Returns the id of the server whose mean latency has changed most, of those that are busy on both sides."""
    fewest = PERCENTILES["p50_s"][1]
    old, new = (
        {(job.id, job.name): job.requests.mean_s for job in jobs if job.requests and job.requests.count >= fewest}
        for jobs in (a, b)
    )
    means = {key[0]: (old_s, new_s) for key, old_s in old.items() if old_s and (new_s := new.get(key))}
    return max(means, key=lambda job: max(means[job]) / min(means[job]), default=None)


def _are_apart(old: float, new: float) -> bool:
    return old != new and max(old, new) >= LEAST_RATIO * min(old, new)


def _row(name: str, label: str, text: Callable[[float], str], old: float, new: float, *, is_sure: bool) -> Row:
    change = Change("requests", name, old, new, f"{label}: {text(old)} in A, {text(new)} in B")
    return Row(change, is_sure and _are_apart(old, new))


def _is_beyond_chance(a: RequestSignal, b: RequestSignal, name: str) -> bool:
    old, new = bounds_s(a, name), bounds_s(b, name)
    return bool(old and new and (old[1] < new[0] or new[1] < old[0]))


def _rates_differ(a: RequestSignal, b: RequestSignal) -> bool:
    """Tells whether two rates are further apart than requests that arrive at random would leave them."""
    variance = sum(one.arrived_per_s / one.span_s for one in (a, b) if one.span_s)
    return abs(a.arrived_per_s - b.arrived_per_s) > DEVIATIONS * math.sqrt(max(0.0, variance))


def _known_rows(figures: _Figures, a: object, b: object, *, is_sure: bool) -> Iterator[Row]:
    for name, (label, text) in figures.items():
        if (old := getattr(a, name)) is not None and (new := getattr(b, name)) is not None:
            yield _row(name, label, text, old, new, is_sure=is_sure)


def request_rows(a: Side, b: Side) -> Iterator[Row]:
    """Yields every figure that both sides have. Those with no measure of chance count only beside one that differs."""
    is_sure = True
    if a.requests and b.requests and have_requests(a, b):
        old, new = a.requests, b.requests
        rows = [
            _row(name, _LABELS[name], step_time, *times, is_sure=_is_beyond_chance(old, new, name))
            for name in PERCENTILES
            if all(times := (getattr(old, name), getattr(new, name)))
        ]
        loads = old.arrived_per_s, new.arrived_per_s
        rows.append(_row("arrived_per_s", "requests arriving", rate_text, *loads, is_sure=_rates_differ(old, new)))
        is_sure = any(row.differs for row in rows)
        yield from (*rows, *_known_rows(_OF_REQUESTS, old, new, is_sure=is_sure))
    if a.server and b.server:
        yield from _known_rows(_OF_THE_SERVER, a.server, b.server, is_sure=is_sure)


def request_changes(a: Side, b: Side) -> list[Change]:
    return [row.change for row in request_rows(a, b) if row.differs]


def requests_headline(a: Side, b: Side, programs: tuple[str, str]) -> str | None:
    """Says how the latency has changed, and whether the load has too. None if it is the same or unknown."""
    changes = {change.name: (float(change.a or 0), float(change.b or 0)) for change in request_changes(a, b)}
    if not (name := next((name for name in ("p99_s", "p50_s") if name in changes), None)):
        return None
    old, new = changes[name]
    text = f"The {_LABELS[name]} is {step_time(new)} in B, {'up' if new > old else 'down'} from {step_time(old)} in A"
    if rates := changes.get("arrived_per_s"):
        text += f", at {rate_text(rates[1], 'request')} against {rate_text(rates[0])}"
    else:
        text += ", at the same load"
    if sizes := changes.get("mean_reply_bytes"):
        text += f", with {'longer' if sizes[1] > sizes[0] else 'shorter'} replies"
    return text if programs[0] == programs[1] else f"{text} (A runs {programs[0]}, and B {programs[1]})"
