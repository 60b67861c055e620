"""From a kernel's messages to `outputs` and `text`."""

import re

import nbformat
import pytest
from hypothesis import given
from hypothesis import strategies as st

from interpreter.common.clock import now
from interpreter.models import Execution, ExecutionError, FileChange
from interpreter.sessions.messages import Message, to_event
from interpreter.sessions.results import text
from interpreter.sessions.results.outputs import Outputs
from interpreter.sessions.results.terminal import Terminal
from tests.support.client import printed
from tests.support.strategies import cuts, split


def display(**data):
    return {
        "output_type": "display_data",
        "data": {key.replace("_", "/"): value for key, value in data.items()},
        "metadata": {},
    }


def render(outputs, budget=1000, **fields):
    ids = dict.fromkeys(("id", "session_id", "kernel_id", "language", "code"), "")
    return text.render(
        Execution(**ids, status="ok", timeout_s=1, created_at=now(), **fields), outputs, budget
    )


@given(
    st.lists(
        st.tuples(st.sampled_from(["stdout", "stderr"]), st.text("ab\n", min_size=1, max_size=40))
        | st.none(),
        max_size=40,
    )
)
def test_outputs_keep_head_and_tail_and_count_the_rest(items):
    outputs = Outputs(stream_chars=50, rich_bytes=100, count=12)
    for item in items:
        outputs.add_text(*item) if item else outputs.add(display(text_plain="x"), 10)
    whole = "".join(item[1] for item in items if item)
    head, tail = ("".join(output.get("text", "") for output in section) for section in outputs.sections())
    assert whole.startswith(head)
    assert whole.endswith(tail)
    assert len(head) + outputs.omitted_chars + len(tail) == len(whole)
    assert len(head + tail) <= 50
    kept = outputs.as_list()
    assert len(kept) <= 13
    assert sum("data" in output for output in kept) + outputs.omitted_outputs == items.count(None)


def test_a_picture_in_the_midst_of_a_flood_is_kept_and_counted():
    outputs = Outputs(stream_chars=5000)
    outputs.add_text("stdout", "a" * 9000)
    outputs.add(display(image_png="AAAA"), 4)
    outputs.add_text("stdout", "z" * 9000)
    assert display(image_png="AAAA") in outputs.as_list()
    assert render(outputs).endswith("z\n[Images in the outputs: 1]")


def test_a_pending_clear_waits_for_the_next_output():
    outputs = Outputs()
    outputs.add_text("stdout", "old")
    outputs.clear(wait=True)
    assert printed(outputs.as_list()) == "old"
    outputs.add_text("stdout", "new")
    assert printed(outputs.as_list()) == "new"


@given(st.text("ab \n", max_size=200), cuts)
def test_plain_text_passes_through_the_terminal_unchanged(plain, sizes):
    terminal = Terminal()
    for piece in split(plain, sizes):
        terminal.write("stdout", piece)
    assert terminal.text() == plain


@pytest.mark.parametrize(
    ("writes", "seen"),
    [
        (["\x1b[1;31mred\x1b[0m \x1b]8;;x\x07link\x1b]8;;\x07\r\n"], "red link\n"),
        (["\r10%", "\r50%\r100%\r", "\n"], "100%\n"),
        (["1/3\b\b\b2/3\b\b\b3/3"], "3/3"),
        (["\router 0", "\n\rinner 0\x1b[A", "\n\rinner 1\x1b[A", "\router 1\n"], "outer 1\ninner 1"),
    ],
)
def test_only_the_last_frame_is_seen(writes, seen):
    terminal = Terminal()
    for write in writes:
        terminal.write("stderr", write)
    assert terminal.text() == seen


def test_a_bar_stays_one_line_among_prints():
    terminal = Terminal()
    for step in range(3):
        terminal.write("stderr", f"\r{step}/2")
        terminal.write("stdout", f"epoch {step}\n")
    assert terminal.text() == "2/2\nepoch 0\nepoch 1\nepoch 2\n"


noisy = st.builds(str.__mul__, st.text("x\n\r\b\x1b[;0mA]\x07é", max_size=30), st.integers(1, 200))


@given(st.lists(noisy, max_size=4), noisy, st.lists(noisy, max_size=3))
def test_text_fits_its_budget_and_has_no_codes(streams, evalue, names):
    outputs = Outputs(stream_chars=3000)
    for stream in streams:
        outputs.add_text("stdout", stream)
    error = ExecutionError(ename="Failure", evalue=evalue, traceback=[evalue, "\x1b[31mFailure\x1b[0m"])
    rendered = render(
        outputs, error=error, files=[FileChange(path=name, size=1, change="created") for name in names]
    )
    assert len(rendered) <= 1000
    assert not re.search("[\x1b\r\b\x07]", rendered)


@given(st.integers(0, 9000))
def test_the_count_of_what_is_left_out_is_exact(length):
    outputs = Outputs(stream_chars=3000)
    outputs.add_text("stdout", "#" * length)
    rendered = render(outputs)
    left_out = re.search(r"([\d,]+) characters left out", rendered)
    assert rendered.count("#") + (int(left_out[1].replace(",", "")) if left_out else 0) == length


@pytest.mark.parametrize(
    ("data", "seen"),
    [
        (
            {
                "text_html": "<style>b{}</style><b>a &amp; b</b>",
                "text_plain": "<IPython.core.display.HTML object>",
            },
            "**a & b**",
        ),
        ({"text_markdown": f"![](data:image/png;base64,{'A' * 99})"}, "![]([image/png data])"),
        ({"application_json": {"a": 1}}, '{"a":1}'),
        ({"audio_wav": "AAAA"}, "[Output of type audio/wav]"),
        ({"text_plain": "<object object at 0x1>"}, "<object object at 0x1>"),
    ],
)
def test_rich_outputs_are_put_in_words(data, seen):
    outputs = Outputs()
    outputs.add(display(**data), 1)
    assert render(outputs) == seen


KEYS = st.sampled_from(
    [
        "name",
        "text",
        "data",
        "metadata",
        "transient",
        "display_id",
        "execution_count",
        "ename",
        "evalue",
        "traceback",
        "title",
        "layout",
        "text/plain",
        "text/html",
        "image/png",
        "application/json",
        "application/vnd.plotly.v1+json",
    ]
)
values = st.recursive(
    st.none() | st.integers(-1, 1) | st.sampled_from(["stdout", "<b", ""]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=8,
)


@given(
    st.sampled_from(["stream", "display_data", "execute_result", "error"]),
    st.dictionaries(KEYS, values, max_size=2),
    st.dictionaries(KEYS, values, max_size=3),
)
def test_any_content_becomes_valid_nbformat_or_is_dropped(kind, content, data):
    event, fields = to_event(Message({"msg_type": kind}, {}, {}, {"data": data, **content}), 0)
    if event != "dropped":
        nbformat.validate(nbformat.from_dict(fields["output"]), "output", version=4)
        outputs = Outputs()
        outputs.add(fields["output"], 1)
        assert render(outputs)
