import re
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from interpreter.errors import SetupError
from interpreter.sandbox.images import pins, recipe
from tests.support.server import COMMAND, environment


@pytest.mark.parametrize("name", recipe.builtin_names())
def test_every_package_of_a_recipe_is_pinned(name):
    chosen = recipe.builtin(name)
    pinned = [re.fullmatch(r"([\w-]+)==[\w.]+", line) for line in chosen.pins.splitlines()]
    assert all(pinned)
    assert chosen.pip_names <= {pin[1] for pin in pinned}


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


def test_a_users_list_may_go_past_a_recipes_bound(tmp_path):
    (tmp_path / "pip.txt").write_text("tabulate==0.10.0\n")
    mine = recipe.Recipe("mine", pip=("tabulate<0.10",), user_pip=tmp_path / "pip.txt")
    assert pins.resolve(mine) == "tabulate==0.10.0\n"


def image_command(assets, *arguments):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*COMMAND, "image", *arguments], env=environment(assets_dir=assets), **pipes)


def test_an_unknown_package_fails_the_build_and_is_named(tmp_path):
    (tmp_path / "pip.txt").write_text("tabulate==0.0.0.404\n")
    build = image_command(tmp_path, "build", "mine", "--base", "slim", "--pip", tmp_path / "pip.txt")
    assert "tabulate==0.0.0.404" in build.communicate()[1]
    assert build.returncode == 2
    assert [path.name for path in (tmp_path / "images").iterdir()] == [".lock"]
