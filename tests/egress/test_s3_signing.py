"""boto3 and plain requests through the proxy, against an S3 server that checks signatures."""

import base64
import gzip
import os
import zlib
from hashlib import sha256

import pytest
from botocore.exceptions import ClientError

from tests.support import aws
from tests.support.aws import KEY, aws_secret

pytestmark = pytest.mark.slow


@pytest.fixture
def bucket(gateway, s3):
    gateway.set_secret(aws_secret(s3))
    return s3.new_bucket()


def test_keys_and_headers_of_any_spelling_are_signed_as_the_server_reads_them(gateway, s3, bucket):
    client = gateway.client("s3", s3)
    for key in ("a b", "a+b", "a%2Fb", "é/日本.csv", "a=b&c?d#e", "~!$'()*,;:@[]", "x..y/z"):
        client.put_object(Bucket=bucket, Key=key, Body=key.encode(), Metadata={"note": "two  spaces"})
        assert (
            s3.read(bucket, key) == client.get_object(Bucket=bucket, Key=key)["Body"].read() == key.encode()
        )
        assert [o["Key"] for o in client.list_objects_v2(Bucket=bucket, Prefix=key)["Contents"]] == [key]
    client.copy_object(Bucket=bucket, Key="copy", CopySource={"Bucket": bucket, "Key": "é/日本.csv"})
    assert client.head_object(Bucket=bucket, Key="copy")["ContentLength"] == len("é/日本.csv".encode())
    assert client.delete_objects(Bucket=bucket, Delete={"Objects": [{"Key": "copy"}]})["Deleted"]
    assert gateway.signed("GET", f"{s3.url}/{bucket}/a+b").content == b"a+b"

    gateway.set_secret(aws_secret(s3, value="another-key-than-the-real-one"))
    with pytest.raises(ClientError, match="SignatureDoesNotMatch"):
        client.list_objects_v2(Bucket=bucket)


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"request_checksum_calculation": "when_required"},
        {"request_checksum_calculation": "when_required", "s3": {"payload_signing_enabled": False}},
    ],
    ids=["trailer", "hashed", "unsigned"],
)
def test_each_kind_of_payload_is_uploaded(gateway, s3, bucket, config):
    gateway.client("s3", s3, **config).put_object(
        Bucket=bucket, Key="k", Body=(data := os.urandom(1_500_000))
    )
    assert s3.read(bucket, "k") == data


def unverified(gateway, **headers):
    """Headers as a client without botocore makes them. The proxy does not verify the signature."""
    scope = f"{gateway.env['AWS']}/20200101/us-east-1/s3/aws4_request"
    signature = f"AWS4-HMAC-SHA256 Credential={scope},SignedHeaders=content-length;host,Signature=0"
    return {"Authorization": signature, **{name.replace("_", "-"): text for name, text in headers.items()}}


@pytest.mark.parametrize("has_trailer", [False, True])
def test_chunks_are_signed_again_one_by_one(gateway, s3, bucket, has_trailer):
    data, stale = os.urandom(200_000), b"0" * 64
    chunks = [data[start : start + 65536] for start in range(0, len(data), 65536)]
    body = b"".join(b"%x;chunk-signature=%b\r\n%b\r\n" % (len(chunk), stale, chunk) for chunk in chunks)
    body += b"0;chunk-signature=%b\r\n" % stale
    headers = unverified(
        gateway,
        X_Amz_Content_SHA256="STREAMING-AWS4-HMAC-SHA256-PAYLOAD" + "-TRAILER" * has_trailer,
        X_Amz_Decoded_Content_Length=str(len(data)),
        Content_Encoding="aws-chunked",
    )
    if has_trailer:
        headers["X-Amz-Trailer"] = "x-amz-checksum-crc32"
        checksum = base64.b64encode(zlib.crc32(data).to_bytes(4))
        body += b"x-amz-checksum-crc32:%b\r\nx-amz-trailer-signature:%b\r\n" % (checksum, stale)
    reply = gateway.request("PUT", f"{s3.url}/{bucket}/k", data=body + b"\r\n", headers=headers)
    assert (reply.status_code, reply.text) == (200, "")
    assert s3.read(bucket, "k") == data


def test_a_body_with_no_hash_is_hashed_and_a_wrong_hash_is_the_servers_to_refuse(gateway, s3, bucket):
    url = f"{s3.url}/{bucket}/k"
    assert gateway.request("PUT", url, data=b"Action=AssumeRole", headers=unverified(gateway)).ok
    wrong = unverified(gateway, X_Amz_Content_SHA256=sha256(b"other").hexdigest())
    assert "Mismatch" in gateway.request("PUT", url, data=b"data", headers=wrong).text
    assert s3.read(bucket, "k") == b"Action=AssumeRole"


def test_ranges_are_answered_as_the_server_answers_them(gateway, s3, bucket):
    s3.client.put_object(Bucket=bucket, Key="k", Body=os.urandom(5000))

    def read(client, wanted):
        try:
            reply = client.get_object(Bucket=bucket, Key="k", Range=f"bytes={wanted}")
        except ClientError as error:
            return error.response["Error"]["Code"]
        return reply["ContentRange"], reply["ContentLength"], reply["Body"].read()

    client = gateway.client("s3", s3)
    for wanted in ("0-0", "2000-2999", "4990-", "4990-9999", "-8", "-4999", "-9999", "5000-", "9000-9001"):
        assert read(client, wanted) == read(s3.client, wanted), wanted


def test_an_object_that_holds_the_key_gives_none_of_it_away_even_in_small_ranges(gateway, s3, bucket):
    s3.client.put_object(Bucket=bucket, Key="k", Body=f"key={KEY};".encode(), Metadata={"key": KEY})
    masked = f"key={'*' * len(KEY)};"
    whole = gateway.signed("GET", url := f"{s3.url}/{bucket}/k")
    assert (whole.text, whole.headers["x-amz-meta-key"]) == (masked, "*" * len(KEY))
    assert (
        "".join(gateway.signed("GET", url, Range=f"bytes={n}-{n + 4}").text for n in range(0, 45, 5))
        == masked
    )
    assert gateway.signed("GET", url, Range="bytes=5-6,8-9").text == masked
    assert "replaced with asterisks" in gateway.notes[0]


def test_an_object_that_was_stored_compressed_comes_as_it_was_stored(gateway, s3, bucket):
    s3.client.put_object(
        Bucket=bucket, Key="k", Body=(data := gzip.compress(b"a" * 99)), ContentEncoding="gzip"
    )
    client = gateway.client("s3", s3)
    assert client.get_object(Bucket=bucket, Key="k")["Body"].read() == data
    assert client.get_object(Bucket=bucket, Key="k", Range="bytes=3-9")["Body"].read() == data[3:10]


@pytest.mark.parametrize("version", ["s3v4", "s3"])
def test_a_presigned_url_works_from_its_session_until_it_expires(gateway, s3, bucket, version):
    def url(action, seconds=60):
        client = gateway.client("s3", s3, signature_version=version)
        return client.generate_presigned_url(action, {"Bucket": bucket, "Key": "a b"}, seconds)

    assert gateway.request("PUT", url("put_object"), data=b"data").status_code == 200
    assert gateway.request("GET", readable := url("get_object")).content == b"data"
    assert "has expired" in gateway.request("GET", url("get_object", -5)).text
    gateway.placeholder_seeds = ["another session"]
    assert gateway.request("GET", readable).status_code == 403


def test_the_servers_own_ways_to_get_a_key_are_refused(gateway, s3, bucket):
    form = {
        "data": b"Action=AssumeRole&Version=2011-06-15",
        "Content_Type": "application/x-www-form-urlencoded",
    }
    replies = [
        gateway.signed("POST", f"{s3.url}/", "sts", **form),
        gateway.signed("POST", f"{s3.url}/", "s3", **form),
        gateway.signed("POST", f"{s3.url}/{bucket}?delete", "s3", **form),
        gateway.signed("PUT", f"{s3.url}/minio/admin/v3/add-service-account"),
        gateway.signed("GET", f"{s3.url}/{bucket}?session"),
    ]
    assert [(r.status_code, "refused by the egress proxy" in r.text) for r in replies] == [(403, True)] * 5
    assert gateway.records == []


def test_with_several_secrets_the_host_or_the_code_chooses(gateway, s3, plain_s3):
    gateway.set_secret(aws_secret(s3, region="EU-West-1 "), "LAKE")
    gateway.set_secret(aws_secret(plain_s3, endpoint_url=plain_s3.url), "ARCHIVE")
    for server in (s3, plain_s3):
        gateway.client("s3", server).list_buckets()
    assert (gateway.env["LAKE_REGION"], gateway.env["ARCHIVE_ENDPOINT_URL"]) == ("eu-west-1", plain_s3.url)
    assert "AWS_ENDPOINT_URL" not in gateway.env

    gateway.set_secret(aws_secret(s3), "OTHER")
    assert "$LAKE_ACCESS_KEY_ID or $OTHER_ACCESS_KEY_ID" in gateway.signed("GET", s3.url).text
    gateway.client("s3", s3, "OTHER_ACCESS_KEY_ID").list_buckets()
    gateway.set_secret(aws_secret(s3), "AWS")
    gateway.client("s3", s3).list_buckets()
    assert [record.secrets for record in gateway.records] == [["LAKE"], ["ARCHIVE"], ["OTHER"], ["AWS"]]
    assert gateway.misused == []
    with pytest.raises(ClientError, match="InvalidAccessKeyId"):
        gateway.client("s3", plain_s3, "LAKE").list_buckets()
    assert "only to its own hosts" in gateway.notes[-1]
    assert gateway.misused == ["LAKE"]


def test_other_services_work_and_those_that_give_credentials_are_refused(gateway, moto):
    gateway.set_secret(aws_secret(moto, role_arn=aws.ROLE, sts_endpoint_url=moto.url))
    sqs, sts = gateway.client("sqs", moto), gateway.client("sts", moto)
    queue = sqs.create_queue(QueueName="jobs")["QueueUrl"]
    sqs.send_message(QueueUrl=queue, MessageBody="é")
    assert sqs.receive_message(QueueUrl=queue)["Messages"][0]["Body"] == "é"
    assert sts.get_caller_identity()["Arn"].endswith(":assumed-role/analyst/cellblock-a-session")
    with pytest.raises(ClientError, match="GetCredentialsForIdentity, and its reply could hand"):
        gateway.client("cognito-identity", moto).get_credentials_for_identity(IdentityId="us-east-1:0")
    for call in (
        sts.get_session_token,
        lambda: sts.assume_role(RoleArn=aws.ROLE, RoleSessionName="mine"),
        lambda: gateway.client("iam", moto).create_access_key(UserName="me"),
        gateway.client("ecr", moto).get_authorization_token,
    ):
        with pytest.raises(ClientError, match=r"EgressRefused.*could hand a credential to the code"):
            call()
