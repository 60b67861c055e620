"""The print buffer's two ends."""

import os
from collections import deque

from hypothesis import given
from hypothesis import strategies as st

from interpreter.kernels import print_buffer
from interpreter.kernels.print_buffer import SIZE

texts = st.builds(bytes.__mul__, st.sampled_from([b"a", b"bc"]), st.sampled_from([0, 1, 7, SIZE // 5, SIZE]))
steps = st.lists(st.tuples(st.sampled_from(["start", "append", "interrupted start", "read"]), texts))


@given(steps)
def test_each_announced_run_is_read_whole_and_in_order(steps):
    descriptor = print_buffer.create()
    writer, reader = print_buffer.Writer(descriptor), print_buffer.Reader(descriptor)
    pipe, written, read, is_open = deque(), [b""], [b""], False
    for step, text in [*steps, ("read", b"")]:
        if step == "read":
            reader.fetch()
            read[-1] += reader.take()
            while pipe:
                reader.start_run(pipe.popleft())
                read.append(reader.take())
            reader.release()
        elif step == "append":
            written[-1] += text if is_open and writer.append(text) else b""
        elif is_open := bool(packet := writer.start_run(text)) and step == "start":
            pipe.append(packet)
            written.append(text)
    os.close(descriptor)
    assert read == written


@given(st.binary(max_size=16), st.sampled_from([0, 3, 20, SIZE, 3 * SIZE]), st.binary(max_size=9))
def test_the_reader_takes_a_bounded_amount_from_any_file_and_packet(header, size, packet):
    descriptor = print_buffer.create()
    reader = print_buffer.Reader(descriptor)
    os.pwrite(descriptor, header, 0)
    os.ftruncate(descriptor, size)
    for _ in range(2):
        reader.fetch()
        reader.start_run(packet)
        assert len(reader.take()) <= SIZE
        reader.release()
    os.close(descriptor)
