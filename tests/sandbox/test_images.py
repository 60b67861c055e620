import re
import signal
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from interpreter.errors import SetupError
from interpreter.sandbox.images import recipe
from interpreter.sandbox.images.library import ImageLibrary
from tests.support.server import ASSETS, COMMAND, environment


@pytest.mark.parametrize("name", recipe.builtin_names())
def test_every_package_of_a_recipe_is_pinned(name):
    chosen = recipe.builtin(name)
    pins = [re.fullmatch(r"([\w-]+)==[\w.]+", line) for line in chosen.pins.splitlines()]
    assert all(pins)
    assert set(chosen.pip) <= {pin[1] for pin in pins}


@given(
    names=st.lists(st.from_regex(r"[a-z][a-z0-9+.-]{1,9}", fullmatch=True), max_size=5),
    separator=st.sampled_from(["\n", "\r\n", "\r", " ", ", ", ";", "\t", " # why\n", "\n\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    case=st.sampled_from([str.lower, str.upper]),
)
def test_an_apt_list_reads_the_same_however_it_was_saved(tmp_path_factory, names, separator, encoding, case):
    path = tmp_path_factory.getbasetemp() / "apt.txt"
    path.write_bytes(case(separator.join(names)).encode(encoding))
    assert recipe.read_apt_list(path) == tuple(names)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"jq\n--hook=x", "line 2: '--hook=x'"), (b"$(id)", "line 1"), ("jq".encode("utf-16"), "UTF-8")],
)
def test_a_bad_apt_list_names_the_cause(tmp_path, content, cause):
    (tmp_path / "apt.txt").write_bytes(content)
    with pytest.raises(SetupError, match=re.escape(cause)):
        recipe.read_apt_list(tmp_path / "apt.txt")


def image_command(assets, *arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*COMMAND, "image", *arguments], env=environment(assets_dir=assets), **pipes)


def test_an_unknown_package_fails_the_build_and_is_named(tmp_path):
    (tmp_path / "pip.txt").write_text("tabulate==0.0.0.404\n")
    build = image_command(tmp_path, "build", "mine", "--base", "slim", "--pip", tmp_path / "pip.txt")
    assert "tabulate==0.0.0.404" in build.communicate()[1]
    assert build.returncode == 2
    assert [path.name for path in (tmp_path / "images").iterdir()] == [".lock"]


@pytest.mark.timeout(600)
async def test_an_interrupted_build_leaves_nothing_and_the_next_gives_a_working_image(own_server, tmp_path):
    assets, images = tmp_path / "assets", tmp_path / "assets/images"
    for number in (signal.SIGINT, signal.SIGKILL):
        with image_command(assets, "build", "slim") as build:
            next(line for line in build.stderr if "step 2" in line)
            build.send_signal(number)
        assert ImageLibrary(images).names() == []
        assert number == signal.SIGKILL or [path.name for path in images.iterdir()] == [".lock"]

    (tmp_path / "pip.txt").write_bytes("# Tables\r\nTabulate\r\n".encode("utf-8-sig"))
    (tmp_path / "apt.txt").write_bytes(b"JQ\r\n")
    build = image_command(
        assets,
        "build",
        "mine",
        "--base",
        "slim",
        "--pip",
        tmp_path / "pip.txt",
        "--apt",
        tmp_path / "apt.txt",
    )
    output, errors = build.communicate()
    assert build.returncode == 0, errors
    digest = output.split("sha256:")[1].strip()
    assert {path.name for path in images.iterdir()} == {".lock", "names", digest}
    assert digest[:12] in image_command(assets, "list").communicate()[0]

    (assets / "runsc").symlink_to(ASSETS / "runsc")
    box = await (await own_server(assets_dir=assets, default_image="mine")).create()
    assert await box.text("import tabulate\n!echo '[7]' | jq .[0]; echo 8 | tabulate -f plain") == "7\n8"
    assert (await box.run("import numpy"))["error"]["ename"] == "ModuleNotFoundError"
