"""What `root: true` gives, and who may have it."""

from dataclasses import replace

import pytest

from tests.support.client import SMALL, Box, ending, eventually
from tests.support.tenants import new_tenant
from tests.tenants.test_ports import call

COMPRESSIONS = ("xz", "bz2", "lzma", "gz", "lz4", "zst")
MAKE_PACKAGES = """
mkdir -p /tmp/deb/DEBIAN /tmp/deb/usr/bin /tmp/repo && cd /tmp
printf '#!/bin/sh\\necho greetings\\n' > deb/usr/bin/greet && chmod 755 deb/usr/bin/greet
for name in greet extra; do
  printf '%s: %s\\n' Package $name Version 1 Architecture all Maintainer - Description - > deb/DEBIAN/control
  dpkg-deb --build deb repo/$name.deb >/dev/null && rm -f deb/usr/bin/greet
  { cat deb/DEBIAN/control; echo Filename: $name.deb; echo Size: $(wc -c < repo/$name.deb)
    echo SHA256: $(sha256sum < repo/$name.deb | cut -c-64); echo; } >> repo/Packages
done
mkdir -p wheel/tiny-1.dist-info && cd wheel && echo 'VALUE = 7' > tiny.py && touch tiny-1.dist-info/RECORD
printf 'Metadata-Version: 2.1\\nName: tiny\\nVersion: 1\\n' > tiny-1.dist-info/METADATA
printf 'Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n' > tiny-1.dist-info/WHEEL
zip -qr ../tiny-1-py3-none-any.whl .
"""
# Without no_proxy, as the repository is on the host's loopback.
INSTALL = """
echo "deb [trusted=yes] $REPOSITORY /" > /etc/apt/sources.list; unset no_proxy NO_PROXY
apt-get update -qq && apt-get install -qq greet extra >/dev/null
pip install --quiet --no-index /tmp/tiny-1-py3-none-any.whl
useradd --create-home --groups staff ada
"""


async def bash(box, script, **fields):
    result = await box.command("bash", "-ec", script, **fields)
    assert result["exit_code"] == 0, result["stderr"]
    return result["stdout"].strip()


@pytest.mark.timeout(400)
@pytest.mark.parametrize("scheme", ["http", pytest.param("https", marks=pytest.mark.thorough)])
async def test_a_task_is_prepared_once_and_forked_for_each_attempt(tenant, scheme, request):
    repository = request.getfixturevalue("plain" if scheme == "http" else "secure")
    # To see the methods the proxy opens TLS, and apt must then trust it.
    await tenant.allow({"match": repository.url, "methods": ["GET"]}, allow_root=True)
    box = await tenant.box(root=True)
    api = box.api
    assert (box.session["root"], await box.text("import os; os.getuid(), os.environ['HOME']")) == (
        True,
        "(0, '/root')",
    )
    await bash(box, MAKE_PACKAGES)
    for name in ("Packages", "greet.deb", "extra.deb"):
        repository.pages[f"/{name}"] = await box.download(f"/tmp/repo/{name}")
    for name in (
        "InRelease",
        "Release",
        "en",
        *(f"{a}.{b}" for a in ("Packages", "en") for b in COMPRESSIONS),
    ):
        repository.pages[f"/{name}"] = lambda handler: handler.reply(b"", 404)
    await bash(box, INSTALL, env={"REPOSITORY": repository.url})
    await box.upload("/etc/task/answer", b"42")
    check = "greet; id -un ada; cat /etc/task/answer; echo; python3 -c 'import tiny; print(tiny.__file__)'"
    prepared = await bash(box, check)
    assert prepared.split() == [
        "greetings",
        "ada",
        "42",
        "/usr/local/lib/python3.13/dist-packages/tiny.py",
    ]

    snapshot = await box.post("/snapshots")
    attempts = [await api.create(snapshot_id=snapshot["id"]), await box.fork()]
    await api.request("DELETE", f"/v1/snapshots/{snapshot['id']}")
    await bash(attempts[0], "rm /usr/bin/greet; userdel ada")
    await attempts[1].post("/hibernate")
    for each in (attempts[1], box):
        assert (each.session["root"], await bash(each, check)) == (True, prepared)

    spoil = "os.remove('/usr/bin/greet'); open('/etc/task/answer', 'w').write('0')"
    assert (await box.run(f"{spoil}; 1 / 0", rollback_on_error=True))["rolled_back"]
    assert (await box.run(spoil, dry_run=True))["status"] == "ok"
    assert await bash(box, check) == prepared

    identity = "echo $(id -un) $(id -Gn) $HOME > /dev/stdout; touch ~/own; ! touch /etc/other 2>/dev/null"
    assert await bash(box, identity, user="ada") == "ada ada staff /home/ada"
    assert await bash(box, "id -u; id -g", user="4321:staff") == "4321\n50"
    assert await bash(box, "su ada -c 'id -un'") == "ada"
    unknown = await box.command("true", user="nobody-at-all")
    assert (unknown["exit_code"], unknown["stderr"]) == (
        126,
        "there is no user 'nobody-at-all' in /etc/passwd\n",
    )


async def test_the_layer_has_a_cap_of_its_own_and_is_no_part_of_the_processes_memory(api):
    box = await api.create(root=True, limits={"memory_mb": 128, "disk_mb": 150})
    await box.text("kept = 7")
    filled = await box.command("sh", "-c", "head -c 200M /dev/zero > /var/large")
    assert "No space left" in filled["stderr"]
    assert "the changes to the image hold 150 MB each" in " ".join(filled["notes"])
    assert await box.text("import os; kept, os.path.getsize('/var/large') >> 20") in ("(7, 149)", "(7, 150)")
    assert ending(await box.run("x = bytearray(300 << 20); x[::4096] = b'x' * 76800"))[1] == "out_of_memory"
    assert await bash(box, "rm /var/large; echo again > /var/small; cat /var/small") == "again"


async def test_files_ports_terminals_and_idleness_work_as_without_root(api, root_box):
    box = root_box
    result = await box.run(
        "mkdir d; echo needle > d/a; python3 -m http.server 8123 &>/dev/null &", language="bash"
    )
    assert [file["path"] for file in result["files"]] == ["d/a"]
    found = await box.post("/tools/search_files", pattern="needle")
    assert "d/a" in found["text"]

    link = await box.post("/ports", port=8123)

    async def serves():
        return (
            await call(api, link, "/d/a", headers={"X-Cellblock-Ticket": link["ticket"]})
        ).body == b"needle\n"

    await eventually(serves)
    await box.text("kill %1; wait", language="bash")
    await box.post("/terminals")
    await box.becomes(frozen=True)
    assert (await box.request("PATCH", "", {"limits": {"memory_mb": 400}})).status == 200
    assert await bash(box, "cat /sys/fs/cgroup/memory.max") == str(400 << 20)
    assert ending(await box.run("import time; time.sleep(60)", timeout_s=0.5))[0] == "timeout"


async def test_roots_changes_outlast_a_killed_server(own_server):
    api = await own_server(use_templates=False)
    box = await api.create(root=True, limits=SMALL)
    await bash(box, "echo kept > /etc/note")
    api.server.kill()
    api.server.start()
    assert await bash(Box(api, box.session), "cat /etc/note") == "kept"


async def test_the_default_is_unprivileged_and_has_no_other_user(box):
    assert (box.session["root"], await bash(box, "id -u", user="user")) == (False, "1000")
    refused = await box.request("POST", "/commands", {"argv": ["id"], "user": "root"})
    assert refused.refusal == (400, "not_supported")
    assert "root: true" in refused.message


@pytest.mark.in_memory
async def test_only_the_operator_has_root_unless_the_policy_allows_it(api):
    backend = api.server.backend
    unable = await api.request("POST", "/v1/sessions", {"root": True})
    assert (unable.refusal, "Use the runsc backend" in unable.message) == (
        (409, "unsupported_by_backend"),
        True,
    )
    backend.capabilities = replace(backend.capabilities, gives_root=True)
    asks = [("/v1/sessions", {"root": True}), ("/v1/run", {"code": "1", "root": True})]
    async with new_tenant(api) as tenant:
        runner = await tenant.client()
        for client in (await tenant.client("admin"), runner):
            for path, body in asks:
                assert (await client.request("POST", path, body)).refusal == (403, "root_not_allowed")
        await tenant.set_policy(allow_root=True)
        box = await runner.create(root=True, name="task")
        assert [record.get("root") for record in await tenant.audit("session_created")] == [True]
        snapshot = await box.post("/snapshots")
        assert snapshot["root"]
        assert (await runner.request("POST", *asks[1])).status == 200
        await runner.create(name="plain")
        named = await runner.request("POST", "/v1/sessions", {"name": "plain", "root": True})
        assert (named.refusal, "root False, not True" in named.message) == ((409, "session_conflict"), True)

        await tenant.set_policy(allow_root=False)
        copies = [(f"{box.path}/fork", {}), ("/v1/sessions", {"snapshot_id": snapshot["id"]})]
        for path, body in copies:
            assert (await runner.request("POST", path, body)).refusal == (403, "root_not_allowed")


@pytest.mark.in_memory
async def test_a_session_loses_root_with_its_memory_on_a_backend_that_has_neither(api):
    backend = api.server.backend
    backend.capabilities = replace(backend.capabilities, gives_root=True)
    box = await api.create(root=True)
    await box.upload("file", b"kept")
    await api.server.stop()
    backend.capabilities = replace(backend.capabilities, gives_root=False, saves_memory=False)
    await api.server.start()
    assert (await box.run("1"))["state_lost"]
    assert ((await box.get())["root"], await box.download("file")) == (False, b"kept")
    refused = await box.request("POST", "/commands", {"argv": ["id"], "user": "root"})
    assert refused.refusal == (400, "not_supported")
