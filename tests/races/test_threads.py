"""Work in a thread whose caller is cancelled."""

import asyncio
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

from interpreter.common.tasks import in_thread


async def test_a_thread_that_fails_after_its_caller_was_cancelled_twice_logs_no_error(caplog):
    may_end = threading.Event()
    with ThreadPoolExecutor(1) as threads:
        caller = asyncio.create_task(in_thread(lambda: may_end.wait() / 0, threads=threads))
        while not caller.done():
            await asyncio.sleep(0)
            caller.cancel()
        may_end.set()
        await in_thread(int, threads=threads)
    del caller
    gc.collect()
    assert "never retrieved" not in caplog.text
