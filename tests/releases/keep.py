"""Keeps what this release offers and stores, in a folder named for it: `python -m tests.releases.keep`.

Run it once for each release, and never change an earlier one's folder. Its key and tokens guard nothing else.
"""

import asyncio
import inspect
import json
import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

import typer

import interpreter
from interpreter import cli
from interpreter.api import e2b, librechat, mcp, open_terminal, sandbox_fusion
from interpreter.api.app import JUPYTER_ROUTES, ROUTES
from interpreter.api.native import openapi, sign_in
from interpreter.settings import Settings
from tests.support.client import SMALL, connect
from tests.support.server import Server
from tests.support.tenants import Tenant

SECRET = "kept-secret"
SETTINGS = {"pool_size": 0, "use_templates": False}
WORKSPACE = """
import os
os.makedirs('a folder/empty'); os.symlink('rain.csv', 'link')
open('a folder/春.bin', 'wb').write(bytes(range(256))); os.chmod('rain.csv', 0o600)
display({'text/html': '<b>rich</b>', 'text/plain': 'rich'}, raw=True)
"""
LISTING = (
    "sh",
    "-c",
    "find . -mindepth 1 -printf '%p %y %m %l\\n' | sort; find . -type f | sort | xargs -d '\\n' md5sum",
)


def _flags(command, name):
    yield from (f"{name} {flag}" for parameter in command.params for flag in parameter.opts)
    for word, subcommand in getattr(command, "commands", {}).items():
        yield f"{name} {word}"
        yield from _flags(subcommand, f"{name} {word}")


def _members():
    for name in interpreter.__all__:
        yield f"interpreter.{name}"
        kinds = [
            kind
            for kind in getattr(getattr(interpreter, name), "__mro__", ())
            if "interpreter" in kind.__module__
        ]
        for member, value in (item for kind in kinds for item in vars(kind).items()):
            if (member == "__init__" or not member.startswith(("_", "model_"))) and inspect.isfunction(value):
                yield from (
                    f"interpreter.{name}.{member}({word})" for word in inspect.signature(value).parameters
                )
            elif isinstance(value, property) and not member.startswith("_"):
                yield f"interpreter.{name}.{member}"


def offered():
    """The public names: routes, fields, settings, flags and the SDK."""
    doors = (
        ROUTES,
        JUPYTER_ROUTES,
        mcp.routes,
        sandbox_fusion.routes,
        e2b.CONTROL_ROUTES,
        e2b.SANDBOX_ROUTES,
        librechat.ROUTES,
        open_terminal.ROUTES,
        sign_in.browser_routes,
    )
    schemas = openapi.document(ROUTES)["components"]["schemas"]
    return {
        *(f"{route.method} {route.path}" for routes in doors for route in routes),
        *(
            f"{r.method} {r.path}?{name}"
            for r in ROUTES
            if "query" in r.needs
            for name in r.needs["query"].model_fields
        ),
        *(
            f"{name}.{field}"
            for name, schema in schemas.items()
            if "Page" not in name
            for field in schema.get("properties", ())
        ),
        *(f"setting {name}" for name in Settings.model_fields),
        *_flags(typer.main.get_command(cli.app), "cellblock"),
        *_members(),
    }


async def use(api):
    policy = {"egress": [{"match": "127.0.0.1"}], "deny": ["forbidden"], "max_sessions": 5}
    made = await api.request("POST", "/v1/projects", {"org": "acme", "name": "kept", "policy": policy})
    project = Tenant(api, None, made.expect(201))
    await project.set_secret("API_KEY", SECRET, "127.0.0.1")
    token = (await api.request("POST", "/v1/tokens", {"project_id": project.id, "role": "runner"})).expect(
        201
    )
    async with connect(api.server, token["token"]) as runner:
        box = await runner.create(name="kept", limits=SMALL, env={"KEPT": "yes"}, metadata={"owner": 7})
        await box.upload("rain.csv", b"city,mm\nOslo,763\n")
        await box.text(WORKSPACE)
        await box.run("1 / 0")
        await box.run("forbidden")
        listing = (await box.command(*LISTING))["stdout"]
        await box.post("/snapshots", name="kept")
        await box.post("/hibernate")
        once = (await runner.request("POST", "/v1/run", {"code": "6 * 7"})).expect(200)
        batch = (await runner.request("POST", "/v1/batches", {"runs": [{"code": "7 * 8"}]})).expect(202)
        (await runner.request("GET", f"/v1/batches/{batch['id']}?wait=true")).expect(200)
    paths = [
        box.path + rest for rest in ("", "/executions", "/commands", "/events", "/snapshots", "/notebook")
    ]
    paths += [
        project.path,
        f"{project.path}/secrets",
        "/v1/tokens",
        "/v1/audit",
        f"/v1/batches/{batch['id']}",
        f"/v1/sessions/{once['session_id']}/executions",
    ]
    answers = {path: (await api.request("GET", path)).expect(200) for path in paths}
    return {"token": token["token"], "listing": listing, "answers": answers}


async def keep(folder):
    folder.mkdir()
    with tempfile.TemporaryDirectory() as scratch:
        server = Server(Path(scratch), **SETTINGS).start()
        try:
            async with connect(server) as api:
                expected = await use(api)
        finally:
            server.stop()
        shutil.copytree(server.data_dir / "keys", folder / "data/keys")
        # Saved memory is tens of megabytes, and opens only with the very image that it was saved with.
        shutil.copytree(
            server.data_dir / "saved", folder / "data/saved", ignore=shutil.ignore_patterns("memory-*")
        )
        with closing(sqlite3.connect(server.data_dir / "cellblock.db")) as database:
            database.execute("VACUUM INTO ?", [str(folder / "data/cellblock.db")])
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    (folder / "offered.txt").write_text("".join(f"{name}\n" for name in sorted(offered())))


if __name__ == "__main__":
    asyncio.run(keep(Path(__file__).with_name(interpreter.__version__)))
