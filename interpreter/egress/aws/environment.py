"""The environment variables by which AWS's libraries find a session's placeholders, region and endpoint."""

from collections.abc import Sequence

from interpreter.egress.placeholders import placeholder
from interpreter.policy.secrets import AwsSecret

DEFAULT_REGION = "us-east-1"
ANY_SECRET = ""
"""The name behind the placeholder in AWS_ACCESS_KEY_ID, which stands for the secret of the request's host."""
MAIN_SECRET = "AWS"


def main_secret(secrets: Sequence[AwsSecret]) -> AwsSecret | None:
    """Return the secret that code gets without choosing: the only one, or else the one named AWS."""
    return next((secret for secret in secrets if len(secrets) == 1 or secret.name == MAIN_SECRET), None)


def _variables(prefix: str, key: str, secret: AwsSecret | None) -> dict[str, str]:
    endpoint = secret and secret.access.endpoint_url
    return {
        f"{prefix}_ACCESS_KEY_ID": key,
        f"{prefix}_SECRET_ACCESS_KEY": key,
        f"{prefix}_REGION": (secret and secret.access.region) or DEFAULT_REGION,
        **({f"{prefix}_ENDPOINT_URL": endpoint} if endpoint else {}),
    }


def variables(seed: str, secrets: Sequence[AwsSecret]) -> dict[str, str]:
    """Return the standard variables, and a like set under each secret's name. With no secrets, none."""
    if not secrets:
        return {}
    env: dict[str, str] = {}
    for secret in secrets:
        env |= _variables(secret.name, placeholder(seed, secret.name), secret)
    env |= _variables("AWS", placeholder(seed, ANY_SECRET), main_secret(secrets))
    return env | {"AWS_DEFAULT_REGION": env["AWS_REGION"], "AWS_EC2_METADATA_DISABLED": "true"}
