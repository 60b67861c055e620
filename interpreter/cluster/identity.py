"""Says whether a data folder is a single server's or a node's, and of which cluster."""

import uuid
from typing import Literal

from pydantic import BaseModel

from interpreter.errors import SetupError
from interpreter.store.audit import AuditTable
from interpreter.store.audit_filter import EVERYTHING
from interpreter.store.database import Database
from interpreter.store.registry import LocalRegistry

_KEY = ("node", "identity")


class _Identity(BaseModel):
    format: Literal[1] = 1
    node_id: str
    cluster_id: str


async def _stored(database: Database) -> _Identity | None:
    document = (await LocalRegistry(database).documents(_KEY[0])).get(_KEY[1])
    return _Identity.model_validate_json(document) if document else None


async def require_single_server(database: Database) -> None:
    if identity := await _stored(database):
        raise SetupError(
            f"The data folder is that of a node of the cluster {identity.cluster_id}, and holds only a "
            "cache. Set cluster_database_url and object_store_url, or choose another --data-dir."
        )


async def node_id(database: Database, cluster_id: str) -> str:
    """Return the id of the node whose database this is, making an unused one a node's."""
    if (identity := await _stored(database)) is None:
        # Whatever was done on a server has left an audit record.
        if (await AuditTable(database).page(EVERYTHING, 0, 1))[0]:
            raise SetupError(
                "The data folder is a single server's. Give the node an empty --data-dir, and take this "
                "one in with `cellblock cluster import`."
            )
        identity = _Identity(node_id=str(uuid.uuid4()), cluster_id=cluster_id)
        await LocalRegistry(database).change({_KEY: identity.model_dump_json()}, [])
    if identity.cluster_id != cluster_id:
        raise SetupError(
            f"The data folder is that of a node of the cluster {identity.cluster_id}, and "
            f"cluster_database_url is of {cluster_id}. Give the node an empty --data-dir."
        )
    return identity.node_id
