"""Storage for `training.py` that is as slow as its panel says: a FUSE daemon, and an object store on loopback."""

import ctypes
import errno
import os
import socket
import struct
import threading
import time

LOOKUP, FORGET, GETATTR, OPEN, READ, INIT, INTERRUPT, BATCH_FORGET = 1, 2, 3, 14, 15, 26, 36, 42


def _attributes(node):
    mode = 0o40555 if node == 1 else 0o100444
    return struct.pack("=QQ44xII16x4x", node, 64 << 20, mode, 1)


def fuse(panel, folder, ready):
    """Any name in it is a file of zeros."""
    device = os.open("/dev/fuse", os.O_RDWR)
    options = f"fd={device},rootmode=40000,user_id=0,group_id=0,allow_other".encode()
    assert not ctypes.CDLL(None).mount(b"stallwatch-test", os.fsencode(folder), b"fuse.slowfs", 0, options)
    ready()
    while True:
        request = os.read(device, 1 << 18)
        operation, unique, node = struct.unpack_from("=4xIQQ", request)
        if operation in (FORGET, INTERRUPT, BATCH_FORGET):
            continue
        reply = {
            INIT: struct.pack("=4I4xI40x", 7, 31, 1 << 17, 0, 1 << 16),
            LOOKUP: struct.pack("=4Q8x", 2, 0, 3600, 3600) + _attributes(2),
            GETATTR: struct.pack("=Q8x", 3600) + _attributes(node),
            OPEN: bytes(16),
        }.get(operation)
        if operation == READ:
            reply = bytes(struct.unpack_from("=I", request, 56)[0])
            _delay(panel)
        head = struct.pack("=IiQ", 16 + len(reply or b""), -errno.ENOSYS * (reply is None), unique)
        os.write(device, head + (reply or b""))


def _delay(panel):
    if panel.server_s:
        time.sleep(panel.server_s)


def store(panel, port_file, ready):
    def serve(link):
        link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while link.recv(3):
            _delay(panel)
            link.sendall(bytes(1 << 16))

    listener = socket.create_server(("127.0.0.1", 0))
    with open(port_file, "w") as file:
        file.write(str(listener.getsockname()[1]))
    ready()
    while True:
        threading.Thread(target=serve, args=(listener.accept()[0],)).start()
