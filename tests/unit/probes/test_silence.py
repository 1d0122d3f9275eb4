"""For how long a server counts as silent, and how many of its requests as waiting."""

from stallwatch.probes.hangs.silence import Silence
from stallwatch.samples.requests import JobRequests, ServerReading
from stallwatch.util.step_times import bucket_of

SERVING = {"started": 5, "count": 5, "times": {bucket_of(0.1): 5}, "total_s": 0.5, "flight_s": 0.5}
FLAT = ServerReading(server="vLLM", source="url", span_s=1.0, running=2, waiting=3, progress=0, finished=0)


def waiting(in_flight, **fields):
    return {"in_flight": in_flight, "flight_s": in_flight, "silent_s": 1.0} | fields


def after(*stretches, reading=None):
    """Plays each `(seconds, fields)`, and returns the length of the silence and the requests that wait."""
    silence, now = Silence(0.0), 0.0
    for seconds, fields in stretches:
        for _ in range(seconds):
            now += 1
            silence.update(JobRequests(id="job", **fields), reading, 1.0, now)
    return None if silence.since is None else (round(now - silence.since), silence.describe().waiting)


def test_an_idle_server_is_not_silent():
    assert after((20, SERVING), (30, {})) is None


def test_requests_that_do_not_end_are_silence():
    assert after((20, SERVING), (20, waiting(3))) == (20, 3)


def test_a_client_that_gives_up_and_comes_back_does_not_end_it():
    attempt = (1, waiting(1, started=1)), (2, waiting(1)), (1, {"abandoned": 1}), (4, {})
    assert after((20, SERVING), *attempt * 3) == (24, 3)
    assert after((20, SERVING), *attempt, (15, {})) is None


def test_the_headers_of_new_streams_are_no_progress_but_tokens_are():
    opening = waiting(4, started=2, first_byte_times={-500: 2}, streamed=2, silent_s=0.1)
    assert after((20, SERVING), (20, opening)) == (19, 4)
    assert after((20, SERVING), (20, opening | {"streamed": 90}))[0] == 0


def test_a_long_stream_that_stops_is_waiting():
    assert after((20, SERVING), (200, waiting(1, streamed=50, silent_s=0.01)), (20, waiting(1))) == (20, 1)


def test_streams_that_were_open_all_along_are_not_waiting():
    assert after((30, SERVING | {"in_flight": 3, "flight_s": 3.5}), (20, waiting(3))) == (20, 0)


def test_a_slow_client_is_not_the_servers_silence():
    assert after((20, SERVING), (20, waiting(2, silent_s=0.0)))[0] == 0


def test_the_servers_own_metrics_see_through_keep_alives_and_grpc():
    assert after((21, waiting(5, streamed=5)), reading=FLAT) == (21, 5)
    assert after((21, {"reason": "HTTP/2"}), reading=FLAT) == (20, 5)
    assert after((21, {"reason": "HTTP/2"})) is None
