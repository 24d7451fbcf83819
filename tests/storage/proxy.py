"""A loopback proxy in front of an emulator, which answers some requests as a real store may."""

import http.client
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

LOSE = object()  # the request is carried out, and its answer never arrives


class Request(NamedTuple):
    method: str
    path: str
    query: dict
    headers: dict


class Answer(NamedTuple):
    status: int
    body: str = ""
    headers: tuple = ()


def error(status, code=""):
    """In a form that the clients of all three stores understand."""
    body = f'<?xml version="1.0"?><Error><Code>{code}</Code><Message>injected</Message></Error>'
    return Answer(status, body, (("x-ms-error-code", code), ("Content-Type", "application/xml")))


class Proxy(ThreadingHTTPServer):
    """`rule` takes a Request, and returns an Answer, LOSE, or None to pass it on."""

    request_queue_size = 128

    def __init__(self, port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = port
        self.requests = []
        self.rule = lambda request: None

    def first(self, count, matches, answer):
        """Gives this answer to the next few requests that match. Returns the list that will hold them."""
        met = []

        def rule(request):
            if len(met) < count and matches(request):
                met.append(request)
                return answer
            return None

        self.rule = rule
        return met


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url = urlsplit(self.path)
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Request(self.command, unquote(url.path), dict(parse_qsl(url.query, keep_blank_values=True)), headers)
        self.server.requests.append(request)
        answer = self.server.rule(request)
        if isinstance(answer, Answer):
            self.reply(answer.status, answer.headers, answer.body.encode())
            return
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
        upstream.request(self.command, self.path, body, {name: headers[name] for name in headers.keys() - {"expect"}})
        response = upstream.getresponse()
        content = response.read()
        upstream.close()
        if answer is LOSE:
            self.close_connection = True
        else:
            self.reply(response.status, response.getheaders(), content)

    def reply(self, status, headers, content):
        self.send_response_only(status)
        is_head = self.command == "HEAD"
        for name, value in headers:
            if name.lower() not in ("transfer-encoding", "connection") and (
                is_head or name.lower() != "content-length"
            ):
                self.send_header(name, value)
        if not is_head:
            self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(b"" if is_head else content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve


@contextmanager
def proxy_to(port):
    with Proxy(port) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        yield proxy
        proxy.shutdown()
