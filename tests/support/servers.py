"""Servers on loopback that misbehave on request. The remote benchmark uses `Web` too."""

import hashlib
import random
import re
import socket
import socketserver
import struct
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import chain, repeat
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


class Loopback(ThreadingHTTPServer):
    """Keeps connections alive, and a record of them and of the requests."""

    request_queue_size = 256

    def __init__(self, handler):
        super().__init__(("127.0.0.1", 0), handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.connections = [], []

    def process_request(self, request, address):
        self.connections.append(request)
        super().process_request(request, address)

    def server_close(self):
        super().server_close()
        for connection in self.connections:  # or a client's pool would reach this server through a port's next owner
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)


class Quiet(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *arguments):
        pass

    def handle(self):
        with suppress(OSError):
            super().handle()

    def parse_request(self):
        if parsed := super().parse_request():
            self.server.requests.append((self.path, self.headers))
        return parsed

    def answer(self, status, **headers):
        self.send_response(status)
        for name, value in headers.items():
            if value is not None:
                self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def send(self, status, body=b"", cut=None, **headers):
        """With `cut`, only that many bytes of the body are sent."""
        self.answer(status, **{"Content_Length": len(body)} | headers)
        if self.command != "HEAD":
            self.wfile.write(body[:cut])
        self.close_connection |= cut is not None

    def asked(self, size, header="Range"):
        """The start and the end of the range that is asked for, or None."""
        match = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers[header] or "")
        return match and (int(match[1]), min(int(match[2] or size) + 1, size))

    def send_range(self, data, header="Range", **headers):
        if not (asked := self.asked(len(data), header)):
            self.send(200, data, **headers)
        elif asked[0] >= len(data):
            self.send(416, Content_Range=f"bytes */{len(data)}")
        else:
            extent = f"bytes {asked[0]}-{asked[1] - 1}/{len(data)}"
            self.send(206, data[slice(*asked)], Content_Range=extent, **headers)


class Scripted(Loopback):
    """Each request is answered by the next of `answers`, which are functions of the handler. The last one repeats."""

    def __init__(self, *answers):
        super().__init__(ScriptedHandler)
        self.answers = chain(answers, repeat(answers[-1]))


class ScriptedHandler(Quiet):
    def do_GET(self):
        next(self.server.answers)(self)

    do_HEAD = do_CONNECT = do_GET


class Web(Loopback):
    """Serves a folder. Each request uses up one of `faults`: a status, "stall", a number of bytes, or a function."""

    def __init__(self, folder):
        super().__init__(Handler)
        self.folder, self.faults = Path(folder), iter(())
        self.ranges, self.latency, self.bandwidth = True, 0, None
        self.sent = []  # the size of each body


class Handler(Quiet):
    def do_GET(self):
        server, target = self.server, urlsplit(self.path)
        fault = next(server.faults, None)
        fault = fault() if callable(fault) else fault
        time.sleep(server.latency)
        path = server.folder / unquote(target.path).lstrip("/")
        if target.path == "/redirect":
            self.send(302, Location=target.query)
        elif isinstance(fault, str) and fault.isdigit():
            self.send(int(fault), Retry_After=0)
        elif not path.is_file():
            self.send(404)
        else:
            self.send_file(path, fault)

    do_HEAD = do_GET

    def send_file(self, path, fault):
        status = path.stat()
        size, asked = status.st_size, self.server.ranges and self.asked(status.st_size)
        start, stop = asked or (0, size)
        if asked and start >= size:
            return self.send(416, Content_Range=f"bytes */{size}")
        tag = hashlib.sha1(repr((size, status.st_mtime_ns)).encode()).hexdigest()
        extent = f"bytes {start}-{stop - 1}/{size}" if asked else None
        self.answer(206 if asked else 200, Content_Length=stop - start, ETag=f'"{tag}"', Content_Range=extent)
        if self.command == "HEAD":
            return
        end = stop if fault is None else min(stop, start + (3000 if fault == "stall" else fault))
        self.server.sent.append(end - start)
        due, step = time.monotonic(), 1 << 20
        with open(path, "rb") as file:
            for offset in range(start, end, step):
                length = min(step, end - offset)
                if self.server.bandwidth:
                    # A connection that was held up earns no credit.
                    due = max(due + length / self.server.bandwidth, time.monotonic() - 0.02)
                    time.sleep(max(due - time.monotonic(), 0))
                self.connection.sendfile(file, offset, length)
        self.close_connection |= end < stop
        if end < stop and fault == "stall":
            self.rfile.read(1)
        elif end < stop and end % 2:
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
