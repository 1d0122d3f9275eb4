"""A client in another language can be written from `docs/api.md` alone.

`PlainClient` uses only the standard library and the `msgpack` package. The daemon is real, and reads a made-up /proc.
"""

import socket
import struct
import threading

import msgpack
import pytest

from stallwatch.config import Config, TrackerConfig
from stallwatch.daemon.service import Service
from stallwatch.probes.host import Tree
from stallwatch.probes.probe import Context

SOCKET = "daemon.sock"
WHOLE, DEGRADED = "[2/2] [UU]", "[2/1] [U_]"


class PlainClient:
    def __init__(self, path):
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(60)
        self._socket.connect(path)
        self._replies = self._socket.makefile("rb")

    def close(self):
        self._replies.close()
        self._socket.close()

    def send(self, kind, **fields):
        body = msgpack.packb({"type": kind, **fields})
        self._socket.sendall(struct.pack(">I", len(body)) + body)

    def receive(self):
        (size,) = struct.unpack(">I", self._replies.read(4))
        return msgpack.unpackb(self._replies.read(size), strict_map_key=False)  # `bytes_by_node` has integer keys

    def ask(self, kind, **fields):
        self.send(kind, **fields)
        return self.receive()


def set_array(root, state):
    """Replaces mdstat in one step, so that the daemon never reads half of it."""
    new = root / "proc/mdstat.new"
    new.parent.mkdir(exist_ok=True)
    array = f"md0 : active raid1 sdb[1] sda[0]\n      1048576 blocks super 1.2 {state}\n"
    new.write_text(f"Personalities : [raid1]\n{array}\nunused devices: <none>\n")
    new.replace(root / "proc/mdstat")


@pytest.fixture
def client(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    set_array(tmp_path, DEGRADED)
    config = Config(interval_s=0.05, tracker=TrackerConfig(close_after_s=0.2))
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(SOCKET)
        service = Service(Context(Tree(str(tmp_path)), config), listener=listener)
        thread = threading.Thread(target=service.run, daemon=True)
        thread.start()
        client = PlainClient(SOCKET)
        yield client
        client.close()
        service.stop()
        thread.join()


def test_it_says_hello_and_gets_an_answer(client):
    hello = client.ask("hello", protocol=1)
    assert (hello["type"], hello["protocol"]) == ("hello", 1) and hello["version"]
    reply = client.ask("check", duration_s=0, jobs=[])
    assert reply["type"] == "answer" and reply["answer"]["schema"] == 1
    assert [(one["case"], one["state"]) for one in reply["answer"]["verdicts"]] == [("raid-rebuild", "open")]


def test_it_gets_a_stream_of_verdicts(client, tmp_path):
    client.ask("hello", protocol=1)
    messages = [client.ask("watch", jobs=[])]
    for state in (WHOLE, DEGRADED):
        set_array(tmp_path, state)
        messages.append(client.receive())
    assert [message["type"] for message in messages] == ["verdict"] * 3
    verdicts = [message["verdict"] for message in messages]
    assert [(one["state"], one["count"]) for one in verdicts] == [("open", 1), ("closed", 1), ("open", 2)]
    assert len({one["id"] for one in verdicts}) == 1


def test_a_request_before_hello_is_refused(client):
    reply = client.ask("check")
    assert reply["type"] == "error" and "hello" in reply["message"]
