"""The default image's libraries in a real sandbox, against an S3 server that checks signatures."""

import hashlib
import io
import json

import pyarrow.parquet
import pytest

from tests.support.aws import KEY, KEY_ID, ROLE, aws_secret
from tests.tenants.test_egress import value


async def set_secret(tenant, request, name="AWS"):
    return (await tenant.operator.request("PUT", f"{tenant.path}/secrets/{name}", request)).expect(200)


@pytest.mark.every_backend
async def test_boto3_pandas_and_pyarrow_use_s3_and_the_key_stays_outside(tenant, s3):
    bucket = s3.new_bucket()
    await tenant.allow(s3.place)
    await set_secret(tenant, aws_secret(s3, endpoint_url=s3.url), "LAKE")
    box = await (await tenant.client()).create()
    await box.text(
        "import boto3, hashlib, io, os, pickle, numpy as np, pandas as pd, pyarrow.dataset, pyarrow.fs\n"
        f"s3, bucket = boto3.client('s3'), '{bucket}'\n"
        "frame = pd.DataFrame({'n': range(50_000), 'x': np.random.rand(50_000)})\n"
        "frame.to_parquet(f's3://{bucket}/t/a b+é.parquet', row_group_size=5000)"
    )
    assert pyarrow.parquet.read_table(io.BytesIO(s3.read(bucket, "t/a b+é.parquet"))).num_rows == 50_000
    assert await value(box, "pd.read_parquet(f's3://{bucket}/t/a b+é.parquet').equals(frame)")
    assert await value(box, "pyarrow.dataset.dataset(f's3://{bucket}/t').count_rows()") == 50_000
    for options in ("", f"endpoint_override='{s3.place}', region='us-east-1'"):
        copied = f"fs = pickle.loads(pickle.dumps(pyarrow.fs.S3FileSystem({options})))"
        read = "pd.read_parquet(bucket + '/t', filesystem=fs, filters=[('n', '<', 7)])"
        checks = f"len({read}), isinstance(fs, pyarrow.fs.S3FileSystem)"
        assert await value(box, f"{copied}; {checks}") == (7, True)

    # Past 8 MiB, boto3 uploads in parts and downloads in ranges.
    digest, is_same = await value(
        box,
        "data, back = os.urandom(9 << 20), io.BytesIO()\n"
        "s3.upload_fileobj(io.BytesIO(data), bucket, 'big'); s3.download_fileobj(bucket, 'big', back)\n"
        "hashlib.sha256(data).hexdigest(), back.getvalue() == data",
    )
    assert (digest, is_same) == (hashlib.sha256(s3.read(bucket, "big")).hexdigest(), True)
    assert s3.client.head_object(Bucket=bucket, Key="big")["ETag"].endswith('-2"')
    assert {200, 206} <= {record["status"] for record in await tenant.audit("egress_response")}

    script = f"import pyarrow.parquet as p; print(p.read_table('s3://{bucket}/t').num_rows)"
    assert (await box.command("python", "-c", script))["stdout"] == "50000\n"
    everything = json.dumps([await box.text("print(os.environ)"), await tenant.audit(), await box.events()])
    assert (KEY in everything, KEY_ID in everything) == (False, False)
    assert {tuple(record["secrets"]) for record in await tenant.audit("egress_request")} == {("LAKE",)}


async def test_a_role_is_narrowed_for_each_session_and_a_failure_is_told_in_the_text(tenant, s3):
    bucket = s3.new_bucket()
    s3.client.put_object(Bucket=bucket, Key="open/a", Body=b"open")
    statement = {"Effect": "Allow", "Action": ["s3:GetObject"], "Resource": [f"arn:aws:s3:::{bucket}/open/*"]}
    secret = aws_secret(s3, endpoint_url=s3.url, role_arn=ROLE, sts_endpoint_url=s3.url)
    secret["session_policy"] = {"Version": "2012-10-17", "Statement": [statement]}
    box = await tenant.box()
    await tenant.allow(s3.place)
    await set_secret(tenant, secret)
    read = f"s3.get_object(Bucket='{bucket}', Key='open/a')['Body'].read()"
    assert await value(box, f"import boto3; s3 = boto3.client('s3'); {read}") == b"open"
    assert "AccessDenied" in (await box.run(f"s3.put_object(Bucket='{bucket}', Key='open/a')"))["text"]

    fork = await box.fork()
    await box.post("/hibernate")
    assert [await value(each, read) for each in (fork, box)] == [b"open"] * 2
    calls = [record for record in await tenant.audit("egress_request") if "AssumeRole" in record["url"]]
    assert [call["session_id"] for call in calls] == [box.id, fork.id]
    assert calls[0]["url"] != calls[1]["url"]

    asked = await box.run("boto3.client('sts').get_session_token()")
    assert "GetSessionToken, and its reply could hand a credential to the code" in asked["text"]
    await set_secret(tenant, {**secret, "value": "another-key-than-the-real-one"})
    refused = (await box.run(read))["text"]
    assert f"the secret AWS got no credentials from STS at {s3.place}: it answered 403" in refused
    (await tenant.operator.request("DELETE", f"{tenant.path}/secrets/AWS")).expect(204)
    assert (await box.run(read))["status"] == "error"
