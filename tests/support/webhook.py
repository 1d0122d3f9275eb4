"""A chat's webhook on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer


class Webhook(HTTPServer):
    """Keeps the messages that it is sent. It first answers with each of `failures`."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.messages, self.failures = [], []


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        assert (self.path, self.headers["Content-Type"]) == ("/hooks/secret", "application/json")
        status = self.server.failures.pop(0) if self.server.failures else 200
        if status == 200:
            self.server.messages.append(message)
        self.send_response(status)
        self.end_headers()
        self.wfile.write(b"ok")


def start_webhook(stage, url_file):
    """Serves until the stage ends, and writes its URL to a file."""
    server = stage.enter_context(Webhook())
    threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
    stage.callback(server.shutdown)
    server.url_file = url_file
    url_file.write_text(f"http://127.0.0.1:{server.server_port}/hooks/secret\n")
    return server
