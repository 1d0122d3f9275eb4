"""A plain HTTP server for a guest, which reads each reply from a device: `array_server.py DEVICE PORT`.

An emulated CPU's speed varies, so a fixed sleep stands for the time on a GPU.
"""

import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from support.training import reader

MODEL_S, READS = 0.3, 2
read = reader(sys.argv[1], READS)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.reply(b"ok")

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        read()
        time.sleep(MODEL_S)
        self.reply(b'{"text": "hello"}')

    def reply(self, body):
        self.send_response_only(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    Path("/proc/self/comm").write_text("model-server")
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2])), Handler).serve_forever()
