"""Which workers of a server count as silent, on simulated sums."""

from msgspec.structs import replace

from stallwatch.probes.bpf.maps import Endpoint, WorkerSums
from stallwatch.probes.requests.listeners import Listener
from stallwatch.probes.requests.workers import Workers, workers_among

ANSWERS = {"started": 5, "finished": 5}


class Server:
    """Has a supervisor, PID 1, and two workers that have answered."""

    def __init__(self):
        self.workers, self.now, self.sums = Workers(), 100.0, dict.fromkeys((1, 2, 3), WorkerSums())
        self.play(2, ANSWERS, ANSWERS)

    def play(self, seconds, first=(), second=()):
        """Adds these counts to the two workers in each second, and returns the silent ones."""
        for _ in range(seconds):
            self.now += 1
            for pid, rises in ((2, dict(first)), (3, dict(second))):
                sums = self.sums[pid]
                self.sums[pid] = replace(sums, **{name: getattr(sums, name) + rise for name, rise in rises.items()})
            self.workers.update(self.sums, self.now)
        return [(one.pid, one.silent_s, one.waiting) for one in self.workers.silent(self.now)]


def with_a_stuck_request():
    server = Server()
    server.play(1, {"started": 1, "owed": 1}, ANSWERS)
    return server


def test_workers_share_an_endpoint_and_take_requests():
    shared, own = Endpoint(1, 0, 8000), Endpoint(1, 0, 9000)
    assert workers_among([Listener(shared, 1, False), Listener(shared, 2, False), Listener(own, 9, False)]) == {1, 2}
    assert Server().workers.pids == (2, 3)


def test_a_worker_is_silent_until_it_answers_though_its_client_gives_up_and_the_server_idles():
    server = with_a_stuck_request()
    assert server.play(3, (), ANSWERS) == []
    assert server.play(1, {"abandoned": 1, "owed": -1}, ANSWERS) == [(2, 4, 1)]
    assert server.play(60) == [(2, 64, 1)]
    assert server.play(1, ANSWERS) == []


def test_a_stream_is_progress_and_its_opening_is_none():
    assert with_a_stuck_request().play(9, {"streamed": 1}, ANSWERS) == []
    assert with_a_stuck_request().play(9, {"started": 1, "owed": 1, "streamed": 2}, ANSWERS) == [(2, 9, 10)]


def test_none_is_singled_out_once_all_of_the_server_is_silent():
    assert with_a_stuck_request().play(9) == []
    server = with_a_stuck_request()
    assert server.play(9, (), ANSWERS)
    assert server.play(20, {"started": 1, "owed": 1}) == []
