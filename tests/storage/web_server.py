"""A loopback HTTP server for the files of a folder."""

import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


class WebServer(ThreadingHTTPServer):
    """`rule` takes a request's method and path, and returns the status of an error, or None to serve it."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder = folder
        self.host = f"127.0.0.1:{self.server_port}"
        self.has_ranges = True
        self.requests = []
        self.rule = lambda method, path: None


class _Handler(BaseHTTPRequestHandler):
    def serve(self):
        self.server.requests.append((self.path, self.headers))
        path = urlsplit(self.path).path
        file = self.server.folder / path.lstrip("/")
        status = self.server.rule(self.command, path) or (200 if file.is_file() else 404)
        body = file.read_bytes() if status == 200 else b""
        span = re.findall(r"\d+", self.headers.get("Range", ""))
        if status == 200 and span and self.server.has_ranges:
            status = 206
            body = body[int(span[0]) : int(span[1]) + 1]
        with suppress(ConnectionError):  # the client may want the headers alone
            self.send_response_only(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = serve


@contextmanager
def web_server(folder):
    with WebServer(folder) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
