"""Cells and commands in a fake sandbox. `step` takes one as far as it can go, and never awaits."""

import json
import signal

from tests.fakes.holds import Refusal
from tests.fakes.python import PythonProgram
from tests.fakes.shell import ShellProgram
from tests.fakes.waits import Exit, Wait

_CHUNK_CHARS = 32 * 1024


def _chunks(text):
    return (text[start : start + _CHUNK_CHARS] for start in range(0, len(text), _CHUNK_CHARS))


class Job:
    def __init__(self, state, call):
        self.id, self.state, self._timeout_s = call["job"], state, call["timeout_s"]
        self.started_at = self.stop_reason = self._stopped_at = self._sleeps_until = None
        self._files_before = state.files.workspace()
        self.outcome = None
        """This kind's own fields of the closing record, once its code has ended."""

    @property
    def next_step_at(self):
        """When time alone will give it something to do."""
        limit = self._stopped_at + self.state.grace_s if self.stop_reason else self._deadline
        return min(limit, self._sleeps_until or limit)

    @property
    def _deadline(self):
        return self.started_at + self._timeout_s

    def stop(self, reason):
        if self.stop_reason is None and self.outcome is None:
            self.stop_reason, self._stopped_at = reason, self.state.now()

    def finish(self, **outcome):
        self.outcome = outcome

    def step(self):
        now = self.state.now()
        if self.started_at is None:
            if self.stop_reason:
                return self.finish()
            self.started_at, self._files_before = now, self.state.files.workspace()
            self._begin()
        # Of a sleep's end and the deadline, the earlier counts, however far the clock has leapt.
        if self._sleeps_until and self._sleeps_until <= min(now, self._deadline + self.state.grace_s):
            if self._sleeps_until > self._deadline:
                self.stop("timeout")
            if self._goes_on():
                self._sleeps_until = None
                self.program.resume(None)
        elif now >= self._deadline:
            self.stop("timeout")
        if self.stop_reason:
            self._escalate(is_grace_over=now >= self._stopped_at + self.state.grace_s)
        if self.outcome is None and not self._sleeps_until:
            try:
                self._run()
            except Wait as wait:
                self._sleeps_until = None if wait.seconds is None else now + wait.seconds
                self._on_wait(wait)
        return None

    def _goes_on(self):
        return self.stop_reason is None

    def _begin(self):
        pass

    def _on_wait(self, wait):
        pass

    def report(self):
        wall_ms = round((self.state.now() - self.started_at) * 1000) if self.started_at else 0
        self.state.append(
            "job_ended",
            job=self.id,
            stopped=self.stop_reason,
            overrun=None,
            usage={"wall_ms": wall_ms},
            files=self.state.files.changes_since(self._files_before),
            files_complete=True,
            **self.outcome,
        )
        del self.state.jobs[self.id]
        self.state.ended_jobs.add(self.id)


class Command(Job):
    def __init__(self, state, call, stdin):
        super().__init__(state, call)
        self.program = ShellProgram(state.files, self, call["argv"])
        self.program.stdin, self.program.is_stdin_open = stdin, call["keep_stdin_open"]

    def write(self, stream, text):
        for chunk in _chunks(text):
            self.state.append("command_output", job=self.id, stream=stream, text=chunk)

    def _run(self):
        try:
            self.program.run()
            self.finish(exit_code=self.program.exit_code)
        except Exit as ended:
            self.finish(exit_code=ended.code)

    def _escalate(self, is_grace_over):
        self.signal("SIGTERM")

    def signal(self, name):
        if self.outcome is None:
            self.finish(exit_code=-signal.Signals[name])

    def feed(self, data, close):
        if not self.program.is_stdin_open or self.outcome is not None:
            raise Refusal("stdin_closed", "its input is closed")
        self.program.stdin += data
        self.program.is_stdin_open = not close


class Cell(Job):
    def __init__(self, state, call, kernel, request):
        super().__init__(state, call)
        self.kernel, self._header, self._request = kernel, request[0], json.loads(request[3])
        self.allows_input, code = self._request["allow_stdin"], self._request["code"]
        metadata = json.loads(request[2])
        state.env.update(metadata.get("cellblock_granted_env", {}))
        functions = [each["name"] for each in metadata.get("cellblock_functions", {}).get("functions", ())]
        if kernel.language == "python":
            self.program = PythonProgram(state, kernel, code, functions)
        else:
            self.program = ShellProgram(state.files, self, ["bash", "-c", code])
        self._prompt, self.was_forced = None, False
        self._calls_made, self._called_at = 0, None

    @property
    def _deadline(self):
        return super()._deadline + (10**9 if self._called_at else 0)

    def _publish(self, kind, channel="iopub", **content):
        self.state.publish(self.kernel, self._header, kind, content, channel)

    def write(self, stream, text):
        for chunk in _chunks(text):
            self._publish("stream", name=stream, text=chunk)

    def finish(self, **outcome):
        super().finish(**outcome)
        if self.kernel.cell is self:
            self.kernel.cell = None

    def _begin(self):
        kernel, request = self.kernel, self._request
        assert kernel.cell is None, "the host sent a cell to a busy kernel"
        kernel.cell, kernel.has_state = self, True
        self._publish("status", execution_state="busy")
        if not request["silent"]:
            kernel.count += request["store_history"]
            self._publish("execute_input", code=request["code"], execution_count=kernel.count)

    def _run(self):
        if self._prompt or self._called_at:
            return
        try:
            self.program.run()
        except Exit as ended:
            self.state.end_kernel(self.kernel, ended.code)
        except Exception as error:
            self._fail(error)
        else:
            if self.program.value is not None and not self._request["silent"]:
                data = {"text/plain": repr(self.program.value)}
                self._publish("execute_result", data=data, metadata={}, execution_count=self.kernel.count)
            self._reply(status="ok", user_expressions={}, payload=[])

    def _fail(self, error):
        name = type(error).__name__
        fields = {"ename": name, "evalue": str(error), "traceback": [f"{name}: {error}"]}
        self._publish("error", **fields)
        self._reply(status="error", **fields)

    def _reply(self, **content):
        self._publish("execute_reply", "shell", execution_count=self.kernel.count, **content)
        self._publish("status", execution_state="idle")
        self.finish(was_answered=True)

    def _on_wait(self, wait):
        if wait.prompt:
            self._prompt = wait.prompt
            self._publish("input_request", "stdin", **wait.prompt)
        elif wait.call:
            self._calls_made, self._called_at = self._calls_made + 1, self.state.now()
            call = json.dumps(wait.call).encode()
            self.state.append("function_called", [call], job=self.id, number=self._calls_made)

    def reply_to_call(self, number, reply):
        if self._called_at and number == self._calls_made:
            self._timeout_s, self._called_at = self._timeout_s + self.state.now() - self._called_at, None
            self.state.append("function_returned", job=self.id, number=number, was_answered=True)
            self.program.resume(json.loads(reply))

    def answer(self, value):
        if self._prompt is None or self.outcome is not None:
            raise Refusal("not_waiting_for_input", "it is not waiting for input")
        self.state.append("input_answered", job=self.id, value=None if self._prompt["password"] else value)
        self._prompt = None
        self.program.resume(value)

    def _goes_on(self):
        return self.stop_reason is None or self.kernel.ignores_interrupts

    def _escalate(self, is_grace_over):
        if not self.kernel.ignores_interrupts:
            self._fail(KeyboardInterrupt())
        elif is_grace_over:
            self.was_forced = True
            self.state.end_kernel(self.kernel)
