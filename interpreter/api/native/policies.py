"""Routes that set and check projects' policies, and give the keys that sign their alerts."""

import json
import re
import tomllib

from pydantic import ValidationError
from pydantic_core import to_json

from interpreter.api.routing import JsonReply, Routes
from interpreter.errors import RequestError
from interpreter.models.admin import AlertKey, PolicyCheck, PolicyProblem, PolicyText, Project
from interpreter.models.policy import Policy
from interpreter.policy.access_control import AccessControl
from interpreter.policy.roles import Principal
from interpreter.sessions.manager import SessionManager

routes = Routes()
_PROJECT = "/v1/projects/{project}"
_MOST_PROBLEMS = 20


@routes.add("PUT", _PROJECT + "/policy", "operate", {200: Project})
async def set_policy(manager: SessionManager, principal: Principal, project: str, body: Policy) -> JsonReply:
    """Replace a project's policy. It holds at once, for sessions that are running too."""
    projects = manager.access_control.projects
    project_id = projects.find(principal, project).id
    manager.require_support_for(body)
    return JsonReply((await projects.set_policy(principal, project_id, body)).view(is_for_operator=True))


def _line_of(text: str, path: tuple[int | str, ...]) -> int | None:
    """Return the line on which the field at a path most likely is."""
    position, skip = None, 0
    for step in path:
        if isinstance(step, int):
            skip = step
            continue
        key = re.compile(rf"""(?<![\w-])["']?{re.escape(step)}(["']?\s*[:=]|\]\]?)""")
        if found := list(key.finditer(text, position or 0)):
            position, skip = found[min(skip, len(found) - 1)].start(), 0
    return None if position is None else text.count("\n", 0, position) + 1


def _check(manager: SessionManager, text: str) -> PolicyCheck:
    try:
        document = (json.loads if text.lstrip().startswith("{") else tomllib.loads)(text)
        policy = Policy.model_validate_json(to_json(document))
        manager.access_control.projects.check(policy)
        manager.require_support_for(policy)
    except ValidationError as error:
        problems = [
            PolicyProblem(
                message=f"{'.'.join(map(str, each['loc']))}: {each['msg'].removeprefix('Value error, ')}",
                line=_line_of(text, each["loc"]),
            )
            for each in error.errors()[:_MOST_PROBLEMS]
        ]
    except (ValueError, RecursionError) as error:
        line = re.search(r"line (\d+)", str(error))
        problems = [PolicyProblem(message=str(error), line=int(line[1]) if line else None)]
    except RequestError as error:
        message = error.message.removeprefix("The policy was refused. ")
        problems = [PolicyProblem(message=message, line=_line_of(text, (re.split(r"\W", message)[0],)))]
    else:
        return PolicyCheck(policy=policy, problems=[])
    return PolicyCheck(policy=None, problems=problems)


@routes.add("POST", "/v1/policy-checks", "operate", {200: PolicyCheck})
async def check_policy(manager: SessionManager, body: PolicyText) -> JsonReply:
    """Say what is wrong with a policy's text, and change nothing."""
    return JsonReply(_check(manager, body.text.removeprefix("\ufeff")))


@routes.add("GET", _PROJECT + "/alert-key", "operate", {200: AlertKey})
async def get_alert_key(access_control: AccessControl, principal: Principal, project: str) -> JsonReply:
    """Get the key by which a webhook checks that an alert is this project's."""
    project_id = access_control.projects.find(principal, project).id
    return JsonReply(AlertKey(key=await access_control.alert_keys.get(project_id)))


@routes.add("POST", _PROJECT + "/alert-key", "operate", {200: AlertKey})
async def replace_alert_key(access_control: AccessControl, principal: Principal, project: str) -> JsonReply:
    """Replace that key. Alerts that a webhook refuses meanwhile are sent again, signed with the new one."""
    project_id = access_control.projects.find(principal, project).id
    return JsonReply(AlertKey(key=await access_control.alert_keys.replace(principal, project_id)))
