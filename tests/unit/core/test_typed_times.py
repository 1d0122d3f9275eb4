"""Times and lengths of time as people type and paste them, and the refusal of those that are ambiguous."""

import pytest

from stallwatch.cli.options import _seconds
from stallwatch.schema.verdicts import iso_time, unix_time
from stallwatch.util.times import Range, parse_time, span_text, time_text
from support.command import assert_one_line, stallwatch

NOW = unix_time("2027-01-05T08:00:00Z")  # a Tuesday, 09:00 in Berlin
pytestmark = pytest.mark.usefixtures("berlin")


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        *(("30", 30), ("1.25", 1.25), ("90s", 90), ("500ms", 0.5), (".5h", 1800), ("1h30m", 5400), ("7d", 604800)),
        *(("1w", 604800), ("1H30M", 5400), ("10 min", 600), ("2 hours", 7200), ("1hr", 3600), ("30sec", 30)),
        *(("1 hour and 30 minutes", 5400), ("an hour", 3600), ("1,5h", 5400), ("00:10:00", 600)),
        *(("30s1m", 90), ("30m1h", 5400), ("30 min, 1 hour", 5400), ("1h1h", 7200), ("500ms 1s", 1.5)),
        *(("2-12:00:00", 216000), ("1-06:30", 109800), ("48:00:00", 172800)),
    ],
)
def test_lengths(text, seconds):
    assert _seconds(None, None, text) == seconds


@pytest.mark.parametrize(
    ("text", "offers"),
    [
        ("1h30", "1h30m"),
        ("2 hours 15", "2hours15m"),
        ("1m30", "1m30s"),
        ("1d12", "1d12h"),
        ("10:00", "10h00m or 10m00s"),
        ("2-12", "2d12h"),
        ("1,500s", "1500s or 1.500s"),
        ("1M", "1m or 30d"),
        ("2 months", "60d"),
        *((text, "such as 30, 90s") for text in ("1.2.3s", "-5m", "nan", "1e3", "5 parsecs", "30s 10")),
    ],
)
def test_a_length_that_is_unsure_is_refused_with_the_forms(text, offers):
    with pytest.raises(Exception, match=offers):
        _seconds(None, None, text)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("900", "2027-01-05T07:45:00Z"),
        ("30s1m", "2027-01-05T07:58:30Z"),
        ("-10m", "2027-01-05T07:50:00Z"),
        ("now-1h", "2027-01-05T07:00:00Z"),
        ("10 minutes ago", "2027-01-05T07:50:00Z"),
        ("00:10:00 ago", "2027-01-05T07:50:00Z"),
        ("2 hours", "2027-01-05T06:00:00Z"),
        ("00:10:00", "2027-01-04T23:10:00Z"),
        ("2am", "2027-01-05T01:00:00Z"),
        ("12am", "2027-01-04T23:00:00Z"),
        ("2:30 PM", "2027-01-04T13:30:00Z"),
        ("yesterday at noon", "2027-01-04T11:00:00Z"),
        ("11pm yesterday", "2027-01-04T22:00:00Z"),
        ("friday 18:00", "2027-01-01T17:00:00Z"),
        ("Dec 25 01:47", "2026-12-25T00:47:00Z"),
        ("Jan  5 01:47:03", "2027-01-05T00:47:03Z"),
        ("Feb 29", "2024-02-28T23:00:00Z"),
        ("3 March 2026", "2026-03-02T23:00:00Z"),
        ("Tue 2026-12-29 05:20:03 UTC", "2026-12-29T05:20:03Z"),
        ("Tue 2026-12-29 05:20:03 CET", "2026-12-29T04:20:03Z"),
        ("2026-10-25 02:30:00 CEST", "2026-10-25T00:30:00Z"),
        ("2026-10-25 02:30:00 CET", "2026-10-25T01:30:00Z"),
        ("Tue Dec 29 05:20:03 UTC 2026", "2026-12-29T05:20:03Z"),
        ("Tue, 29 Dec 2026 05:20:03 -0800", "2026-12-29T13:20:03Z"),
        ("25/Dec/2026:01:47:03 +0000", "2026-12-25T01:47:03Z"),
        ("2026-12-25 01:47:03,123", "2026-12-25T00:47:03Z"),
        ("2026-12-25t01:47z", "2026-12-25T01:47:00Z"),
        ("20261225T014700Z", "2026-12-25T01:47:00Z"),
        ("2026/01/02 03:04", "2026-01-02T02:04:00Z"),
        ("25.12.2026 01:47", "2026-12-25T00:47:00Z"),
        ("12/25/2026", "2026-12-24T23:00:00Z"),
        ("2026-12-25 UTC", "2026-12-25T00:00:00Z"),
        ("yesterday UTC", "2027-01-04T00:00:00Z"),
        ("01:47+02:00", "2027-01-04T23:47:00Z"),
        ("01:47 UTC+02:00", "2027-01-04T23:47:00Z"),
        ("01:47 GMT+2", "2027-01-04T23:47:00Z"),
        ("@1798163220", "2026-12-25T01:47:00Z"),
    ],
)
def test_moments(text, expected):
    assert iso_time(parse_time(text, NOW)) == expected


def test_our_own_output_can_be_pasted():
    assert [parse_time(time_text(moment), NOW) for moment in (NOW, NOW - 100 * 86400)] == [NOW, NOW - 100 * 86400]


@pytest.mark.parametrize(
    ("text", "offers"),
    [
        ("1h30", "1h30m or 01:30"),
        ("05.40", "05:40 or 5.40s"),
        ("17,30", "17:30"),
        ("yesterday 05.40", "yesterday 05:40"),
        ("1800", "1800s or 18:00"),
        ("3600", "write 3600s$"),
        ("20261224", "2026-12-24"),
        ("1798163220000", "@1798163220"),
        ("10:00 ago", "10h00m or 10m00s"),
        ("01/02/2026", "2026-01-02 or 2026-02-01"),
        ("02.01.2026 03:04", "2026-02-01 or 2026-01-02"),
        ("25-12-26", "the year in full"),
        ("2026-13-01", "not a time|month"),
        ("Mon 2026-12-29 05:20", "is a Tuesday"),
        ("01:47 PST", "give its offset"),
        *((text, "not a time such as") for text in ("December", "2026-12", "yesterday 5", "5th", "today yesterday")),
    ],
)
def test_a_moment_that_is_unsure_is_refused_with_the_forms(text, offers):
    with pytest.raises(ValueError, match=offers):
        parse_time(text, NOW)


def test_a_range_of_dates_with_no_year_runs_into_the_next():
    assert span_text(*Range("Dec 30", "Jan 2").at(NOW)) == "2026-12-30 00:00:00 to 2027-01-02 23:59:59 CET (UTC+01:00)"


def test_the_options_say_so(stage):
    assert_one_line(stallwatch("pause", "gpu", "--for", "1h30", "--socket", stage.socket), 2, "--for", "1h30m")
    assert_one_line(stallwatch("check", "--since", "05.40", "--socket", stage.socket), 2, "--since", "05:40")
    assert_one_line(stallwatch("place", stage.folder, "--need", "net=200G"), 2, "200Gb/s", "200GB/s")


def test_other_nodes_are_asked_for_the_same_moment_whatever_their_zone(monkeypatch):
    from stallwatch.cli.nodes import options, ssh

    def ask(nodes, command, *_):
        raise InterruptedError(command)

    monkeypatch.setattr(ssh, "ask_nodes", ask)
    with pytest.raises(InterruptedError, match=r"--since=@1767315600\.000 --until=600\.000s"):
        options.RemoteOptions("gpu1").collect_answers((), Range("2026-01-02 02:00", "10 minutes ago"))


@pytest.mark.parametrize("text", ["yesterday 30s", "30s1m utc", "Dec 25 10m"])
def test_a_length_beside_a_day_is_not_taken_for_midnight(text):
    with pytest.raises(ValueError, match="is not a time"):
        parse_time(text, NOW)
