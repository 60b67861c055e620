"""How `cellblock lab` and the extension start, refuse to start, and outlast trouble with the server."""

import asyncio
import subprocess
import sys

import aiohttp
import pytest
from typer.testing import CliRunner

from interpreter.cli import app
from interpreter.client.lab.opening import copy_folder, open_session
from interpreter.errors import Conflict, SetupError
from tests.support.client import connect
from tests.support.jupyter import channels
from tests.support.lab import FLAGS, lab_client, text_file
from tests.support.peers import LAB, peer
from tests.support.server import TOKEN, environment


def test_without_the_extra_the_command_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "jupyterlab", None)
    error = CliRunner().invoke(app, ["lab", "--", "--no-browser"]).exception
    assert isinstance(error, SetupError) and "pip install '.[lab]'" in str(error)


def test_a_session_is_found_or_made_and_a_new_one_can_start_with_a_folders_files(client, tmp_path):
    for name in ("a.txt", "sub/b.txt", ".token", ".git/config"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "link").symlink_to(".token")
    made, is_new = open_session(client, " desk\n", {})
    assert (made.name, is_new, copy_folder(tmp_path, made.files)) == ("desk", True, 2)
    assert [entry.name for entry in made.files.list()] == ["a.txt", "sub"]
    for known in ("desk", made.id, made.id.upper()):
        found, is_new = open_session(client, known, {})
        assert (found.id, is_new) == (made.id, False)
    with pytest.raises(Conflict, match="memory_mb"):
        open_session(client, "desk", {"limits": {"memory_mb": 700}})
    with pytest.raises(SetupError, match="cannot be given another image"):
        open_session(client, made.id, {"image": "slim"})


def refusal_of_jupyter(server, folder, token, *flags):
    own = dict.fromkeys(("JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR"), str(folder))
    command = [sys.executable, "-m", "jupyterlab", "--allow-root", "--no-browser", "--port=0", *flags]
    env = environment(url=server.url, token=token) | own
    ended = subprocess.run(command, env=env, capture_output=True, text=True, timeout=90)
    assert ended.returncode == 2 and "Traceback" not in ended.stderr
    return ended.stderr.partition("Cellblock: ")[2]


def test_with_a_wrong_token_jupyter_stops_and_does_not_serve_the_local_machine(server, tmp_path):
    assert "token" in refusal_of_jupyter(server, tmp_path, "wrong", "--CellblockLab.session=mine")


@pytest.mark.thorough
def test_jupyters_token_may_not_be_cellblocks(server, shared, tmp_path):
    flags = ["--CellblockLab.session=shared", f"--IdentityProvider.token={TOKEN}"]
    assert "must not get" in refusal_of_jupyter(server, tmp_path, TOKEN, *flags)


@pytest.mark.thorough
def test_a_session_that_is_named_too_late_to_take_effect_stops_jupyter(server, tmp_path):
    (tmp_path / "jupyter_lab_config.py").write_text("c.CellblockLab.session = 'late'")
    assert "jupyter_server_config.py" in refusal_of_jupyter(server, tmp_path, TOKEN)


@pytest.mark.thorough
async def test_another_projects_session_is_refused(server, tenant, tmp_path):
    flag = f"--CellblockLab.session={(await tenant.box()).id}"
    assert "another project's" in refusal_of_jupyter(server, tmp_path, TOKEN, flag)


@pytest.mark.thorough
async def test_the_extension_does_nothing_unless_it_is_given_a_session(server, tmp_path):
    (tmp_path / "local-file.txt").touch()
    with peer(LAB, tmp_path, CELLBLOCK_URL=server.url, CELLBLOCK_TOKEN=TOKEN) as lab:
        async with connect(lab) as api:
            assert (await api.request("GET", "/api/contents/local-file.txt")).status == 200
            assert (await api.request("GET", "/api/terminals")).status == 200
            assert b"cellblock" not in (await api.request("GET", "/lab")).body.replace(bytes(tmp_path), b"")
    assert "interpreter.client.lab | extension was successfully loaded" in (tmp_path / ".log").read_text()


@pytest.mark.thorough
async def test_plain_jupyter_lab_outlasts_a_server_behind_tls_and_a_base_path(own_server, tls, tmp_path):
    api = await own_server(base_path="/cb", **tls)
    server, made = api.server, (await api.request("POST", "/v1/tokens", {"role": "runner"})).expect(201)
    env = {"CELLBLOCK_URL": server.url, "CELLBLOCK_TOKEN": made["token"]}
    command = ("jupyterlab", *FLAGS, "--allow-root", "--CellblockLab.session=mine")
    with peer(command, tmp_path, SSL_CERT_FILE=str(tls["tls_cert_path"]), **env) as process:
        async with lab_client(process) as lab:
            (await lab.contents("PUT", "a.txt", text_file("kept"))).expect(201)
            kernel_id = (await lab.request("POST", "/api/kernels", {"name": "python3"})).expect(201)["id"]
            async with channels(lab, kernel_id, client="tab") as kernel:
                await kernel.run("x = 7")
                server.stop()
                closing = await kernel.socket.receive()
                while closing.type is not aiohttp.WSMsgType.CLOSE:
                    closing = await kernel.socket.receive()
                assert closing.data == 1012

            listing, model = await asyncio.gather(
                lab.contents("GET", ""), lab.request("GET", f"/api/kernels/{kernel_id}")
            )
            assert f"No answer from {server.url}" in listing.expect(502)["message"]
            assert model.status == 503

            server.start()
            async with channels(lab, kernel_id, client="tab") as kernel:
                assert (await kernel.run("x")).value == "7"
            assert (await lab.request("GET", "/files/a.txt")).body == b"kept"

            (await api.request("DELETE", f"/v1/tokens/{made['id']}")).expect(204)
            refusal = (await lab.contents("GET", "")).expect(403)["message"]
            assert "refused Lab's CELLBLOCK_TOKEN" in refusal and made["token"] not in refusal
