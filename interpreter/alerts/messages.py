"""What a webhook is sent, and what is stored until it has been."""

import hashlib
import uuid
from collections.abc import Iterator
from typing import Literal

from pydantic import BaseModel
from pydantic_core import to_json

from interpreter.models.policy import AlertType
from interpreter.policy.alerts import Alert
from interpreter.policy.projects import Project
from interpreter.store.alerts import AlertRow

# Chats show `text` with its markup, so it has nothing that code or a user chose.
_TEXTS: dict[AlertType, str] = {
    "egress_refused": "An outbound request was refused",
    "placeholder_misused": "Code sent a secret's placeholder to a host that it is not for",
    "process_burst": "Code started a burst of processes",
    "out_of_memory": "A session ran out of memory",
    "execution_denied": "The policy denied a cell or a command",
    "approval_waiting": "Code is waiting for an approval",
    "quota_nearly_spent": "A quota is nearly spent",
}


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


class Message(BaseModel):
    """An alert for one webhook, as the database holds it."""

    format: Literal[1] = 1
    id: str
    type: AlertType
    raised_at: float
    url_sha256: str
    """Picks the webhook from the policy. The URL itself may hold a credential."""
    body: str


def rows_for(alert: Alert, project: Project) -> Iterator[AlertRow]:
    """Yield a row for each webhook that wants an alert."""
    names = {"project_id": project.id, "project_name": project.stored.name, "org": project.stored.org}
    label = f"{project.stored.org}/{project.stored.name}".translate({ord(sign): "_" for sign in "<>@&"})
    text, raised_at = f"{_TEXTS[alert.type]} in the project {label}.", alert.time.timestamp()
    for url in project.webhooks(alert.type):
        alert_id = str(uuid.uuid4())
        body = {"format": 1, "id": alert_id, "type": alert.type, "time": alert.time, "text": text, **names}
        encoded = to_json({**body, "session_id": None, "execution_id": None, **alert.fields}).decode()
        message = Message(
            id=alert_id, type=alert.type, raised_at=raised_at, url_sha256=digest(url), body=encoded
        )
        key = digest(f"{project.id} {message.url_sha256} {alert.type} {alert.subject}")
        yield AlertRow(key, project.id, raised_at + alert.quiet_s, 0, raised_at, message.model_dump_json())
