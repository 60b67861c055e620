"""The server's own certificate authority, which only its sandboxes trust."""

import hmac
import ssl
import tempfile
from datetime import UTC, datetime, timedelta
from functools import lru_cache

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from interpreter.policy.addresses import Host

_NAME = x509.Name.from_rfc4514_string("CN=Cellblock egress proxy")
_CACHED_CONTEXTS = 256
_PEM = serialization.Encoding.PEM


def _key_usage(*, signs_certificates: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        True, False, False, False, False, signs_certificates, signs_certificates, False, False
    )


class CertificateAuthority:
    """The issuer of the certificates with which the proxy intercepts TLS."""

    def __init__(self, server_key: bytes) -> None:
        """Derive the CA from the server's key, so that it needs no file and is the same after every start."""
        seed = hmac.digest(server_key, b"cellblock egress authority 1", "sha256")
        self._key = ec.derive_private_key(int.from_bytes(seed[:31]) + 1, ec.SECP256R1())
        public, validity = (
            self._key.public_key(),
            (datetime(2020, 1, 1, tzinfo=UTC), datetime(2120, 1, 1, tzinfo=UTC)),
        )
        self.certificate = (
            x509.CertificateBuilder(_NAME, _NAME, public, 1, *validity)
            .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
            .add_extension(_key_usage(signs_certificates=True), critical=True)
            .add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)
            .sign(self._key, hashes.SHA256(), ecdsa_deterministic=True)
            .public_bytes(_PEM)
            .decode()
        )
        self._cached_context = lru_cache(_CACHED_CONTEXTS)(self._issue)

    def context_for(self, host: Host) -> ssl.SSLContext:
        """Return a server-side TLS context with a certificate for `host`, cached for the day."""
        return self._cached_context(
            host, datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0)
        )

    def _issue(self, host: Host, today: datetime) -> ssl.SSLContext:
        key, week = ec.generate_private_key(ec.SECP256R1()), timedelta(days=7)
        name = x509.DNSName(host) if isinstance(host, str) else x509.IPAddress(host)
        subject = x509.Name.from_rfc4514_string("O=Cellblock")
        certificate = (
            x509.CertificateBuilder(
                _NAME, subject, key.public_key(), x509.random_serial_number(), today - week, today + week
            )
            .add_extension(x509.SubjectAlternativeName([name]), critical=False)
            .add_extension(_key_usage(signs_certificates=False), critical=True)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), False)
            .sign(self._key, hashes.SHA256())
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        # The ssl module loads from a path only. This file has no name in any folder.
        with tempfile.TemporaryFile(buffering=0) as file:
            file.write(certificate.public_bytes(_PEM))
            file.write(
                key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
            )
            context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
        return context
