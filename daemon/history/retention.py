"""Applies the retention policy: decides what the store keeps, and what is evicted first.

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
MAX_AT_ONCE = 200
SILENCE_KEEP_S = 366 * 86400
# The size of SQLite's write-ahead log, which lies beside the file.
LOG_PAGES = 128

_PRUNABLE = "digest_bytes AND id NOT IN (SELECT segment FROM pins)"
# These two run in every minute. Their first terms spare them a scan of the whole week: ages grow with ids.
_EXPIRED = "id < (SELECT id FROM segments WHERE age_s >= ? ORDER BY id LIMIT 1)"
_HEALTHY = "id IN (SELECT segment FROM details) AND age_s < ? AND id NOT IN (SELECT segment FROM claims)"


def lead_up_age_s(segment: Segment) -> float:
    """Returns the age at which the lead-up to a segment begins."""
    return segment.age_s - (segment.last_clock - segment.first_clock) - LEAD_S


def add_holds(database: sqlite3.Connection, segment: Segment, ticks: Sequence[Tick]) -> None:
    """Puts a retention hold on a segment's details for each verdict that is open in it.

    A verdict that is opening also holds the segments that lead up to it. The holds are the table `claims`.
    """
    first_seen = {v.id: (tick.frame.time, v) for tick in reversed(ticks) for v in tick.verdicts if v.state == "open"}
    for now, verdict in first_seen.values():
        opening = abs(now - unix_time(verdict.since)) < OPENING_S
        if opening or verdict.kind != "note":
            database.execute(
                "INSERT OR IGNORE INTO claims SELECT id, ?2, ?3, ?4 FROM segments"
                " WHERE id BETWEEN ?1 - 100 AND ?1 AND detail_bytes AND (id = ?1 OR (?4 AND age_s > ?5))",
                (segment.id, verdict.id, verdict.case, opening, lead_up_age_s(segment)),
            )


def _used_bytes(database: sqlite3.Connection) -> int:
    return (pragma(database, "page_count") - pragma(database, "freelist_count")) * pragma(database, "page_size")


def _limit_bytes(budget: StoreConfig) -> float:
    return max(budget.max_mib * 2**19, budget.max_mib * 2**20 - 2 * LOG_PAGES * 1024)


def is_over_budget(database: sqlite3.Connection, budget: StoreConfig) -> bool:
    return _used_bytes(database) > _limit_bytes(budget)


def _oldest(database: sqlite3.Connection, condition: str, *values: object, most: int = 1) -> list[int]:
    """Returns the ids of the oldest unpinned, finished segments that meet a condition."""
    query = f"SELECT id FROM segments WHERE {condition} AND {_PRUNABLE} ORDER BY id LIMIT {most}"
    return [segment for (segment,) in database.execute(query, values)]


def _drop_details(database: sqlite3.Connection, segments: Sequence[int]) -> bool:
    """Deletes the segments' ticks and keeps their digests. Returns whether there were any."""
    for segment in segments:
        database.execute("DELETE FROM details WHERE segment = ?", (segment,))
        database.execute("DELETE FROM claims WHERE segment = ?", (segment,))
        database.execute("UPDATE segments SET detail_bytes = 0 WHERE id = ?", (segment,))
    return bool(segments)


def _drop_segments(database: sqlite3.Connection, segments: Sequence[int]) -> bool:
    """Deletes the segments altogether. Returns whether there were any."""
    _drop_details(database, segments)
    for segment in segments:
        database.execute("DELETE FROM digests WHERE segment = ?", (segment,))
        database.execute("DELETE FROM segments WHERE id = ?", (segment,))
    return bool(segments)


def _least_needed(database: sqlite3.Connection) -> list[int]:
    """Returns the held segments to evict first: the oldest of the longest verdict of the case that holds the most.

    Openings go last. A segment that several verdicts hold is ranked by the one that protects it best.
    """
    query = "SELECT id, detail_bytes, verdict, cause, opening FROM claims JOIN segments ON id = segment"
    rows, case_bytes = database.execute(f"{query} WHERE {_PRUNABLE}").fetchall(), Counter[str]()
    for _, size_bytes, case in {(row[0], row[1], row[3]) for row in rows}:
        case_bytes[case] += size_bytes
    minutes, ranks = Counter(row[2] for row in rows), dict[int, tuple[int, int]]()
    for segment, _, verdict, case, opening in rows:
        rank = case_bytes[case], 0 if opening else minutes[verdict]
        ranks[segment] = min(rank, ranks.get(segment, rank))
    return sorted(ranks, key=lambda segment: (ranks[segment], -segment))[-1 - len(ranks) // 200 :]


def _evict(database: sqlite3.Connection, budget: StoreConfig, now_s: float) -> bool:
    """Evicts some details, or a whole segment, and returns whether it could. Digests get half of what pins leave."""
    (digests_bytes,) = database.execute(f"SELECT total(digest_bytes) FROM segments WHERE {_PRUNABLE}").fetchone()
    crowded = digests_bytes > (_limit_bytes(budget) - pinned_bytes(database)) / 2
    return (
        (crowded and _drop_segments(database, _oldest(database, "NOT detail_bytes")))
        or _drop_details(database, _oldest(database, _HEALTHY, now_s - LEAD_S - 60))
        or _drop_details(database, _least_needed(database))
        or _drop_segments(database, _oldest(database, "NOT detail_bytes"))
        or _drop_details(database, _oldest(database, "detail_bytes"))
    )


def pinned_bytes(database: sqlite3.Connection) -> int:
    query = "SELECT total(detail_bytes + digest_bytes) FROM segments WHERE id IN (SELECT segment FROM pins)"
    return int(database.execute(query).fetchone()[0])


def prune(database: sqlite3.Connection, budget: StoreConfig) -> None:
    """Deletes what is too old or over the budget. It does a little at a time, so that new samples never wait long."""
    if not (last := last_segment(database)):
        return
    expired_s = last.age_s - budget.keep_days * 86400
    healthy_s = last.age_s - max(LEAD_S + 60, budget.calm_detail_hours * 3600)
    with database:
        _drop_segments(database, _oldest(database, _EXPIRED, expired_s, most=MAX_AT_ONCE))
        _drop_details(database, _oldest(database, _HEALTHY, healthy_s, most=MAX_AT_ONCE))
        deadline = time.monotonic() + 1.0
        while is_over_budget(database, budget) and _evict(database, budget, last.age_s) and time.monotonic() < deadline:
            pass
        held = "SELECT 1 FROM segments WHERE id BETWEEN first_segment AND last_segment"
        database.execute(f"DELETE FROM verdicts WHERE NOT open AND NOT EXISTS ({held})")
        oldest_run = f"SELECT run FROM segments WHERE {_PRUNABLE} ORDER BY id LIMIT 1"
        database.execute(f"DELETE FROM runs WHERE id < ({oldest_run}) AND id NOT IN (SELECT run FROM segments)")
        database.execute(
            "DELETE FROM silences WHERE ends + ?1 < ?2 AND ends + ?1 < (SELECT min(first_time) FROM segments)",
            (SILENCE_KEEP_S, last.last_time),
        )
    if pragma(database, "page_count") * pragma(database, "page_size") > _limit_bytes(budget):
        database.executescript("PRAGMA incremental_vacuum(20000)")
