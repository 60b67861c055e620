"""An S3 server that checks signatures, and moto for AWS's other services, both on loopback."""

import datetime
import os
import secrets
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from ipaddress import ip_address
from pathlib import Path
from types import SimpleNamespace

import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from tests.support.origin import AUTHORITY
from tests.support.stores import free_port, minio_path
from tests.support.tls import write_key

KEY_ID, KEY = "AKIATESTSONLY0000001", f"{secrets.token_hex(10)}/+{secrets.token_hex(9)}"
ROLE = "arn:aws:iam::123456789012:role/analyst"
_SESSION = boto3.Session()


def client(service, url, key_id=KEY_ID, key=KEY, verify=None, **config):
    """A client that is told everything, so that it looks nothing up."""
    config = Config(**{"proxies": {}, "retries": {"total_max_attempts": 1}, **config})
    keys = {"aws_access_key_id": key_id, "aws_secret_access_key": key}
    return _SESSION.client(service, "us-east-1", endpoint_url=url, verify=verify, config=config, **keys)


def write_certificate(folder):
    """Write a key and a certificate for 127.0.0.1, from the origins' authority, under MinIO's names."""
    key, now = write_key(folder / "private.key"), datetime.datetime.now(datetime.UTC)
    issuer = x509.load_pem_x509_certificate(AUTHORITY.certificate.encode())
    name, day = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(issuer.subject, name, key.public_key(), 2, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer.public_key()), False)
        .sign(AUTHORITY._key, hashes.SHA256())
    )
    (folder / "public.crt").write_bytes(certificate.public_bytes(serialization.Encoding.PEM))


class S3Server:
    """MinIO, as a context. Its root user has `KEY`. It has an STS too, which enforces session policies."""

    def __init__(self, scheme="https"):
        self.place = f"127.0.0.1:{free_port()}"
        self.url = f"{scheme}://{self.place}"

    def __enter__(self):
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="s3-")))
            for name in ("certs", "data"):
                (folder / name).mkdir()
            if self.url.startswith("https"):
                write_certificate(folder / "certs")
            (folder / "ca.pem").write_text(AUTHORITY.certificate)
            env = {"MINIO_ROOT_USER": KEY_ID, "MINIO_ROOT_PASSWORD": KEY, "HOME": str(folder)}
            env |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CI_CD": "on"}
            options = ["--quiet", f"--address={self.place}", f"--certs-dir={folder / 'certs'}"]
            log = stack.enter_context((folder / "log").open("wb"))
            process = subprocess.Popen(
                [minio_path(), "server", *options, folder / "data"],
                env={**env, "PATH": os.environ["PATH"]},
                stdout=log,
                stderr=log,
            )
            stack.callback(process.wait)
            stack.callback(process.kill)
            self.client = client("s3", self.url, verify=str(folder / "ca.pem"))
            deadline = time.monotonic() + 100
            while process.poll() is None and time.monotonic() < deadline:
                with suppress(BotoCoreError, ClientError):
                    self.client.list_buckets()
                    self._stack = stack.pop_all()
                    return self
                time.sleep(0.1)
            raise RuntimeError(f"MinIO did not start:\n{(folder / 'log').read_text()}")

    def __exit__(self, *_):
        self._stack.close()

    def new_bucket(self):
        self.client.create_bucket(Bucket=(name := f"b{secrets.token_hex(6)}"))
        return name

    def read(self, bucket, key):
        return self.client.get_object(Bucket=bucket, Key=key)["Body"].read()


@contextmanager
def moto_server():
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        place = f"127.0.0.1:{server.get_host_and_port()[1]}"
        yield SimpleNamespace(place=place, url=f"http://{place}")
    finally:
        server.stop()


def aws_secret(server, **fields):
    """The request that sets an AWS secret for a server."""
    return {"kind": "aws", "access_key_id": KEY_ID, "value": KEY, "hosts": [server.place], **fields}
