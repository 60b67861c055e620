"""The host's tools, as set-up runs them."""

import io
import subprocess
import sys
import time

import pytest

from interpreter.errors import SetupError
from interpreter.sandbox import host_tools

START_THEN_DIE = """
import os, signal, sys
from interpreter.sandbox import host_tools

with host_tools.start("try", ["sh", "-c", 'sleep 1; echo ran >"$0"', sys.argv[1]]):
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_tool_ends_with_its_caller_even_one_that_dies_at_once(tmp_path):
    marks = [tmp_path / f"mark-{number}" for number in range(5)]
    for mark in marks:
        assert subprocess.run([sys.executable, "-c", START_THEN_DIE, mark], check=False).returncode == -9
    time.sleep(1.5)
    assert [mark for mark in marks if mark.exists()] == []


def test_a_stream_whose_tool_fails_ends_with_what_the_tool_said(tmp_path):
    (tmp_path / "there").write_bytes(b"contents")
    archive = host_tools.stream("read the image", ["tar", "--create", "-C", tmp_path, "there", "gone"])
    assert b"contents" in next(archive)
    with pytest.raises(SetupError, match=r"Could not read the image\. tar said:\ntar: gone: "):
        next(archive)


def test_a_tool_that_stops_reading_fails_with_what_it_said():
    more_than_a_pipe_holds = io.BytesIO(b"no archive" * 500_000)
    with pytest.raises(
        SetupError, match=r"Could not write it\. gzip said:\s+gzip: stdin: not in gzip format"
    ):
        host_tools.feed("write it", ["gzip", "--decompress"], more_than_a_pipe_holds)
