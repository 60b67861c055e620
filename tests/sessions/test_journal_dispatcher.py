"""A job's states, under any order of what a client may ask and a sandbox may claim."""

import asyncio
import json
import tempfile
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st

from interpreter import models
from interpreter.common.clock import now
from interpreter.common.tasks import Background
from interpreter.models.policy import Policy
from interpreter.sandbox import guest_code, journal
from interpreter.sandbox.contract import Capabilities, Image
from interpreter.sessions.control.journal_dispatcher import JournalDispatcher
from interpreter.sessions.enforcement.tracer import Tracer
from interpreter.sessions.jobs.active import ActiveJobs
from interpreter.sessions.jobs.executions import Execution
from interpreter.sessions.jobs.history import JobHistory
from interpreter.sessions.jobs.metadata import JobMetadata, JupyterRequest
from interpreter.sessions.jupyter.relay import Relays
from interpreter.sessions.messages import Message
from interpreter.sessions.state import losses
from interpreter.sessions.state.context import SessionContext
from interpreter.sessions.state.log import SessionLog
from interpreter.sessions.state.machine import StateMachine
from interpreter.sessions.state.record import SessionRecord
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
    log, capabilities = SessionLog(record, 0, store, 10**9, background), Capabilities(*[True] * 5)
    context = SessionContext(
        record, StateMachine(record), log, Settings.model_construct(), capabilities, background
    )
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
    request = JupyterRequest(
        client="client", header={"msg_id": "job", "msg_type": "execute_request"}, stop_on_error=True
    )
    job = Execution(context, model, JobMetadata(number=1, jupyter_request=request))
    job.save()
    jobs = ActiveJobs(Relays(background))
    jobs.add(job)
    mailbox = jobs.relays.of("s").clients.mailbox("client")
    projects = {"p": SimpleNamespace(policy=Policy())}
    dispatcher = JournalDispatcher(context, jobs, projects, Tracer(context, jobs, projects))
    for step in script:
        if not isinstance(step, str):
            dispatcher.apply(step)
        elif step == "lose":
            dispatcher.report_sandbox_loss(losses.sandbox_lost(context.record, "it died"))
        elif step != "start":
            job.stop(step)
        elif job.model.status == "queued":
            job.start()
    await log.commit()

    own = [json.loads(event.json) for event in await log.read(0) if event.job_id == "job"]
    kinds, after_crash = (
        [event["type"] for event in own],
        JobHistory(context, store, ActiveJobs(Relays(background))),
    )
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
    mailbox.set_reader("reader")
    last_words = []
    while sent := await mailbox.take("reader"):
        if sent.type == "execute_reply" or b'"idle"' in sent.parts[3]:
            last_words.append(sent.type)
    assert last_words.count("execute_reply") == job.has_ended.is_set()
    if job.has_ended.is_set():
        assert last_words[last_words.index("execute_reply") + 1] == "status"
    await background.finish(1)


@settings(max_examples=100)
@given(st.booleans(), st.lists(steps, max_size=8))
def test_a_job_ends_once_says_why_and_reloads_the_same(starts_first, script):
    with tempfile.TemporaryDirectory() as folder, closing(Database(Path(folder, "db"))) as database:
        asyncio.run(play(Store(database), ["start"] * starts_first + script))
