"""What code and clients find in a volume, on each backend that has them."""

import asyncio
import io
import zipfile
from pathlib import Path

import pytest

from tests.support.volumes import Volume, new_volume

pytestmark = [
    pytest.mark.root,
    pytest.mark.parametrize("backend_name", ["runsc", pytest.param("docker", marks=pytest.mark.docker)]),
]


async def bash(box, script):
    result = await box.command("bash", "-c", script)
    return (result["stdout"] + result["stderr"]).strip()


async def test_sessions_and_clients_see_each_others_changes_and_the_files_outlast_sessions(volume):
    await volume.upload("in/a.csv", b"1\n")
    writer, reader = await asyncio.gather(volume.box(), volume.box(read_only=True))
    assert writer.session["volumes"] == [volume.mount(read_only=False, subpath=None, packages=False)]
    assert await bash(reader, "cat $V/in/a.csv; ls $V") == "1\nin"

    assert await bash(writer, "echo 2 >> $V/in/a.csv; echo 3 > $V/in/b.csv; mkdir $V/out") == ""
    await volume.upload("c.txt", b"4")
    assert (await bash(reader, "cat $V/in/*.csv $V/c.txt; echo; ls $V")).split() == [
        *"1234",
        "c.txt",
        "in",
        "out",
    ]
    refusals = await bash(reader, "touch $V/x; rm $V/c.txt; echo 5 >> $V/c.txt")
    assert refusals.count("Read-only file system") == 3
    await bash(reader, "chmod 777 $V/c.txt")
    assert await bash(writer, "stat -c %a $V/c.txt") == "644"
    assert (await writer.download(f"{volume.mounted_at}/c.txt")) == b"4"
    assert "/mnt/volumes/x" in await bash(writer, "mkdir /mnt/volumes/x")

    through_session = await reader.request("GET", f"/archive?path={volume.mounted_at}/in")
    assert zipfile.ZipFile(io.BytesIO(through_session.body)).read("b.csv") == b"3\n"
    await bash(writer, "mkdir $V/out/deep; touch $V/out/deep/file")
    assert (await reader.file("DELETE", f"{volume.mounted_at}/out", "?recursive=true")).status == 403
    (await writer.file("DELETE", f"{volume.mounted_at}/out", "?recursive=true")).expect(204)
    assert await volume.names() == ["c.txt", "in"]

    await writer.post("/hibernate")
    in_use = await volume.api.request("DELETE", volume.path)
    assert in_use.refusal == (409, "volume_in_use")
    assert writer.id in in_use.message
    assert await bash(writer, "cat $V/c.txt") == "4"
    for box in (writer, reader):
        (await box.request("DELETE")).expect(204)
    archive = zipfile.ZipFile(
        io.BytesIO((await volume.api.request("GET", f"{volume.path}/archive?path=in")).body)
    )
    assert [archive.read(name) for name in archive.namelist() if name.endswith(".csv")] == [b"1\n2\n", b"3\n"]
    (await volume.api.request("DELETE", volume.path)).expect(204)
    server = volume.api.server
    folder = Path(server.overrides.get("volumes_dir", server.data_dir / "volumes"))
    assert not list(folder.glob(f"{volume.volume['id']}*"))


async def test_a_volume_is_full_at_its_size_and_says_so(volume):
    box = await volume.box()
    filling = "import os; open(os.environ['V'] + '/big', 'wb').write(bytes(64 << 20))"
    result = await box.run(filling)
    assert "No space left on device" in result["text"]
    assert f"The volume {volume.name} is full" in result["text"]
    assert 12 < int(await bash(box, "du -m $V/big | cut -f1")) <= 16
    assert (await volume.api.request("GET", volume.path)).json["used_mb"] == 16
    assert (await volume.file("PUT", "more", data=bytes(2**20))).refusal == (413, "volume_full")
    assert (await box.file("PUT", f"{volume.mounted_at}/more", data=bytes(2**20))).refusal == (
        413,
        "volume_full",
    )
    await volume.delete("big")
    if volume.api.server.is_on_docker:
        # There gVisor keeps the file open until it looks for it again.
        await bash(box, "ls $V/big")
    await volume.upload("more", bytes(2**20))


async def test_no_link_or_path_leads_out_of_a_subpath_a_volume_or_a_shared_folder(
    operator, volume, shared_folder
):
    await volume.upload("users/b/secret", b"b's own")
    private, reference = shared_folder.parent / "private.txt", Volume(operator, {"name": "reference"})
    mounts = [volume.mount(subpath="users//a/"), reference.mount()]
    box = await operator.create(volumes=mounts, env={"V": volume.mounted_at, "S": reference.mounted_at})
    assert [mount["read_only"] for mount in box.session["volumes"]] == [False, True]
    await bash(box, f"cd $V; echo a > own; ln -s ../b up; ln -s {private} host; ln -s {private.parent} top")
    assert await volume.download("users/a/own") == b"a\n"
    read = await bash(box, "cat $S/rates.csv $V/up/secret $V/../b/secret $V/host $S/out $S/absolute")
    assert read.startswith("eur,1.1")
    assert read.count("No such file or directory") == 5
    assert "Read-only file system" in await bash(box, "touch $S/new")

    for target, path in [
        *((volume, f"users/a/{name}") for name in ("up/secret", "host", "top/private.txt")),
        *((reference, name) for name in ("out", "absolute", "../private.txt", str(private))),
    ]:
        assert (await target.file("GET", path)).refusal == (400, "invalid_path"), path
    assert (await volume.file("PUT", "users/a/top/new", data=b"x")).refusal == (400, "invalid_path")
    assert await reference.download("rates.csv") == b"eur,1.1\n"
    for refused in (
        await reference.file("PUT", "new", data=b"x"),
        await reference.file("DELETE", "rates.csv"),
        await operator.request("DELETE", reference.path),
        await operator.request("POST", "/v1/sessions", {"volumes": [reference.mount(read_only=False)]}),
    ):
        assert refused.refusal == (403, "volume_read_only")
    for subpath in ("users/a/top", "users/a/up", "users/a/own"):
        refused = await operator.request("POST", "/v1/sessions", {"volumes": [volume.mount(subpath=subpath)]})
        assert refused.refusal == (400, "invalid_path")


@pytest.mark.thorough
async def test_a_subpath_that_code_keeps_swapping_for_a_link_never_mounts_its_target(operator, shared_folder):
    volume = await new_volume(operator)
    await volume.upload("real/inside", b"")
    swapper = await volume.box()
    swapping = f"""
import os, time
os.chdir(os.environ['V']); os.symlink({str(shared_folder.parent)!r}, 'link')
until = time.time() + 100
while time.time() < until:
    for name in ('real', 'link'):
        os.rename(name, 'door'); time.sleep(.02); os.rename('door', name)
"""
    await swapper.begin(swapping)
    seen = []
    for _ in range(60):
        request = {"code": "import os; print(os.listdir(os.environ['V']))", "env": {"V": volume.mounted_at}}
        request["volumes"] = [volume.mount(subpath="door", read_only=True)]
        if (response := await operator.request("POST", "/v1/run", request)).status == 200:
            seen.append(response.json["text"])
    assert set(seen) == {"['inside']\n"}
