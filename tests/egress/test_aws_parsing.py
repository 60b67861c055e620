"""The parts of AWS signing that do no I/O."""

from contextlib import suppress
from hashlib import sha256
from urllib.parse import unquote_to_bytes

import pytest
from hypothesis import given
from hypothesis import strategies as st

from interpreter.egress.aws.chunks import ChunkResigner
from interpreter.egress.aws.client_signature import find_signature
from interpreter.egress.aws.signing import canonical_target
from interpreter.egress.ranges import ByteRange
from interpreter.egress.reply_filter import ReplyFilter
from interpreter.egress.request_record import EgressError
from interpreter.policy import aws_calls
from interpreter.policy.destinations import Destination


def refusal(service, url, body=b"", target=None, method="POST"):
    to, services = Destination.from_url(method, url), {*aws_calls.DATA_SERVICES, service}
    by_address = aws_calls.refusal_by_address(service, to, services)
    return by_address or aws_calls.refusal_by_action(service, to, [target] if target else [], body)


HOST, IDENTITY = "https://a.example", b"Action=GetCallerIdentity&Version=2011-06-15"


@pytest.mark.parametrize(
    "call",
    [
        *(
            (name, HOST)
            for name in ("iam", "cognito-identity", "awsssoportal", "ecr", "s3express", "eks-auth")
        ),
        ("sts", HOST, b"Action=GetFederationToken"),
        ("sts", HOST, b"Action=GetNewThing"),
        ("sts", HOST),
        ("sts", f"{HOST}/?Action=GetCallerIdentity", b"--form\r\nAction\r\n"),
        ("sts", HOST, IDENTITY, b"Sts.Other"),
        ("sqs", HOST, b"a=b&%41cti%6Fn=%41ssumeRole"),
        ("sqs", f"{HOST}/?Action=CreateAccessKey", IDENTITY),
        ("sqs", HOST, b"{}", b"AWSCognitoIdentityService.GetCredentialsForIdentity"),
        ("sqs", f"{HOST}/service/Registry/operation/GetAuthorizationToken"),
        ("sqs", HOST, b"Action=A&" * 99),
        ("sqs", "https://sts-fips.us-east-1.amazonaws.com"),
        ("sqs", "https://portal.sso.eu-west-1.amazonaws.com/federation/credentials"),
        ("athena", HOST, b"{}", b"AmazonAthena.CreatePresignedNotebookUrl"),
        ("glue", HOST, b"{}", b"AWSGlue.GetConnection"),
        ("s3", f"{HOST}/?%73ession=", b"", None, "GET"),
        ("s3", f"{HOST}/v20180820/accessgrantsinstance/dataaccess", b"", None, "GET"),
        ("s3", f"{HOST}//MinIO/./%61dmin/v3/x", b"", None, "PUT"),
        ("s3", f"{HOST}/a/../admin/user", b"", None, "GET"),
        ("s3", f"{HOST}/bucket"),
    ],
)
def test_a_call_that_could_give_a_credential_is_refused_in_any_scope_and_spelling(call):
    assert refusal(*call)


@pytest.mark.parametrize(
    "call",
    [
        ("sts", "https://sts.amazonaws.com", IDENTITY),
        ("s3", "https://iam.s3.dualstack.eu-west-1.amazonaws.com/session/token?uploads"),
        ("s3", f"{HOST}/bucket/operation/secret.csv?prefix=session", b"", None, "GET"),
        ("s3", f"{HOST}/bucket/service/a/operation/tokens.csv", b"", None, "GET"),
        ("s3", "https://lake.s3.amazonaws.com/admin/user/a.csv", b"", None, "GET"),
        ("dynamodb", HOST, b'{"Action": "AssumeRole"}', b"DynamoDB_20120810.PutItem"),
        ("sns", HOST, b"Action=Publish&Message=Action%3DAssumeRole"),
    ],
)
def test_calls_for_data_are_not(call):
    assert refusal(*call) is None


def test_calls_that_give_credentials_with_no_signature_are_refused_too():
    def is_refused(url, *targets):
        return bool(aws_calls.refusal_if_unsigned(Destination.from_url("POST", url), targets))

    assert all(
        is_refused(f"https://{name}.eu-west-1.amazonaws.com") for name in ("sts", "cognito-idp", "oidc")
    )
    assert is_refused(f"{HOST}/federation/credentials")
    assert not is_refused("https://open-data.s3.amazonaws.com/a.csv")


def joined(*words):
    return st.lists(st.sampled_from(words), max_size=14).map("".join)


@given(joined(*"a/+%&=?~é\xff", "%2F", "%20", "%zz"), st.sampled_from(["s3", "sqs"]))
def test_a_canonical_target_is_stable_and_names_the_same_path(rest, service):
    canonical = canonical_target(target := f"/{rest}", service)
    assert canonical.isascii()
    assert canonical_target(canonical, service) == canonical
    paths = [unquote_to_bytes(each.partition("?")[0].encode("latin-1")) for each in (target, canonical)]
    assert paths[0] == paths[1]


@given(
    joined("AWS4-HMAC-SHA256 ", "AWS ", "Credential=", "SignedHeaders=", "k", "/20200101/r/s3", *"/,:;\xff"),
    joined("X-Amz-Credential=", "AWSAccessKeyId=", "Expires=", "X-Amz-Date=", "9" * 400, *"&k=%/"),
)
def test_any_signature_is_read_or_refused(header, query):
    if signature := find_signature(f"/?{query}", [(b"Authorization", header.encode("latin-1"))]):
        with suppress(EgressError):
            assert signature.region_and_service()[1] == "s3"


def resign(body, step):
    resigner = ChunkResigner(lambda _, *digests: digests[-1])
    fed = [resigner.feed(body[start : start + step]) for start in range(0, len(body), step)]
    return b"".join(fed) + resigner.finish()


@given(
    st.lists(st.binary(min_size=1, max_size=99), max_size=4), st.booleans(), st.integers(1, 300), st.data()
)
def test_chunks_keep_their_data_however_they_arrive_and_damage_is_refused(chunks, has_trailer, step, data):
    def encoded(sign):
        body = b"".join(b"%x;chunk-signature=%b\r\n%b\r\n" % (len(c), sign(c), c) for c in chunks)
        trailer = b"sum:a\r\nx-amz-trailer-signature:%b\r\n" % sign(b"sum:a\n")
        return body + b"0;chunk-signature=%b\r\n%b\r\n" % (sign(b""), trailer * has_trailer)

    body = encoded(lambda _: b"0" * 64)
    assert resign(body, step) == encoded(lambda chunk: sha256(chunk).hexdigest().encode())
    at = data.draw(st.integers(0, len(body) - 1))
    with suppress(EgressError):
        assert len(resign(body[:at] + body[at + 1 :], step)) == len(body) - 1


@pytest.mark.parametrize("start", [b"100001;chunk-signature=%b\r\n" % (b"0" * 64), b"1" * 200])
def test_a_chunk_that_is_too_large_to_hold_is_refused_at_once(start):
    with pytest.raises(EgressError):
        ChunkResigner(None).feed(start)


BOUND = st.none() | st.integers(0, 150)


@given(joined("the-secret", "the-", "secret", "0123456789"), BOUND, BOUND, st.integers(1, 99))
def test_a_range_is_that_part_of_the_masked_whole(text, first, last, step):
    def part(data, first, last):
        start = max(len(data) - last, 0) if first is None else first
        return start, data[start : None if None in (first, last) else last + 1]

    header = "bytes={}-{}".format(*("" if bound is None else bound for bound in (first, last)))
    if (wanted := ByteRange.parse([(b"Range", header.encode())])) is None:
        assert first == last or first > last
        return
    (reply_filter := ReplyFilter()).hide([b"the-secret"], b"")
    wider = ByteRange.parse([(b"Range", wanted.widened(reply_filter.margin))])
    start, sent = part(text.encode(), wider.first, wider.last)
    got = b""
    if sent:
        cut = wanted.cut([(b"Content-Range", b"bytes %d-%d/%d" % (start, start + len(sent) - 1, len(text)))])
        masker = reply_filter.masker()
        pieces = [masker.feed(sent[at : at + step]) for at in range(0, len(sent), step)]
        got = b"".join(map(cut.take, [*pieces, masker.finish()]))
        assert cut.is_empty == (not got)
    assert got == part(text.replace("the-secret", "*" * 10).encode(), first, last)[1]
