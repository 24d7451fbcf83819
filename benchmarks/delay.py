"""A loopback proxy that holds back each answer: `python -m benchmarks.delay PORT SERVER_PORT MILLISECONDS`."""

import socket
import sys
import threading
import time
from contextlib import suppress


def _pump(source: socket.socket, target: socket.socket, seconds: float) -> None:
    buffer = memoryview(bytearray(1 << 20))
    with suppress(OSError):
        while True:
            count = source.recv_into(buffer)
            if not count:
                break
            if bytes(buffer[:7]) == b"HTTP/1.":
                time.sleep(seconds)
            target.sendall(buffer[:count])
        target.shutdown(socket.SHUT_WR)


def main(port: int, server_port: int, milliseconds: int) -> None:
    with socket.create_server(("127.0.0.1", port), backlog=512) as listener:
        while True:
            client = listener.accept()[0]
            server = socket.create_connection(("127.0.0.1", server_port))
            for route in ((client, server, 0), (server, client, milliseconds / 1000)):
                route[1].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=_pump, args=route, daemon=True).start()


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
