"""What a reply must not show of AWS credentials."""

from interpreter.egress.aws.credentials import Credentials
from interpreter.egress.reply_filter import ReplyFilter
from interpreter.egress.scrubbing import HIDDEN, encoded_forms

CREDENTIAL_FIELDS = (b"<SecretAccessKey>", b'"SecretAccessKey"', b'"secretAccessKey"', b"secret-access-key")
"""These come before a new key, in the reply to a call that got past `aws_calls`."""
# AWS's have 20 characters. Another server's may be a word, such as admin, that real data has too.
_DISTINCTIVE_ID_CHARS = 16


def _forms(text: str) -> set[bytes]:
    # S3's errors quote the canonical request twice, the second time as bytes in hexadecimal.
    in_hex = text.encode().hex(" ").encode()
    return {*encoded_forms(text.encode()), in_hex, in_hex.upper()}


def hide_credentials(reply_filter: ReplyFilter, credentials: Credentials, placeholder: str) -> None:
    """Have a filter hide a key and its token, and show the placeholder for the key's id."""
    key_id, *secrets = credentials.values
    assert key_id is not None
    reply_filter.hide(
        _forms(key_id), placeholder.encode(), only_in_errors=len(key_id) < _DISTINCTIVE_ID_CHARS
    )
    for secret in filter(None, secrets):
        reply_filter.hide(_forms(secret), HIDDEN)
