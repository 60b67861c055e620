"""What a reply must not show of AWS credentials."""

from interpreter.egress.aws.credentials import Credentials
from interpreter.egress.reply_filter import ReplyFilter
from interpreter.egress.scrubbing import HIDDEN, encoded_forms

CREDENTIAL_FIELDS = (b"<SecretAccessKey>", b'"SecretAccessKey"', b'"secretAccessKey"', b"secret-access-key")
"""These come before a new key, in the reply to a call that got past `aws_calls`."""
# AWS's have 20 characters. Another server's may be a word, such as admin, that real data has too.
_DISTINCTIVE_ID_CHARS = 16


def _hide_in_hex(reply_filter: ReplyFilter, text: str) -> None:
    """S3's errors quote the canonical request twice, the second time as bytes in hexadecimal."""
    digits = text.encode().hex(" ").encode()
    reply_filter.hide([digits, digits.upper()], HIDDEN, only_in_errors=True)


def hide_signature(reply_filter: ReplyFilter, signature: str) -> None:
    """Have a filter hide a request's signature, with which it could be sent again from elsewhere."""
    reply_filter.hide([signature.encode()], HIDDEN)
    _hide_in_hex(reply_filter, signature)


def hide_credentials(reply_filter: ReplyFilter, credentials: Credentials, placeholder: str) -> None:
    """Have a filter hide a key and its token, and show the placeholder for the key's id."""
    key_id = credentials.access_key_id.encode()
    is_common = len(key_id) < _DISTINCTIVE_ID_CHARS
    reply_filter.hide(encoded_forms(key_id), placeholder.encode(), only_in_errors=is_common)
    for secret in filter(None, (credentials.secret_access_key, credentials.session_token)):
        reply_filter.hide(encoded_forms(secret.encode()), HIDDEN)
    for text in filter(None, credentials.values):
        _hide_in_hex(reply_filter, text)
