"""The fields that a secret of kind aws has besides its value, and their checks."""

import json
import re
from collections.abc import Sequence
from importlib.util import find_spec
from typing import Any

from pydantic import BaseModel, ConfigDict

from interpreter.errors import Invalid
from interpreter.models.admin import SecretRequest
from interpreter.policy import aws_calls
from interpreter.policy.destinations import Destination, UrlPattern

MAX_SESSION_POLICY_CHARS = 2048
"""STS's own limit, which holds for the policy without its white space."""
EXTRA_MISSING = "an AWS secret needs Cellblock's `aws` extra on the server: pip install '.[aws]'"
_NEED_A_ROLE = ("session_policy", "external_id", "sts_endpoint_url")
_FORMS = {
    "access_key_id": (r"(?:(?![/,])[!-~]){3,128}", "AKIA followed by 16 letters and digits"),
    "region": (r"[a-z0-9][a-z0-9-]{0,63}", "eu-west-1"),
    "role_arn": (r"arn:[\w-]+:[\w-]+:[\w-]*:[\w-]*:[!-~]+", "arn:aws:iam::123456789012:role/analyst"),
    "external_id": (r"[\w+=,.@:/-]{2,}", "a word of letters, digits and + = , . @ : / -"),
    "services": (r"[a-z0-9][a-z0-9.-]{0,63}", "s3 or dynamodb"),
}


class AwsAccess(BaseModel):
    """An AWS secret's key id, and where and how the key is used. `SecretRequest` explains each field."""

    model_config = ConfigDict(frozen=True)

    access_key_id: str
    region: str | None = None
    endpoint_url: str | None = None
    services: list[str] | None = None
    role_arn: str | None = None
    session_policy: dict[str, Any] | None = None
    external_id: str | None = None
    sts_endpoint_url: str | None = None


def _invalid(field: str, problem: str) -> Invalid:
    return Invalid("invalid_request", f"{field}: {problem}.")


def _word(field: str, text: str) -> str:
    word = text.removeprefix("\ufeff").strip()
    word = word.lower() if field in ("region", "services") else word
    form, example = _FORMS[field]
    if not re.fullmatch(form, word, re.ASCII):
        raise _invalid(field, f"it looks like {example}")
    return word


def _endpoint(field: str, url: str) -> Destination:
    try:
        to = Destination.from_url("POST", url.strip())
    except ValueError:
        to = None
    if to is None or to.target != "/":
        raise _invalid(field, "it looks like https://storage.example.com:9000, with no path or login")
    return to


def _session_policy(policy: dict[str, Any] | str) -> dict[str, Any]:
    try:
        parsed = json.loads(policy.removeprefix("\ufeff")) if isinstance(policy, str) else policy
        size = len(json.dumps(parsed, separators=(",", ":"), allow_nan=False))
    except (ValueError, RecursionError) as error:
        raise _invalid("session_policy", f"it is not JSON ({error})") from None
    if not isinstance(parsed, dict) or not parsed.get("Statement"):
        raise _invalid("session_policy", 'it is an IAM policy, which is an object with a "Statement"')
    if size > MAX_SESSION_POLICY_CHARS:
        problem = f"it has {size:,} characters, and STS takes {MAX_SESSION_POLICY_CHARS:,}"
        raise _invalid("session_policy", problem)
    return parsed


def _services(names: Sequence[str]) -> list[str]:
    services = sorted({_word("services", name) for name in names})
    if refused := next(filter(aws_calls.issues_credentials, services), None):
        raise _invalid("services", f"{refused} hands out credentials, so code may never call it")
    return services


def validated_access(request: SecretRequest) -> AwsAccess | None:
    """Return a new secret's AWS fields, tidied, or None for a plain secret. Its hosts must be valid."""
    fields = request.model_dump(include=set(AwsAccess.model_fields), exclude_none=True)
    if request.kind != "aws":
        if fields:
            raise _invalid(min(fields), 'it is for a secret with the kind "aws"')
        return None
    if find_spec("botocore") is None:
        raise _invalid("kind", EXTRA_MISSING)
    if "access_key_id" not in fields:
        raise _invalid("access_key_id", "an AWS secret needs it. The secret access key goes in value")
    if "role_arn" not in fields and (unused := [name for name in _NEED_A_ROLE if name in fields]):
        raise _invalid(unused[0], "it has an effect only with role_arn")
    for name, given in fields.items():
        if name == "session_policy":
            fields[name] = _session_policy(given)
        elif name == "services":
            fields[name] = _services(given)
        else:
            fields[name] = _word(name, given) if name in _FORMS else _endpoint(name, given).origin
    if url := fields.get("endpoint_url"):
        to = _endpoint("endpoint_url", url)
        if not any(UrlPattern.parse(host).matches_strictly(to) for host in request.hosts):
            raise _invalid("endpoint_url", f"it must be one of the secret's hosts. Add {to.authority}")
    return AwsAccess(**fields)
