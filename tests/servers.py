"""Servers on loopback that misbehave on request. The remote benchmark uses the first too."""

import hashlib
import random
import socket
import socketserver
import struct
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit


@contextmanager
def serving(server):
    thread = threading.Thread(target=server.serve_forever, args=(0.01,))
    thread.start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
        thread.join()


def reset(connection):
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()


class Web(ThreadingHTTPServer):
    """Serves a folder. Each request uses up one of `faults`: a status, "stall", a number of bytes, or a function."""

    request_queue_size = 128

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.url = Path(folder), f"http://127.0.0.1:{self.server_port}"
        self.faults, self.requests = iter(()), []
        self.ranges, self.latency, self.bandwidth = True, 0, None


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def answer(self, status, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def do_GET(self):
        server, target = self.server, urlsplit(self.path)
        server.requests.append((self.path, self.headers))
        fault = next(server.faults, None)
        fault = fault() if callable(fault) else fault
        time.sleep(server.latency)
        path = server.folder / unquote(target.path).lstrip("/")
        with suppress(OSError):
            if target.path == "/redirect":
                self.answer(302, Location=target.query, Content_Length=0)
            elif isinstance(fault, str) and fault.isdigit():
                self.answer(int(fault), Retry_After=0, Content_Length=0)
            elif not path.is_file():
                self.answer(404, Content_Length=0)
            else:
                self.send_file(path, fault)

    def send_file(self, path, fault):
        status = path.stat()
        size, asked = status.st_size, self.headers["Range"] if self.server.ranges else None
        start = int(asked[6:].partition("-")[0]) if asked else 0
        tag = hashlib.sha1(repr((size, status.st_mtime_ns)).encode()).hexdigest()
        extent = {"Content_Range": f"bytes {start}-{size - 1}/{size}"} if asked else {}
        self.answer(206 if asked else 200, Content_Length=size - start, ETag=f'"{tag}"', **extent)
        end = size if fault is None else min(size, start + (3000 if fault == "stall" else fault))
        began, step = time.monotonic(), 1 << 20
        with open(path, "rb") as file:
            for offset in range(start, end, step):
                self.connection.sendfile(file, offset, min(step, end - offset))
                if self.server.bandwidth:
                    # A connection that was held up earns no credit.
                    began = max(began + step / self.server.bandwidth, time.monotonic() - 0.02)
                    time.sleep(max(began - time.monotonic(), 0))
        if fault == "stall":
            self.rfile.read(1)
        elif end < size and end % 2:
            reset(self.connection)


class Cutter(socketserver.ThreadingTCPServer):
    """Relays to a local port, and cuts each connection at a random byte below `most`."""

    daemon_threads = True
    block_on_close = False

    def __init__(self, port, most):
        super().__init__(("127.0.0.1", 0), Relay)
        self.port, self.most, self.rng, self.cuts = port, most, random.Random(0), 0
        self.url = f"http://127.0.0.1:{self.server_address[1]}"


class Relay(socketserver.BaseRequestHandler):
    def handle(self):
        def forward():
            with suppress(OSError):
                while data := self.request.recv(1 << 16):
                    upstream.sendall(data)

        left = self.server.rng.randrange(1000, self.server.most)
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server.port)) as upstream:
            threading.Thread(target=forward, daemon=True).start()
            while left > 0 and (data := upstream.recv(1 << 16)):
                self.request.sendall(data[:left])
                left -= len(data)
            self.server.cuts += left < 0
