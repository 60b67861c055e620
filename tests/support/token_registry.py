"""A registry as public ones are run: over HTTPS, with bearer tokens from a service of its own."""

import base64
import json
import ssl
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

import jwt

from tests.support.registry import LOGIN_HEADER, serving
from tests.support.tls import tls_settings

_NAME = "tests"


class _TokenHandler(BaseHTTPRequestHandler):
    """Lets anyone pull from `public/`, and the tests' user from anywhere."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        login = self.headers.get("Authorization")
        if login not in (None, LOGIN_HEADER):
            self.send_error(401)
            return
        wanted = (scope.split(":")[1] for scope in parse_qs(urlsplit(self.path).query).get("scope", []))
        allowed = [name for name in wanted if login or name.startswith("public/")]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"token": self.server.token_for(allowed)}).encode())


class _TokenService(ThreadingHTTPServer):
    def __init__(self, certificate, key):
        super().__init__(("127.0.0.1", 0), _TokenHandler)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, key)
        self.socket = context.wrap_socket(self.socket, server_side=True)
        self._key, self._certificate = key.read_text(), ssl.PEM_cert_to_DER_cert(certificate.read_text())

    def token_for(self, repositories):
        access = [{"type": "repository", "name": name, "actions": ["pull"]} for name in repositories]
        claims = {"iss": _NAME, "aud": _NAME, "exp": int(time.time()) + 300, "access": access}
        return jwt.encode(claims, self._key, "ES256", {"x5c": [base64.b64encode(self._certificate).decode()]})


@contextmanager
def with_tokens(registry, folder):
    """Serve a `Registry`'s images in that way too. Yield the host, and the certificate to trust."""
    certificate, key = tls_settings(folder).values()
    with _TokenService(certificate, key) as service:
        threading.Thread(target=service.serve_forever, args=[0.02], daemon=True).start()
        token = {
            "realm": f"https://127.0.0.1:{service.server_port}/token",
            "service": _NAME,
            "issuer": _NAME,
            "rootcertbundle": str(certificate),
        }
        tls = {"certificate": str(certificate), "key": str(key)}
        try:
            with serving(folder, registry.folder, auth={"token": token}, tls=tls) as port:
                yield f"127.0.0.1:{port}", certificate
        finally:
            service.shutdown()
