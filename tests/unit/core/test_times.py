"""Times as people type them, in a zone that has summer time."""

import pytest

from stallwatch.schema.verdicts import iso_time, unix_time
from stallwatch.util.times import Range, parse_time, span_text

NOW = unix_time("2026-10-25T08:00:00Z")  # 09:00 in Berlin, after the night in which its clocks went back
pytestmark = pytest.mark.usefixtures("berlin")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("10m", "2026-10-25T07:50:00Z"),
        ("1h30m ago", "2026-10-25T06:30:00Z"),
        ("02:30", "2026-10-25T01:30:00Z"),
        ("01:47", "2026-10-24T23:47:00Z"),
        ("8:59:30", "2026-10-25T07:59:30Z"),
        ("23:00", "2026-10-24T21:00:00Z"),
        ("Yesterday 23:00", "2026-10-24T21:00:00Z"),
        ("yesterday", "2026-10-23T22:00:00Z"),
        ("01:47 UTC", "2026-10-25T01:47:00Z"),
        ("2026-01-02 03:04", "2026-01-02T02:04:00Z"),
        ("2026-01-02T03:04:05.678Z", "2026-01-02T03:04:05Z"),
        ("2026-01-02T03:04:05-05:30", "2026-01-02T08:34:05Z"),
        ("1790000000", "2026-09-21T14:13:20Z"),
    ],
)
def test_forms(text, expected):
    assert iso_time(parse_time(text, NOW)) == expected


@pytest.mark.parametrize(
    "text",
    ["", "soon", "0147", "20261024", "25:00", "2026-02-30", "z", "9" * 40, "0001-01-01", "1" * 60 + "x", "1:00+99"],
)
def test_what_is_no_time_is_named(text):
    with pytest.raises(ValueError, match=f"'{text[:4]}"):
        parse_time(text, NOW)


def test_an_end_follows_its_start_and_output_names_the_zone():
    assert span_text(*Range("yesterday", "yesterday").at(NOW)) == "2026-10-24 00:00:00 to 23:59:59 CEST (UTC+02:00)"
    assert span_text(*Range("08:55", "09:10").at(NOW)) == "2026-10-25 08:55:00 to 09:10:00 CET (UTC+01:00)"
    assert span_text(*Range("23:00", "04:00").at(NOW)) == (
        "2026-10-24 23:00:00 CEST (UTC+02:00) to 2026-10-25 04:00:00 CET (UTC+01:00)"
    )
