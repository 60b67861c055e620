"""What the extension's handlers have in common. Jupyter's own login guards them all."""

import json
from typing import Any, TypeVar, cast

from jupyter_server.base.handlers import APIHandler, JupyterHandler
from pydantic import BaseModel, ValidationError

from interpreter.client.lab.contents import SessionContents
from interpreter.client.lab.remote import LabError, RemoteSession

Body = TypeVar("Body", bound=BaseModel)


class SessionHandler(JupyterHandler):
    """A handler that reaches the session."""

    @property
    def contents(self) -> SessionContents:
        return cast(SessionContents, self.contents_manager)

    @property
    def remote(self) -> RemoteSession:
        return self.contents.remote


class JsonHandler(SessionHandler, APIHandler):
    """A handler of JSON, which gives a refusal's message word for word."""

    def body_as(self, model: type[Body]) -> Body:
        try:
            return model.model_validate_json(self.request.body or b"{}")
        except ValidationError as error:
            problem = error.errors()[0]
            where = ".".join(map(str, problem["loc"])) or "body"
            raise LabError(400, "invalid_request", f"{where}: {problem['msg']}.") from None

    def reply(self, document: object, status: int = 200) -> None:
        self.set_status(status)
        self.finish(None if status == 204 else json.dumps(document))

    def write_error(self, status_code: int, **details: Any) -> None:
        if isinstance(error := details.get("exc_info", (None, None))[1], LabError):
            self.reply({"message": error.message, "reason": error.code}, status_code)
        else:
            super().write_error(status_code, **details)
