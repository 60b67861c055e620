"""Definitions and results are checked against the vendors' own types."""

import base64
import json
import re
import urllib.request

import pytest
from jsonschema import Draft202012Validator
from pydantic import TypeAdapter

from tests.support.client import SMALL

PLOT = "import matplotlib.pyplot as plt; plt.bar(['a'], [3]); plt.show()"
NAMES = [
    *("run_code", "run_command", "read_file", "write_file", "edit_file", "search_files", "list_files"),
    *("read_output", "wait_for_output", "stop_command", "preview_port", "reset"),
]


def call(session, name, **arguments):
    [message] = session.call_tools({"type": "tool_use", "id": "a", "name": name, "input": arguments})
    [result] = message["content"]
    return result["content"][0]["text"], result["is_error"], result["content"][1:]


def conforms(kind, value):
    """Validation drops keys that the type lacks, and its iterables are lazy, so the result is compared."""

    def plain(item):
        if isinstance(item, dict):
            return {key: plain(inner) for key, inner in item.items()}
        return item if isinstance(item, str | int | None) else [plain(inner) for inner in item]

    adapter = TypeAdapter(kind)
    return plain(adapter.validate_python(value)) == value


@pytest.mark.quick
def test_anthropic(session):
    from anthropic.types import Message, MessageParam, ToolParam, ToolResultBlockParam

    tools = session.tools("anthropic")
    assert conforms(list[ToolParam], tools)
    assert [tool["name"] for tool in tools] == NAMES
    uses = [
        {"type": "tool_use", "id": f"toolu_{n}", "name": "run_code", "input": {"code": code}}
        for n, code in enumerate([PLOT, "1/0", "print()"])
    ]
    reply = Message(
        id="m",
        type="message",
        role="assistant",
        model="any",
        usage={"input_tokens": 1, "output_tokens": 1},
        content=[{"type": "text", "text": "Let me see."}, *uses],
    )
    [message] = session.call_tools(reply)
    assert conforms(MessageParam, message) and conforms(list[ToolResultBlockParam], message["content"])
    plot, failure, blank = message["content"]
    assert base64.b64decode(plot["content"][1]["source"]["data"]).startswith(b"\x89PNG")
    assert (failure["tool_use_id"], failure["is_error"], plot["is_error"]) == ("toolu_1", True, False)
    assert blank["content"][0]["text"].strip()
    assert session.call_tools(reply.content[0]) == []


def test_openai_chat_completions(session):
    from openai.types.chat import ChatCompletion, ChatCompletionMessageParam, ChatCompletionToolParam

    tools = session.tools("openai")
    assert conforms(list[ChatCompletionToolParam], tools)
    assert max(len(tool["function"]["description"]) for tool in tools) <= 1024
    calls = [
        {"id": f"call_{n}", "type": "function", "function": {"name": "run_code", "arguments": arguments}}
        for n, arguments in enumerate([json.dumps({"code": PLOT}), '{"code": "6 * 7", "language": null}'])
    ]
    choice = {
        "index": 0,
        "finish_reason": "tool_calls",
        "message": {"role": "assistant", "tool_calls": calls},
    }
    reply = ChatCompletion(id="c", object="chat.completion", created=1, model="any", choices=[choice])
    messages = session.call_tools(reply)
    assert conforms(list[ChatCompletionMessageParam], messages)
    assert [message["role"] for message in messages] == ["tool", "tool", "user"]
    assert messages[2]["content"][1]["image_url"]["url"].startswith("data:image/png;base64,iVBOR")
    assert session.call_tools(reply.choices[0].message.tool_calls[1]) == [messages[1]]
    assert messages[1] == {"role": "tool", "tool_call_id": "call_1", "content": "42"}
    assert session.call_tools({"role": "assistant", "content": "Done.", "tool_calls": None}) == []


@pytest.mark.quick
def test_openai_responses(session):
    from openai.types.responses import FunctionToolParam, ResponseFunctionToolCall
    from openai.types.responses.response_input_param import FunctionCallOutput

    assert conforms(list[FunctionToolParam], session.tools("openai-responses"))
    arguments = json.dumps({"code": PLOT})
    item = ResponseFunctionToolCall(type="function_call", call_id="c", name="run_code", arguments=arguments)
    [output] = session.call_tools({"output": [{"type": "reasoning", "content": None}, item]})
    assert conforms(FunctionCallOutput, output)
    assert [part["type"] for part in output["output"]] == ["input_text", "input_image"]


def test_the_description_is_true_of_this_session(client):
    with client.session(limits={**SMALL, "execution_timeout_s": 77}) as session:
        tools = session.tools("anthropic")
        for tool in tools:
            Draft202012Validator.check_schema(tool["input_schema"])
            assert "{" not in tool["description"]
            for field in tool["input_schema"]["properties"].values():
                assert field["type"] in ("string", "integer", "number", "boolean")
                assert field.keys() <= {"type", "description"} and "{" not in field.get("description", "")
        assert max(len(tool["description"]) for tool in tools[2:]) < 200
        for fact in (
            "512 MB of memory",
            "32 MB each",
            "77 s a call",
            "no network",
            "last from call to call.",
        ):
            assert fact in tools[0]["description"]
        said = tools[0]["input_schema"]["properties"]["code"]["description"]
        asked = "import sys, pandas; print(f'Python 3.{sys.version_info[1]}|pandas {pandas.__version__[:3]}')"
        assert all(fact in said for fact in session.run(asked).stdout.strip().split("|"))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "arguments", "told"),
    [
        ("run_code", '{"code": "print(1)', "not valid JSON"),
        (
            "run_code",
            "",
            "code: Field required. run_code takes a JSON object with: code, language, timeout_s",
        ),
        ("run_code", '["print(1)"]', "no object"),
        ("run_code", '{"script": "1", "code": 5}', "script: unknown argument"),
        ("run_code", '{"code": "1", "language": "cobol"}', "It has: bash, python"),
        ("run_code", '{"code": "1", "timeout_s": 1e8}', "Ask for less"),
        ("run_code", '{"code": "\\ud800"}', "not valid JSON"),
        ("run_command", '{"command": "a\\u0000"}', "command:"),
        ("python/../x", "{}", "The tools are: run_code"),
        ("read_file", '{"path": "missing.txt"}', "No such file"),
        ("write_file", '{"path": "/etc/x", "content": ""}', "Permission denied"),
        ("read_output", '{"id": "7"}', "Copy the id"),
        ("stop_command", '{"id": "7"}', "no cell or command '7'"),
        ("wait_for_output", '{"id": "7", "wait_s": -1}', "wait_s: Input should be greater"),
        ("run_command", '{"command": "true", "background": "perhaps"}', "background:"),
        ("read_file", '{"path": "a", "start_line": 0}', "start_line: Input should be greater"),
        ("read_file", '{"path": "a", "line_count": 1, "offset": 1}', "either offset"),
        ("edit_file", '{"path": "missing.txt", "old": "a", "new": "b"}', "No such file"),
        ("edit_file", '{"path": "/tmp", "old": "a", "new": "b"}', "Is a directory"),
        pytest.param(
            "edit_file",
            {"path": "a", "old": "a", "new": "b" * 1_000_001},
            "new: String should have at most",
            id="long",
        ),
        ("search_files", '{"pattern": ""}', "pattern: String should have at least"),
        ("preview_port", '{"port": 70000}', "port: Input should be less"),
        ("preview_port", '{"port": 3128}', "egress proxy's"),
    ],
)
def test_a_bad_call_is_a_result_that_says_what_to_do(session, name, arguments, told):
    [message] = session.call_tools({"type": "tool_use", "id": "a", "name": name, "input": arguments})
    assert message["content"][0]["is_error"]
    assert told in message["content"][0]["content"][0]["text"]


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("run_code", {"code": "for n in range(9000): print(n)"}),
        ("run_command", {"command": "seq 0 8999 >&2"}),
    ],
)
def test_a_long_output_can_be_read_to_its_end(session, name, arguments):
    text = call(session, name, **arguments)[0]
    job_id, offset = re.search(r'read_output with id "(.+)" and offset (\d+)', text).groups()
    whole = text[: int(offset)]
    while offset:
        piece, _, remark = call(session, "read_output", id=job_id, offset=offset)[0].rpartition("\n[")
        whole, offset = whole + piece, re.match(r"(?:To go on, use offset )?(\d*)", remark)[1]
    assert whole == "".join(f"{n}\n" for n in range(9000))


def test_files_are_written_listed_read_in_pieces_and_linked(session):
    content = "aé春" * 4000
    written = call(session, "write_file", path="tools/é.txt", content=content)[0]
    with urllib.request.urlopen(re.search(r"http\S+", written)[0]) as response:
        assert response.read().decode() == content
    first, _, remark = call(session, "read_file", path="tools/é.txt")[0].rpartition("\n")
    assert (
        first + call(session, "read_file", path="tools/é.txt", offset=remark.split()[-1][:-1])[0] == content
    )
    text, is_error, _ = call(
        session, "run_command", command="cd tools; ln -s é.txt l; printf '\\0' > b; exit 3"
    )
    assert (is_error, "[Exit code 3]" in text, "Download tools/b at http" in text) == (True, True, True)
    assert call(session, "list_files", path="tools")[0] == "b (1 bytes)\nl -> é.txt\né.txt (24,000 bytes)"
    assert "binary" in call(session, "read_file", path="tools/b")[0]


def test_only_pictures_that_a_vendor_takes_are_passed_on(session):
    text, _, images = call(
        session,
        "run_code",
        code="""
from PIL import Image
display({'image/png': 'bm90IGEgcGljdHVyZQ=='}, {'image/png': 'é'}, {'image/svg+xml': '<svg/>'}, raw=True)
display(Image.new('1', (9000, 1)), *[Image.new('1', (2, 2))] * 9)
Image.new('RGB', (2, 2)).save('/tmp/photo.png', 'JPEG')""",
    )
    assert (len(images), "Images not shown: 5." in text) == (8, True)
    assert call(session, "read_file", path="/tmp/photo.png")[2][0]["source"]["media_type"] == "image/jpeg"


@pytest.mark.in_memory
async def test_the_description_names_the_variables_of_tcp_rules(tenant):
    rule = {"name": "sales", "host": "db.example", "port": 5432, "protocol": "postgres", "user": "analyst"}
    await tenant.set_policy(tcp=[rule])
    told, closed = [str(await (await tenant.box(egress=on)).get("/tools")) for on in (True, False)]
    assert "SALES_HOST, SALES_PORT, SALES_URL" in told and "no network" not in told
    assert "SALES" not in closed and "no network" in closed
