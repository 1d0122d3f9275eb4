"""Adds, lists and removes pins: the parts of the history that an operator wants retained."""

import sqlite3

from stallwatch import wire
from stallwatch.config import StoreConfig
from stallwatch.daemon.history.retention import lead_up_age_s, pinned_bytes
from stallwatch.daemon.history.storefile import Segment, segments_where
from stallwatch.errors import StallwatchError
from stallwatch.schema.verdicts import Pin, iso_time
from stallwatch.text import printable, size
from stallwatch.util.ids import random_id

MAX_PINS = 200


def list_pins(database: sqlite3.Connection) -> tuple[Pin, ...]:
    rows = database.execute(
        "SELECT pins.id, reason, min(first_time), max(last_time), total(detail_bytes + digest_bytes)"
        " FROM pins JOIN segments ON segment = segments.id GROUP BY pins.id ORDER BY min(segment)"
    )
    return tuple(
        Pin(id=name, reason=why, since=iso_time(since), until=iso_time(until), size_bytes=int(size_bytes))
        for name, why, since, until, size_bytes in rows
    )


def _chosen(database: sqlite3.Connection, request: wire.AddPin) -> list[Segment]:
    """Returns the segments that a request asks to pin. A verdict's include those that lead up to it."""
    if request.verdict is None:
        if request.since is None:
            raise StallwatchError("a pin needs a verdict, or the start of a range")
        until = float("inf") if request.until is None else request.until
        return segments_where(database, "last_time >= ? AND first_time <= ?", request.since, until)
    row = database.execute("SELECT first_segment, last_segment FROM verdicts WHERE id = ?", (request.verdict,))
    if not (ends := row.fetchone()) or not (own := segments_where(database, "id BETWEEN ? AND ?", *ends)):
        raise StallwatchError(f"the history has no verdict with the id '{printable(request.verdict)}'")
    return segments_where(database, "age_s > ? AND id <= ?", lead_up_age_s(own[0]), own[-1].id + 1)


def add_pin(database: sqlite3.Connection, request: wire.AddPin, budget: StoreConfig) -> tuple[Pin, ...]:
    """Adds a pin and returns it. All pins together may hold half of the store's budget."""
    if not (segments := _chosen(database, request)):
        raise StallwatchError("the history holds nothing of that time")
    if len(list_pins(database)) >= MAX_PINS:
        raise StallwatchError(f"there are already {MAX_PINS} pins")
    name = random_id()
    with database:
        database.executemany(
            "INSERT INTO pins VALUES (?, ?, ?)", ((name, s.id, request.reason[:200]) for s in segments)
        )
        if (pinned := pinned_bytes(database)) > budget.max_mib * 2**19:
            raise StallwatchError(f"pins would hold {size(pinned)}, over half of store.max_mib; pin less, or export it")
    return tuple(pin for pin in list_pins(database) if pin.id == name)


def remove_pin(database: sqlite3.Connection, name: str) -> tuple[Pin, ...]:
    """Removes a pin, and returns those that are left."""
    with database:
        if not database.execute("DELETE FROM pins WHERE id = ?", (name,)).rowcount:
            raise StallwatchError(f"no pin with the id '{printable(name)}'")
    return list_pins(database)
