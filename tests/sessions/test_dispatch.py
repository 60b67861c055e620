"""A job's states, under any order of what a client may ask and a sandbox may claim."""

import asyncio
import json
import tempfile
from contextlib import closing
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from interpreter import models
from interpreter.common.tasks import Background
from interpreter.sandbox import guest_code, journal
from interpreter.sandbox.contract import Image
from interpreter.sessions.dispatch import Dispatcher
from interpreter.sessions.jobs.books import Bookkeeping, Origin
from interpreter.sessions.jobs.executions import Execution
from interpreter.sessions.jobs.history import History
from interpreter.sessions.jobs.job import Scope
from interpreter.sessions.jupyter.relay import Relays
from interpreter.sessions.log import SessionLog
from interpreter.sessions.messages import Message
from interpreter.sessions.record import SessionRecord, now
from interpreter.settings import Settings
from interpreter.store.database import Database
from interpreter.store.queries import Store


def message(kind, channel="iopub", **content):
    parts = Message({"msg_type": kind}, {"msg_id": "job"}, {}, content).encode()
    return journal.KernelMessage(type="message", kernel="s", channel=channel, dropped_bytes=0, parts=parts)


overruns = st.none() | st.just(journal.Overrun(process="p", used_mb=2, limit_mb=1))
endings = st.builds(
    journal.JobEnded,
    job=st.just("job"),
    overrun=overruns,
    usage=st.just(models.Usage()),
    files=st.just([]),
    exit_code=st.sampled_from([None, 0, -9, -200]),
    start_error=st.sampled_from([None, "why"]),
)
steps = st.one_of(
    st.sampled_from(["start", "cancel", "timeout", "lose"]),
    st.sampled_from(
        [
            message("stream", name="stdout", text="x"),
            message("clear_output", wait=True),
            message("status", execution_state="busy"),
            message("status", execution_state="idle"),
            message("input_request", "stdin", prompt="?"),
            message("execute_reply", "shell", status="error"),
            journal.InputAnswered(type="input_answered", job="job", value="v"),
            journal.CommandOutput(type="command_output", job="job", stream="stdout", text="x"),
            journal.KernelExited(
                type="kernel_exited", kernel="s", exit_code=1, overrun=None, is_unreported_loss=True
            ),
        ]
    ),
    endings,
)


async def play(store, script):
    image = Image(name="i", digest="d", kernelspecs=guest_code.kernelspecs("python3"))
    fields = {"name": None, "env": {}, "metadata": {}, "created_at": now(), "last_activity": now()}
    record = SessionRecord(
        id="s", project_id="p", image=image, limits=models.Limits(), kernels={"s": "python3"}, **fields
    )
    background = Background()
    scope = Scope(record, SessionLog(record, 0, store, 10**9, background), Settings.model_construct())
    model = models.Execution(
        id="job",
        session_id="s",
        kernel_id="s",
        language="python",
        code="",
        allow_input=True,
        timeout_s=1,
        created_at=now(),
    )
    origin = Origin(
        client="client", header={"msg_id": "job", "msg_type": "execute_request"}, stop_on_error=True
    )
    job = Execution(scope, model, Bookkeeping(number=1, idempotency_key=None, fingerprint="", origin=origin))
    job.save()
    relays = Relays({"job": job}, background)
    relays.follow(job)
    mailbox = relays.of("s").clients.mailbox("client")
    dispatcher = Dispatcher(scope, {"job": job}, relays)
    for step in script:
        if not isinstance(step, str):
            dispatcher.apply(step)
        elif step == "lose":
            dispatcher.lose_sandbox("it died")
        elif step != "start":
            job.stop(step)
        elif job.model.status == "queued":
            job.start()
    await scope.log.commit()

    own = [json.loads(event.json) for event in await scope.log.read(0) if event.job_id == "job"]
    kinds, after_crash = [event["type"] for event in own], History(scope, store, {})
    if job.has_ended.is_set():
        assert kinds.index("finished") == len(kinds) - 1
        assert own[-1]["status"] == job.model.status not in models.UNFINISHED
        assert job.model.notes or (job.model.status in ("ok", "error") and not job.model.state_lost)
        assert not (job.model.state_lost and "Variables and files are intact" in job.model.text)
        assert (await after_crash.find(Execution, "job")).view() == job.view()
    else:
        assert "finished" not in kinds
        assert [reloaded.view() for reloaded in await after_crash.reload_unfinished()] == [job.view()]

    mailbox.close()
    mailbox.hand_to("reader")
    last_words = []
    while letter := await mailbox.take("reader"):
        if letter.type == "execute_reply" or b'"idle"' in letter.parts[3]:
            last_words.append(letter.type)
    assert last_words.count("execute_reply") == job.has_ended.is_set()
    if job.has_ended.is_set():
        assert last_words[last_words.index("execute_reply") + 1] == "status"
    await background.finish(1)


@settings(max_examples=100)
@given(st.booleans(), st.lists(steps, max_size=8))
def test_a_job_ends_once_says_why_and_reloads_the_same(starts_first, script):
    with tempfile.TemporaryDirectory() as folder, closing(Database(Path(folder, "db"))) as database:
        asyncio.run(play(Store(database), ["start"] * starts_first + script))
