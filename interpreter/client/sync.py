"""The blocking SDK. Every method wraps the async one of the same name."""

import ssl
from collections.abc import Generator
from typing import Self

from interpreter.client.admin import AsyncAdmin
from interpreter.client.batches import AsyncBatch
from interpreter.client.blocking import Blocking, handle, iterator, method, wait
from interpreter.client.client import RETRY_S, AsyncClient
from interpreter.client.files import AsyncFiles, AsyncFileTree
from interpreter.client.jobs import AsyncCell, AsyncProcess
from interpreter.client.results import Event
from interpreter.client.session import AsyncSession
from interpreter.client.terminals import Terminals
from interpreter.client.volumes import AsyncVolume


class FileTree(Blocking[AsyncFileTree]):
    """The calls that a session's files share with a volume's."""

    write = method(AsyncFileTree.write)
    upload = method(AsyncFileTree.upload)
    read = method(AsyncFileTree.read)
    read_text = method(AsyncFileTree.read_text)
    download = method(AsyncFileTree.download)
    download_folder = method(AsyncFileTree.download_folder)
    list = method(AsyncFileTree.list)
    delete = method(AsyncFileTree.delete)


class Files(FileTree, Blocking[AsyncFiles]):
    """A session's files, at `session.files`. A path is relative to /workspace, or absolute."""

    link = method(AsyncFiles.link)


class Volume(Blocking[AsyncVolume]):
    __doc__ = AsyncVolume.__doc__

    def __init__(self, inner: AsyncVolume) -> None:
        super().__init__(inner)
        self.id, self.name, self.files = inner.id, inner.name, FileTree(inner.files)

    def __repr__(self) -> str:
        return repr(self._inner)

    info = method(AsyncVolume.info)
    delete = method(AsyncVolume.delete)


class Batch(Blocking[AsyncBatch]):
    __doc__ = AsyncBatch.__doc__

    def __init__(self, inner: AsyncBatch) -> None:
        super().__init__(inner)
        self.id = inner.id

    def __repr__(self) -> str:
        return repr(self._inner)

    info = method(AsyncBatch.info)
    results = iterator(AsyncBatch.results)
    cancel = method(AsyncBatch.cancel)
    delete = method(AsyncBatch.delete)


class Admin(Blocking[AsyncAdmin]):
    """The administrative calls, at `client.admin`. Each needs the role that its route does."""

    ready = method(AsyncAdmin.ready)
    create_project = method(AsyncAdmin.create_project)
    projects = method(AsyncAdmin.projects)
    project = method(AsyncAdmin.project)
    set_policy = method(AsyncAdmin.set_policy)
    delete_project = method(AsyncAdmin.delete_project)
    create_token = method(AsyncAdmin.create_token)
    tokens = method(AsyncAdmin.tokens)
    revoke_token = method(AsyncAdmin.revoke_token)
    set_secret = method(AsyncAdmin.set_secret)
    secrets = method(AsyncAdmin.secrets)
    delete_secret = method(AsyncAdmin.delete_secret)
    approvals = method(AsyncAdmin.approvals)
    approval = method(AsyncAdmin.approval)
    renew_preview = method(AsyncAdmin.renew_preview)
    approve = method(AsyncAdmin.approve)
    reject = method(AsyncAdmin.reject)
    audit = method(AsyncAdmin.audit)
    usage = method(AsyncAdmin.usage)
    usage_csv = method(AsyncAdmin.usage_csv)
    users = method(AsyncAdmin.users)
    user = method(AsyncAdmin.user)
    remove_user = method(AsyncAdmin.remove_user)
    restore_user = method(AsyncAdmin.restore_user)
    check_policy = method(AsyncAdmin.check_policy)
    alert_key = method(AsyncAdmin.alert_key)
    pull_image = method(AsyncAdmin.pull_image)
    upload_image = method(AsyncAdmin.upload_image)
    get_image = method(AsyncAdmin.get_image)
    images = method(AsyncAdmin.images)
    delete_image = method(AsyncAdmin.delete_image)
    nodes = method(AsyncAdmin.nodes)
    drain = method(AsyncAdmin.drain)


class Cell(Blocking[AsyncCell]):
    """A handle to a cell that has been started. Iterating over it gives its events."""

    def __init__(self, inner: AsyncCell) -> None:
        super().__init__(inner)
        self.id = inner.id

    def __iter__(self) -> Generator[Event, None, None]:
        return self.events()

    events = iterator(AsyncCell.events)
    result = method(AsyncCell.result)
    cancel = method(AsyncCell.cancel)
    answer = method(AsyncCell.answer)
    answer_function = method(AsyncCell.answer_function)


class Process(Blocking[AsyncProcess]):
    """A handle to a command that has been started. Iterating over it gives its events."""

    def __init__(self, inner: AsyncProcess) -> None:
        super().__init__(inner)
        self.id = inner.id

    def __iter__(self) -> Generator[Event, None, None]:
        return self.events()

    events = iterator(AsyncProcess.events)
    result = method(AsyncProcess.result)
    cancel = method(AsyncProcess.cancel)
    feed = method(AsyncProcess.feed)
    signal = method(AsyncProcess.signal)


def _session(inner: AsyncSession) -> "Session":
    return Session(inner)


class Session(Blocking[AsyncSession]):
    __doc__ = AsyncSession.__doc__

    def __init__(self, inner: AsyncSession) -> None:
        super().__init__(inner)
        self.id, self.name, self.files = inner.id, inner.name, Files(inner.files)
        self.terminals = Terminals(inner.terminals)

    def __repr__(self) -> str:
        return repr(self._inner)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        wait(self._inner.__aexit__())

    run = method(AsyncSession.run)
    start = handle(AsyncSession.start, Cell)
    stream = iterator(AsyncSession.stream)
    command = method(AsyncSession.command)
    start_command = handle(AsyncSession.start_command, Process)
    cell = handle(AsyncSession.cell, Cell)
    process = handle(AsyncSession.process, Process)
    tools = method(AsyncSession.tools)
    call_tool = method(AsyncSession.call_tool)
    stream_tool = iterator(AsyncSession.stream_tool)
    call_tools = method(AsyncSession.call_tools)
    fork = handle(AsyncSession.fork, _session)
    snapshot = method(AsyncSession.snapshot)
    port = method(AsyncSession.port)
    info = method(AsyncSession.info)
    update = method(AsyncSession.update)
    share = method(AsyncSession.share)
    history = method(AsyncSession.history)
    variables = method(AsyncSession.variables)
    notebook = method(AsyncSession.notebook)
    events = iterator(AsyncSession.events)
    interrupt = method(AsyncSession.interrupt)
    restart = method(AsyncSession.restart)
    hibernate = method(AsyncSession.hibernate)
    delete = method(AsyncSession.delete)


class Client(Blocking[AsyncClient]):
    """A blocking client of one Cellblock server. Threads may share one."""

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        retry_s: float = RETRY_S,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        super().__init__(AsyncClient(url, token, retry_s=retry_s, tls=tls))
        self.admin = Admin(self._inner.admin)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    close = method(AsyncClient.close)
    session = handle(AsyncClient.session, Session)
    get_session = handle(AsyncClient.get_session, Session)
    sessions = method(AsyncClient.sessions)
    identity = method(AsyncClient.identity)
    sign_out = method(AsyncClient.sign_out)
    run = method(AsyncClient.run)
    start = handle(AsyncClient.start, Cell)
    batch = handle(AsyncClient.batch, Batch)
    get_batch = handle(AsyncClient.get_batch, Batch)
    batches = method(AsyncClient.batches)
    snapshots = method(AsyncClient.snapshots)
    delete_snapshot = method(AsyncClient.delete_snapshot)
    volume = handle(AsyncClient.volume, Volume)
    get_volume = handle(AsyncClient.get_volume, Volume)
    volumes = method(AsyncClient.volumes)
