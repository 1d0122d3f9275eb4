"""What the store keeps, and what gives way first.

Ages are counted in watched time, so that a wrong clock can delete nothing.
"""

import sqlite3
import time
from collections import Counter
from collections.abc import Sequence

from stallwatch.config import StoreConfig
from stallwatch.daemon.history.storefile import Segment, last_segment, pragma
from stallwatch.schema.history import Tick
from stallwatch.schema.verdicts import unix_time

OPENING_S = 180.0
# A minute before the cause, which may have begun up to a minute before its verdict opened.
LEAD_S = 120.0
MOST_AT_ONCE = 200
# SQLite's log, which lies beside the file.
LOG_PAGES = 128

_FREE = "digest_bytes AND id NOT IN (SELECT segment FROM pins)"
_CALM = "detail_bytes AND age_s < ? AND id NOT IN (SELECT segment FROM claims)"


def lead_of(segment: Segment) -> float:
    """The age from which on segments lead up to this one."""
    return segment.age_s - (segment.last_clock - segment.first_clock) - LEAD_S


def claim(database: sqlite3.Connection, segment: Segment, ticks: Sequence[Tick]) -> None:
    """Notes the verdicts that want its details kept. One that is opening also wants those that lead up to it."""
    first_seen = {v.id: (tick.frame.time, v) for tick in reversed(ticks) for v in tick.verdicts if v.state == "open"}
    for now, verdict in first_seen.values():
        opening = abs(now - unix_time(verdict.since)) < OPENING_S
        if opening or verdict.kind != "note":
            database.execute(
                "INSERT OR IGNORE INTO claims SELECT id, ?2, ?3, ?4 FROM segments"
                " WHERE id BETWEEN ?1 - 100 AND ?1 AND detail_bytes AND (id = ?1 OR (?4 AND age_s > ?5))",
                (segment.id, verdict.id, verdict.case, opening, lead_of(segment)),
            )


def _used_bytes(database: sqlite3.Connection) -> int:
    return (pragma(database, "page_count") - pragma(database, "freelist_count")) * pragma(database, "page_size")


def _room_bytes(budget: StoreConfig) -> float:
    return max(budget.max_mib * 2**19, budget.max_mib * 2**20 - 2 * LOG_PAGES * 1024)


def is_over(database: sqlite3.Connection, budget: StoreConfig) -> bool:
    return _used_bytes(database) > _room_bytes(budget)


def _first(database: sqlite3.Connection, condition: str, *values: object, most: int = 1) -> list[int]:
    query = f"SELECT id FROM segments WHERE {condition} AND {_FREE} ORDER BY id LIMIT {most}"
    return [segment for (segment,) in database.execute(query, values)]


def _thin(database: sqlite3.Connection, segments: Sequence[int]) -> bool:
    for segment in segments:
        database.execute("DELETE FROM details WHERE segment = ?", (segment,))
        database.execute("DELETE FROM claims WHERE segment = ?", (segment,))
        database.execute("UPDATE segments SET detail_bytes = 0 WHERE id = ?", (segment,))
    return bool(segments)


def _drop(database: sqlite3.Connection, segments: Sequence[int]) -> bool:
    _thin(database, segments)
    for segment in segments:
        database.execute("DELETE FROM digests WHERE segment = ?", (segment,))
        database.execute("DELETE FROM segments WHERE id = ?", (segment,))
    return bool(segments)


def _least_wanted(database: sqlite3.Connection) -> list[int]:
    """Of the case that holds the most, the oldest minute of its longest verdict, and openings last.

    A minute that several verdicts want is as safe as the least greedy of them makes it.
    """
    query = f"SELECT id, detail_bytes, verdict, cause, opening FROM claims JOIN segments ON id = segment WHERE {_FREE}"
    rows, case_bytes = database.execute(query).fetchall(), Counter[str]()
    for _, size_bytes, case in {(row[0], row[1], row[3]) for row in rows}:
        case_bytes[case] += size_bytes
    minutes, greed = Counter(row[2] for row in rows), dict[int, tuple[int, int]]()
    for segment, _, verdict, case, opening in rows:
        held = case_bytes[case], 0 if opening else minutes[verdict]
        greed[segment] = min(held, greed.get(segment, held))
    return sorted(greed, key=lambda segment: (greed[segment], -segment))[-1 - len(greed) // 200 :]


def _give_way(database: sqlite3.Connection, budget: StoreConfig, now_s: float) -> bool:
    """Some details, or a whole segment. Digests have half of the room that pins leave."""
    (digests_bytes,) = database.execute(f"SELECT total(digest_bytes) FROM segments WHERE {_FREE}").fetchone()
    crowded = digests_bytes > (_room_bytes(budget) - pinned_bytes(database)) / 2
    return (
        (crowded and _drop(database, _first(database, "NOT detail_bytes")))
        or _thin(database, _first(database, _CALM, now_s - LEAD_S - 60))
        or _thin(database, _least_wanted(database))
        or _drop(database, _first(database, "NOT detail_bytes"))
        or _thin(database, _first(database, "detail_bytes"))
    )


def pinned_bytes(database: sqlite3.Connection) -> int:
    query = "SELECT total(detail_bytes + digest_bytes) FROM segments WHERE id IN (SELECT segment FROM pins)"
    return int(database.execute(query).fetchone()[0])


def prune(database: sqlite3.Connection, budget: StoreConfig) -> None:
    """Some at a time, so that new samples never wait for long."""
    if not (last := last_segment(database)):
        return
    calm_s = last.age_s - max(LEAD_S + 60, budget.calm_detail_hours * 3600)
    with database:
        _drop(database, _first(database, "age_s < ?", last.age_s - budget.keep_days * 86400, most=MOST_AT_ONCE))
        _thin(database, _first(database, _CALM, calm_s, most=MOST_AT_ONCE))
        deadline = time.monotonic() + 1.0
        while is_over(database, budget) and _give_way(database, budget, last.age_s) and time.monotonic() < deadline:
            pass
        held = "SELECT 1 FROM segments WHERE id BETWEEN first_segment AND last_segment"
        database.execute(f"DELETE FROM verdicts WHERE NOT open AND NOT EXISTS ({held})")
        database.execute("DELETE FROM runs WHERE id < ? AND id NOT IN (SELECT run FROM segments)", (last.run,))
        database.execute("DELETE FROM silences WHERE ends < (SELECT min(first_time) FROM segments) - 366 * 86400")
    if pragma(database, "page_count") * pragma(database, "page_size") > _room_bytes(budget):
        database.executescript("PRAGMA incremental_vacuum(20000)")
