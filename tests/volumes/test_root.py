import pytest

pytestmark = pytest.mark.root


async def test_root_reads_a_volume_and_mounts_nothing_through_which_it_would_be_the_hosts_root(
    operator, volume
):
    await volume.upload("data.txt", b"given")
    box = await operator.create(root=True, volumes=[volume.mount(read_only=True)])
    await box.post("/hibernate")
    script = f"cd {volume.mounted_at}; cat data.txt; chmod 4755 data.txt; chown 0 data.txt; touch new"
    assert (await box.command("sh", "-c", script))["stdout"] == "given"
    [entry] = (await operator.request("GET", f"{volume.path}/files")).json["items"]
    assert (entry["mode"], entry["uid"]) == (0o644, 1000)
    for mount, why in ((volume.mount(), "read_only"), ({"name": "reference"}, "the operator")):
        refused = await operator.request("POST", "/v1/sessions", {"root": True, "volumes": [mount]})
        assert (refused.refusal, why in refused.message) == ((400, "not_supported"), True)
