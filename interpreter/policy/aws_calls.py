"""Which AWS calls the proxy may sign. A call whose reply could be a credential is never among them.

Code chooses the service that it signs for, and a server with several services on one port may not check that.
So the host, the path and the action are each checked too, whatever the service. Nothing here does I/O.
"""

import re
from collections.abc import Collection, Iterable
from urllib.parse import parse_qsl, unquote_to_bytes

from interpreter.policy.addresses import Host
from interpreter.policy.destinations import Destination

DATA_SERVICES = frozenset(
    (
        *("s3", "s3tables", "s3vectors", "athena", "glue", "dynamodb", "redshift-data", "rds-data"),
        *("timestream", "es", "aoss", "sqs", "sns", "kinesis", "firehose", "logs", "monitoring"),
        *("bedrock", "textract", "comprehend", "translate", "rekognition", "polly", "ce", "pricing"),
        *("execute-api", "sts"),
    )
)
"""The signing names that a secret is good for, unless it lists its own."""
_CREDENTIAL_SERVICE = re.compile(
    r"iam|sso.*|awsssoportal|oidc|signin|cognito-.*|ecr(-public)?|eks-auth|rolesanywhere|codeartifact"
    r"|s3express.*|secretsmanager|ssm|lakeformation|iotcredentials"
)
_CREDENTIAL_ACTION = re.compile(
    r"Assume|Credential|Token|Password|AccessKey|ApiKey|KeyPair|Secret|Presigned|LoginProfile"
    r"|SessionEndpoint|DashboardUrl|^GetConnections?$",
    re.IGNORECASE,
)
# MinIO's and Ceph's administration is signed as S3 is, and so are S3's Access Grants. The last is SSO's.
_CREDENTIAL_PATHS = (
    *(["minio", "admin"], ["minio", "kms"], ["admin", "user"], ["admin", "metadata"]),
    ["v20180820", "accessgrantsinstance", "dataaccess"],
    ["federation", "credentials"],
)
_S3_POSTS = frozenset(("delete", "uploads", "uploadid", "restore", "select"))
_AWS_HOST = re.compile(r"(.+)\.(?:amazonaws\.com(?:\.cn)?|api\.aws)")
_QUALIFIER = re.compile(r"[a-z]{2,4}(-[a-z]+)+-[0-9]+|dualstack|vpce|fips")
_ACTION_FIELD = re.compile(
    b"(?:^|[&;])"
    + b"".join(b"(?:%c|%%[%d%d]%x)" % (c, c // 16, c // 16 - 2, c % 16) for c in b"action")
    + b"=([^&;]*)",
    re.IGNORECASE,
)
_IDENTITY_FIELD = re.compile(rb"Action=GetCallerIdentity|Version=[0-9-]{10}|")
_MAX_ACTIONS = 8
_GIVES_A_CREDENTIAL = "its reply could hand a credential to the code"


def is_aws_host(host: Host) -> bool:
    """Return whether a host, or a pattern of hosts, is in one of AWS's own domains."""
    return bool(_AWS_HOST.fullmatch(str(host)))


def issues_credentials(service: str) -> bool:
    """Return whether a service is one that hands out credentials, by its signing name or its host's."""
    return bool(_CREDENTIAL_SERVICE.fullmatch(service))


def _service_of(host: Host) -> str:
    """Return the service that one of AWS's own host names is for, or "" for any other host."""
    labels = found[1].split(".") if (found := _AWS_HOST.fullmatch(str(host))) else []
    named = [label for label in labels if not _QUALIFIER.fullmatch(label)]
    return named[-1].removesuffix("-fips") if named else ""


def _query(to: Destination) -> str:
    return (to.target or "").partition("?")[2]


def _refusal_by_place(to: Destination) -> str | None:
    named = _service_of(to.host)
    if issues_credentials(named):
        return f"it calls {named}, and {_GIVES_A_CREDENTIAL}"
    # At AWS's own S3, a path is only a bucket and a key.
    if re.fullmatch(r"s3(?!-control|-outposts)(-.+)?", named):
        return None
    path = [part for part in to.loose_path if part != "."]
    if any(path[: len(prefix)] == prefix for prefix in _CREDENTIAL_PATHS):
        return f"it calls the server's administration, and {_GIVES_A_CREDENTIAL}"
    # S3 takes these as part of a key, but other servers resolve them.
    if ".." in path and any(prefix[-1] in path for prefix in _CREDENTIAL_PATHS):
        return "its path has .. in it, and so cannot be checked"
    return None


def refusal_if_unsigned(to: Destination, targets: Iterable[bytes]) -> str | None:
    """Return why a request that the proxy does not sign may not go to an AWS secret's host, or else None.

    Cognito, SSO and some of STS's calls give credentials without any signature.
    """
    if _service_of(to.host) == "sts":
        return f"it calls sts without the secret, and {_GIVES_A_CREDENTIAL}"
    return _refusal_by_place(to) or refusal_by_action("", to, targets, b"")


def refusal_by_address(service: str, to: Destination, services: Collection[str]) -> str | None:
    """Return why a request may not be signed for a service, as far as its URL tells, or else None."""
    if issues_credentials(service):
        return f"it calls {service}, and {_GIVES_A_CREDENTIAL}"
    if service not in services:
        return f"it is signed for {service}, which is not among the secret's services"
    if _service_of(to.host) == "sts" and service != "sts":
        return f"it goes to STS, but is signed for {service}"
    if service == "s3":
        names = {name.lower() for name, _ in parse_qsl(_query(to), keep_blank_values=True)}
        if "session" in names:
            return f"it calls CreateSession, and {_GIVES_A_CREDENTIAL}"
        if str(to.method).upper() == "POST" and names.isdisjoint(_S3_POSTS):
            return "it is signed for s3, but is none of S3's calls for objects"
    return _refusal_by_place(to)


def refusal_by_action(service: str, to: Destination, targets: Iterable[bytes], body: bytes) -> str | None:
    """Return why the action that a request names may not be signed, or else None.

    `targets` are its X-Amz-Target headers. `body` is empty if it is an object's data.
    """
    forms = (_query(to).encode("latin-1"), body)
    actions = [target.rpartition(b".")[2] for target in targets]
    # The CBOR protocol posts to /service/NAME/operation/ACTION.
    if service != "s3" and to.method != "GET" and to.loose_path[-4::2] == ["service", "operation"]:
        actions.append(to.loose_path[-1].encode())
    is_only_in_forms = not actions
    for form in forms:
        for found in _ACTION_FIELD.finditer(form):
            actions.append(unquote_to_bytes(found[1]))
            if len(actions) > _MAX_ACTIONS:
                return "it names too many actions"
    for action in actions:
        if _CREDENTIAL_ACTION.search(name := action.decode("latin-1")):
            return f"it calls {re.sub(r'[^A-Za-z0-9]', '', name[:80])}, and {_GIVES_A_CREDENTIAL}"
    if service == "sts":
        fields = (field for form in forms for field in form.split(b"&", _MAX_ACTIONS))
        if not (actions and is_only_in_forms and all(map(_IDENTITY_FIELD.fullmatch, fields))):
            return "of STS, code may call only GetCallerIdentity"
    return None
