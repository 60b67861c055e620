"""Jupyter's routes for terminals, and terminado's messages. tests/jupyter/test_lab.py has the real Lab."""

import asyncio


async def shown(socket, text):
    seen = ""
    while text not in seen:
        kind, data = await socket.receive_json()
        assert kind == "stdout"
        seen += data
    return seen


async def test_terminals_are_numbered_resized_replayed_and_shared_with_the_native_api(api, box):
    base = f"/s/{box.id}"
    await box.upload("sub/a", b"")
    made = await asyncio.gather(*(api.request("POST", f"{base}/api/terminals", {"cwd": "sub"}) for _ in "12"))
    assert sorted(reply.expect(200)["name"] for reply in made) == ["1", "2"]
    named = await api.request("POST", f"{base}/api/terminals", {"name": "a b", "cwd": "missing"})
    assert named.expect(200).keys() == {"name", "last_activity"}
    native = await box.post("/terminals")
    listed = (await api.request("GET", f"{base}/api/terminals")).expect(200)
    assert [terminal["name"] for terminal in listed] == ["1", "2", "a b", native["id"]]

    async with api.http.ws_connect(api.url(f"{base}/terminals/websocket/1")) as socket:
        assert await socket.receive_json() == ["setup", {}]
        for message in (["set_size", 0, 0], ["set_size", 33, 99, 500.5, 800], ["stdin", "pwd; stty size\r"]):
            await socket.send_json(message)
        await shown(socket, "/workspace/sub\r\n33 99")
        await socket.send_json(["stdin", 1])
        await shown(socket, "[cellblock] A message must be")
    async with api.http.ws_connect(api.url(f"{base}/terminals/websocket/1")) as socket:
        assert await socket.receive_json() == ["setup", {}]
        await shown(socket, "33 99")
        await socket.send_json(["stdin", "exit\r"])
        assert [message.json() async for message in socket][-1] == ["disconnect", 1]

    (await api.request("GET", f"{base}/api/terminals/a%20b")).expect(200)
    (await api.request("DELETE", f"{base}/api/terminals/a%20b")).expect(204)
    for name in ("1", "a%20b"):
        assert (await api.request("GET", f"{base}/api/terminals/{name}")).expect(404)[
            "reason"
        ] == "terminal_not_found"
    assert (await api.request("POST", f"{base}/api/terminals")).expect(200)["name"] == "1"
    assert (await api.request("GET", "/s/not-made/api/terminals")).expect(200) == []
    assert (await api.request("GET", "/v1/sessions/not-made")).status == 404
