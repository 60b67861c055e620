from collections import deque
from types import SimpleNamespace

from interpreter.sessions.provisioning.pool import Pool
from interpreter.sessions.provisioning.pool_size import PoolSize
from interpreter.sessions.provisioning.provisioner import Provisioner
from interpreter.settings import Settings


class PoolWhoseStartsTimeOut(Pool):
    """As under an engine that hangs: while a session waits for one member, the next is added."""

    def __init__(self):
        super().__init__(None, PoolSize(2, 2), Settings(), None)
        self.members, self.taken = deque([self, self]), 0

    async def take(self):
        self.taken += 1
        assert self.taken < 10
        self.members.append(self)


async def test_a_session_gives_up_on_a_pool_that_only_fails():
    pool, provisioner = PoolWhoseStartsTimeOut(), Provisioner(Settings(), *[None] * 6)
    assert await provisioner._from_pool(pool, SimpleNamespace(id="s", project_id="p", env={})) is None
    assert pool.taken == 2
