import asyncio
import json
from contextlib import suppress

from hypothesis import given
from hypothesis import strategies as st
from jupyter_server.services.kernels.connection import base as stock

from interpreter.api.jupyter import framing
from interpreter.errors import Invalid
from interpreter.sessions.jupyter.mailbox import Mailbox
from interpreter.sessions.jupyter.outbound_messages import OutboundMessage, compose
from interpreter.sessions.messages import Message

objects = st.dictionaries(st.text(max_size=4), st.text(max_size=4) | st.integers(0, 9), max_size=3)
messages = st.builds(
    Message, objects, objects, objects, objects, st.lists(st.binary(), max_size=3).map(tuple)
)


@given(messages)
def test_frames_are_jupyter_servers_own_and_come_back_whole(message):
    outbound = OutboundMessage.of("k", "iopub", message)
    expected = ("iopub", Message.decode(outbound.parts))
    assert framing.encode_v1(outbound) == stock.serialize_msg_to_ws_v1(outbound.parts, "iopub")
    assert framing.decode(framing.encode_v1(outbound), is_v1=True) == expected
    frame, is_binary = framing.encode_legacy(outbound)
    theirs = stock.deserialize_binary_message(frame) if is_binary else json.loads(frame)
    assert (theirs["content"], theirs["buffers"]) == (message.content, list(message.buffers))
    assert framing.decode(frame if is_binary else frame.decode(), is_v1=False) == expected


@given(messages, st.booleans(), st.data())
def test_a_damaged_frame_is_refused_or_is_a_message_no_larger(message, is_v1, data):
    outbound = OutboundMessage.of("k", "shell", message)
    frame = framing.encode_v1(outbound) if is_v1 else framing.encode_legacy(outbound)[0]
    start = data.draw(st.integers(0, 70) | st.integers(0, len(frame)))
    frame = frame[:start] + data.draw(st.binary(max_size=8)) + frame[start + data.draw(st.integers(0, 500)) :]
    with suppress(Invalid):
        _, decoded = framing.decode(frame, is_v1=is_v1)
        assert all(isinstance(part, dict) for part in (decoded.header, decoded.content, decoded.metadata))
        assert sum(map(len, decoded.buffers)) <= len(frame)


@given(
    st.lists(
        st.tuples(st.sampled_from(["stream"] * 6 + ["status", "take"]), st.integers(0, 9000)), max_size=80
    )
)
def test_a_mailbox_keeps_order_and_statuses_and_counts_what_it_sheds(steps):
    async def play():
        mailbox, taken, waiting = Mailbox("k", capacity=40_000), [], False
        mailbox.set_reader("reader")
        for number, (kind, size) in enumerate(steps):
            if kind != "take":
                content = {"number": number, "padding": "x" * size * (kind == "stream")}
                mailbox.put(
                    OutboundMessage.of("k", "iopub", compose(kind, {"msg_id": str(size % 2)}, content))
                )
            elif waiting:
                taken.append(await mailbox.take("reader"))
            waiting = kind != "take"
        mailbox.close()
        rest = []
        while outbound := await mailbox.take("reader"):
            rest.append(outbound)
        assert sum(outbound.size for outbound in rest) <= 40_000
        return mailbox.has_overflowed, [
            json.loads(outbound.parts[3]) for outbound in taken + rest if outbound
        ]

    has_overflowed, contents = asyncio.run(play())
    numbers = [content["number"] for content in contents if "number" in content]
    assert numbers == sorted(set(numbers))
    if not has_overflowed:
        missed = sum(int(content["text"].split()[0][1:]) for content in contents if "text" in content)
        assert len(numbers) + missed == sum(kind != "take" for kind, _ in steps)
        assert {number for number, (kind, _) in enumerate(steps) if kind == "status"} <= set(numbers)
