"""Builds the services that sandboxes come from, which all sessions of a server share."""

from interpreter.common.tasks import Background
from interpreter.policy.projects import Projects
from interpreter.sandbox.contract import Backend
from interpreter.sessions.provisioning.admission import Admission
from interpreter.sessions.provisioning.checkpoint_store import CheckpointStore
from interpreter.sessions.provisioning.launcher import Launcher
from interpreter.sessions.provisioning.provisioner import Provisioner
from interpreter.sessions.provisioning.restore import Restorer
from interpreter.sessions.provisioning.sandbox_factory import SandboxFactory
from interpreter.sessions.provisioning.storage_quota import StorageQuota
from interpreter.sessions.state.coordinator import Coordinator
from interpreter.settings import Settings
from interpreter.store.blobs import Blobs
from interpreter.store.shared_tables import SharedTables
from interpreter.volumes.mounter import Mounter


class SandboxServices:
    """Admission, saved state, the pool, and the factory that draws on all three."""

    def __init__(
        self,
        settings: Settings,
        backend: Backend,
        background: Background,
        *,
        tables: SharedTables,
        coordinator: Coordinator,
        blobs: Blobs,
        projects: Projects,
        mounter: Mounter,
        proxy_certificate: str,
    ) -> None:
        self.admission = admission = Admission(settings, backend.host_memory_bytes(), projects)
        quota = StorageQuota(tables, blobs, projects)
        self.checkpoints = checkpoints = CheckpointStore(blobs, quota, backend, background, coordinator)
        launcher = Launcher(settings, backend, background, proxy_certificate)
        self.provisioner = Provisioner(
            settings, backend, checkpoints, launcher, admission, background, mounter.catalog
        )
        restorer = Restorer(launcher, self.provisioner, admission, checkpoints, coordinator, projects)
        self.factory = SandboxFactory(admission, launcher, self.provisioner, restorer, mounter)
