"""An in-memory backend and a clock that tests can move. The server, its store and the link are the real ones.

Mark a test `in_memory`, and `server`, `api`, `box`, `tenant` and `own_server` use them:

    @pytest.mark.in_memory
    async def test_a_cell_waits_for_a_save(server, box, clock):
        saving = server.backend.hold("checkpoint")
        hibernating = await saving.reached_by(box.post("/hibernate"))
        cell = await box.run("1 + 1", wait=False)
        saving.release()
        await hibernating
        assert (await box.wait(cell))["text"] == "2"
        await clock.advance(3600)

server.py starts, restarts and crashes the server. holds.py lists the points where work can be held or made
to fail. python.py and shell.py say which code a fake sandbox can run.
"""
