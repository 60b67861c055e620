"""Servers on loopback for sandboxes to call, plain and with TLS."""

import gzip
import json
import os
import subprocess
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address
from typing import NamedTuple

from interpreter.egress.certificates import CertificateAuthority

# The test servers' own, and not the proxy's.
AUTHORITY = CertificateAuthority(b"origins in tests")
BLOCK = os.urandom(10**6)


class Seen(NamedTuple):
    method: str
    path: str
    headers: dict
    body: bytes


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(OSError):
            super().handle()

    def read_body(self):
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while size := int(self.rfile.readline() or b"0", 16):
            body += self.rfile.read(size + 2)[:-2]
        self.rfile.readline()
        return body

    def reply(self, body, status=200, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def stream(self, pieces):
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for piece in pieces:
            self.wfile.write(b"%x\r\n%b\r\n" % (len(piece), piece))
        self.wfile.write(b"0\r\n\r\n")

    def serve(self):
        seen = Seen(self.command, self.path, dict(self.headers), self.read_body())
        self.server.seen.append(seen)
        self.body = seen.body
        path, _, query = self.path.partition("?")
        echo = json.dumps({"headers": seen.headers, "size": len(seen.body)}).encode()
        if path in self.server.pages:
            page = self.server.pages[path]
            page(self) if callable(page) else self.reply(page, Content_Type="text/html")
        elif path.startswith("/git/"):
            self.serve_git(path.removeprefix("/git"), query, seen.body)
        elif path == "/gzip":
            self.reply(gzip.compress(echo[:30]) + gzip.compress(echo[30:]), Content_Encoding="gzip")
        elif path == "/drip":
            self.stream(bytes([byte]) for byte in echo)
        elif path == "/big":
            self.stream([BLOCK] * int(query))
        else:
            self.reply(echo, X_Seen=self.headers.get("Authorization", ""))

    do_GET = do_HEAD = do_POST = do_PUT = do_DELETE = serve

    def serve_git(self, path, query, body):
        env = {
            "PATH": os.environ["PATH"],
            "GIT_PROJECT_ROOT": self.server.git_root,
            "GIT_HTTP_EXPORT_ALL": "",
            "REQUEST_METHOD": self.command,
            "PATH_INFO": path,
            "QUERY_STRING": query,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
        }
        output = subprocess.run(
            ["git", "http-backend"], input=body, env=env, capture_output=True, check=True
        ).stdout
        head, _, content = output.partition(b"\r\n\r\n")
        self.reply(content, **dict(line.split(": ", 1) for line in head.decode().split("\r\n")))


@contextmanager
def origin(scheme="http", named=None, authority=AUTHORITY):
    """Its certificate is for `named`, or else for its address."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if scheme == "https":
            context = authority.context_for(named or ip_address("127.0.0.1"))
            server.socket = context.wrap_socket(
                server.socket, server_side=True, do_handshake_on_connect=False
            )
        server.seen, server.pages, server.port = [], {}, server.server_address[1]
        server.place = f"127.0.0.1:{server.port}"
        server.url = f"{scheme}://{named or '127.0.0.1'}:{server.port}"
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
