import asyncio
import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from interpreter.api import uploads
from interpreter.api.e2b import connect_framing
from interpreter.errors import Invalid, RequestError
from tests.support.strategies import cuts, split

TYPE = "multipart/form-data; boundary=edge"
contents = st.lists(st.binary() | st.sampled_from([b"\r\n", b"--", b"\r\n--edg"])).map(b"".join)
names = st.text(st.sampled_from('ab é春:;="/'), min_size=1)


def parsed(parse, data, sizes):
    async def chunks():
        for chunk in split(data, sizes):
            yield chunk

    async def collect():
        return [item async for item in parse(chunks())]

    return asyncio.run(collect())


async def files_in(chunks):
    async for name, content in uploads.multipart_files(TYPE, chunks):
        yield name, b"".join([piece async for piece in content])


def form(files):
    head = '--edge\r\nContent-Type: a/b\r\ncontent-disposition: form-data; name="file"; filename="{}"\r\n\r\n'
    return (
        b"".join(head.format(name.replace('"', "%22")).encode() + data + b"\r\n" for name, data in files)
        + b"--edge--"
    )


@given(st.lists(st.tuples(names, contents), min_size=1, max_size=3), cuts, st.integers(1, 200))
def test_a_form_gives_its_files_wherever_it_is_cut_and_is_refused_if_cut_short(files, sizes, missing):
    assert parsed(files_in, form(files), sizes) == files
    with pytest.raises(Invalid):
        parsed(files_in, form(files)[:-missing], sizes)


@given(contents, st.integers(1, 3000), cuts, st.integers(1, 30))
def test_gzip_comes_whole_or_is_refused(content, times, sizes, missing):
    packed = gzip.compress(content * times, 1)
    assert b"".join(parsed(uploads.gunzip, packed, sizes)) == content * times
    with pytest.raises(Invalid):
        parsed(uploads.gunzip, packed[:-missing], sizes)


@given(st.lists(st.text()), cuts)
def test_envelopes_come_whole_wherever_they_are_cut(messages, sizes):
    stream = b"".join(map(connect_framing.encode_message, messages))
    assert list(map(json.loads, parsed(connect_framing.decode_messages, stream, sizes))) == messages


@given(st.binary(), cuts)
def test_garbage_is_refused_or_gives_no_more_than_it_held(garbage, sizes):
    for parse, data in ((connect_framing.decode_messages, garbage), (files_in, b"--edge\r\n" + garbage)):
        try:
            assert len(parsed(parse, data, sizes)) <= len(garbage)
        except RequestError as error:
            assert error.status in (400, 413)
