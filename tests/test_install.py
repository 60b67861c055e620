"""Installed outside the checkout, and served as in production."""

import os
import signal
import subprocess
import sys

import pytest
from uv import find_uv_bin

from interpreter import settings
from interpreter.errors import SetupError
from interpreter.server import main as serving
from tests.support.client import connect
from tests.support.docker import ROOT, run
from tests.support.jupyter import channels
from tests.support.main_job import analyse_the_penguins
from tests.support.server import COMMAND, TOKEN, Server, environment
from tests.support.tls import write_key


@pytest.mark.timeout(300)
async def test_the_wheel_serves_the_main_job_from_an_empty_data_folder(server, tmp_path):
    uv, venv = find_uv_bin(), tmp_path / "venv"
    run(uv, "build", f"--out-dir={tmp_path}")
    [wheel] = tmp_path.glob("*.whl")
    run(uv, "venv", f"--python={sys.executable}", venv)
    run(uv, "pip", "install", f"--python={venv}", f"--constraint={ROOT / 'constraints.txt'}", wheel)
    [package] = venv.glob("lib/*/site-packages/interpreter")
    for folder in ("kernels", "images", "api/console"):
        names = run("git", "ls-files", folder, f"interpreter/{folder}/").replace("interpreter/", "").split()
        assert names
        assert [name for name in names if not (package / name).is_file()] == []

    with Server(tmp_path, command=[venv / "bin/cellblock"], pool_size=0, use_templates=False) as installed:
        async with connect(installed) as api:
            await analyse_the_penguins(api)
            for library in ("plotly.js", "ace/ace.js", "bokeh/bokeh-mathjax.min.js", "leaflet/leaflet.js"):
                assert (await api.request("GET", f"/console/{library}")).status == 200
            assert "cellblock[vega]" in (await api.request("GET", "/console/vega.js")).message
    assert installed.errors() == []


async def test_every_door_works_over_tls_under_a_base_path(own_server, tls):
    api = await own_server(base_path="/team.a/v1", **tls)
    assert f"serving at {api.server.url}\n" in api.server.log
    created = await api.request("POST", "/v1/sessions", {"name": "mine"})
    assert created.headers["Location"] == f"/team.a/v1/v1/sessions/{created.json['id']}"
    async with channels(api, created.json["id"], prefix=f"/t/{TOKEN}/s/mine") as kernel:
        assert (await kernel.run("k = 7; k")).value == "7"
    assert (await api.request("GET", "/openapi.json")).json["servers"] == [{"url": "/team.a/v1"}]
    logos = (await api.request("GET", "/api/kernelspecs/python3")).json["resources"]
    assert logos["logo-64x64"] == "/team.a/v1/kernelspecs/python3/logo-64x64.png"

    origin = api.server.url.removesuffix("/team.a/v1")
    for path, status in (("/healthz", 200), ("/teamXa/v1/healthz", 404)):
        async with api.http.get(origin + path) as response:
            assert response.status == status

    env = environment(url=api.server.url, token=TOKEN) | {"SSL_CERT_FILE": os.fspath(tls["tls_cert_path"])}
    argv = [*COMMAND, "run", "-s", "mine", "print(k); import time; time.sleep(600)"]
    with subprocess.Popen(argv, env=env, stdout=subprocess.PIPE, text=True) as running:
        assert running.stdout.readline() == "7\n"
        running.send_signal(signal.SIGINT)
    assert running.returncode == 130


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (write_key, "the key is not the certificate's"),
        (lambda path: write_key(path, b"secret"), "the key has a passphrase"),
        (lambda path: path.write_bytes(b"\x30\x82"), "as PEM"),
        (lambda path: path.unlink(), "key.pem: No such file"),
    ],
)
def test_a_bad_key_is_named_before_anything_is_built(tls, tmp_path, spoil, cause):
    spoil(tls["tls_key_path"])
    with pytest.raises(SetupError, match=cause):
        serving.serve(settings.load(data_dir=tmp_path / "data", port=0, **tls), print, print)
