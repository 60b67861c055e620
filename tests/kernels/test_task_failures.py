"""The supervisor's tasks leave no one waiting when something unexpected happens."""

import asyncio
from unittest.mock import Mock

import pytest

from interpreter.kernels.link.channels import ChannelClosed
from interpreter.kernels.supervisor import kernel
from interpreter.kernels.supervisor.base import CallError, spawn
from interpreter.kernels.supervisor.commands import Command


@pytest.mark.parametrize(
    ("error", "is_reported"),
    [(RuntimeError("a bug"), True), (CallError("code", "message"), False), (ChannelClosed(), False)],
)
async def test_a_bug_in_a_task_is_reported_even_while_the_task_is_referenced(error, is_reported):
    reported = []
    asyncio.get_running_loop().set_exception_handler(lambda _, context: reported.append(context["exception"]))

    async def fail():
        raise error

    task = spawn(fail())
    await asyncio.wait([task])
    assert reported == [error] * is_reported


async def test_a_kernel_that_cannot_be_launched_fails_its_start(monkeypatch):
    monkeypatch.setattr(kernel, "KernelProcess", Mock(side_effect=ValueError("embedded null byte")))
    with pytest.raises(CallError, match="null byte") as raised:
        await kernel.Kernel(Mock(), "k", {"language": "python"}).ready()
    assert raised.value.code == "kernel_start_failed"


async def test_calls_that_wait_for_a_command_to_start_end_when_it_is_stopped_first():
    command = Command(Mock(), {"job": "j", "timeout_s": 1}, b"")
    writing = asyncio.create_task(command.write_stdin(b"x", close=False))
    signalling = asyncio.create_task(command.signal("SIGINT"))
    command.stop("cancel")
    async with asyncio.timeout(5):
        await signalling
        with pytest.raises(CallError, match="its input is closed"):
            await writing
