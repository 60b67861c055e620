"""The images that a session can have, and what code finds in one."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from interpreter.errors import Conflict, Forbidden, Invalid
from interpreter.models import Limits, LimitsRequest, SandboxRequest, VolumeMount
from interpreter.policy.projects import Projects
from interpreter.policy.roles import Principal
from interpreter.policy.secrets import AwsSecret, Secrets
from interpreter.sandbox.contract import Backend, Image, Software
from interpreter.sessions.request_checks import resolve_limits
from interpreter.sessions.state.coordinator import Coordinator
from interpreter.sessions.state.record import SessionRecord
from interpreter.settings import Settings

_NAMED_IN_ERRORS = 20


class Kernelspec(NamedTuple):
    """A kernelspec's name, with the image that has it."""

    image: Image
    name: str


@dataclass(frozen=True)
class SessionEnvironment:
    """What code in a session can use, for the tool descriptions that a model reads."""

    image: Image
    software: Software
    limits: Limits
    saves_memory: bool
    reachable: list[str]
    """The `match` of each egress rule that does not deny."""
    can_install: bool
    secrets: list[str]
    """The names of the plain secrets."""
    aws_secrets: list[str]
    volumes: Sequence[VolumeMount] = ()
    tcp_variables: Sequence[str] = ()
    """The variables that lead to the hosts of the project's TCP rules."""


class ImageCatalog:
    """Looks up the backend's images for the front doors."""

    def __init__(
        self,
        settings: Settings,
        backend: Backend,
        projects: Projects,
        secrets: Secrets,
        coordinator: Coordinator,
    ) -> None:
        self._coordinator = coordinator
        self._settings, self._backend, self._projects, self._secrets = settings, backend, projects, secrets

    def _qualified_names(self, project_id: str) -> dict[str, str]:
        """Return the qualified names of a project's images, by name. Its own hide the server's."""
        names, prefix = self._backend.image_names(), f"{project_id}/"
        own = {name.removeprefix(prefix): name for name in names if name.startswith(prefix)}
        return {name: name for name in names if "/" not in name} | own

    def names(self, project_id: str) -> list[str]:
        return sorted(self._qualified_names(project_id))

    def images(self, project_id: str) -> list[Image]:
        return list(filter(None, map(self._backend.find_image, self._qualified_names(project_id).values())))

    def kernelspec_name(self, image_name: str, kernelspec: str) -> str:
        """Return a kernelspec's name in Jupyter, which has one list of names for all images."""
        return kernelspec if image_name == self._settings.default_image else f"{kernelspec}-{image_name}"

    def kernel_logos(self, image: Image, kernelspec: str) -> Mapping[str, bytes]:
        return self._backend.kernel_logos(image, kernelspec)

    def describe_session(self, record: SessionRecord) -> SessionEnvironment:
        environment = self._describe(record.project_id, record.image, record.limits, record.has_egress)
        return replace(environment, volumes=record.volumes)

    def describe_new_session(self, principal: Principal, image: str | None) -> SessionEnvironment:
        limits = resolve_limits(LimitsRequest(), self._settings)
        return self._describe(principal.project_id, self.image(principal.project_id, image), limits, True)

    def image_for(self, principal: Principal, request: SandboxRequest) -> Image:
        """Return the image that a request for a new sandbox names, with root if it asks for that."""
        if request.root:
            self.require_root_allowed(principal)
        return self.image(principal.project_id, request.image).with_root(request.root)

    def require_root_allowed(self, principal: Principal) -> None:
        """Refuse a new sandbox with root, unless the principal may have one and the backend can give it."""
        if not (principal.is_operator or self._projects.get(principal.project_id).policy.allow_root):
            message = "This project may not have root. Its operator can set allow_root in its policy."
            raise Forbidden("root_not_allowed", message)
        if not self._backend.capabilities.gives_root:
            raise Conflict(
                "unsupported_by_backend",
                f"The {self._settings.backend} backend gives no root, as it could not save what root has "
                "changed. Use the runsc backend.",
            )

    def image(self, project_id: str, name: str | None) -> Image:
        """Find one of a project's images by name, or raise. None stands for the default."""
        name = name or self._settings.default_image
        # A name with a slash could be another project's qualified one.
        if "/" not in name:
            own = f"{project_id}/{name}"
            qualified = own if self._backend.has_project_image(own) else name
            if image := self._backend.find_image(qualified):
                return image
            self._coordinator.require_image_arrived(qualified)
            if qualified != name:
                raise Conflict("image_missing", f"The files of the image {name!r} are gone. Import it again.")
        names = self.names(project_id)
        listed = names[:_NAMED_IN_ERRORS] + ["and more"] * (len(names) > _NAMED_IN_ERRORS)
        raise Invalid(
            "unknown_image",
            f"There is no image {name!r}. This server has: {', '.join(listed)}. An admin can add one with "
            "POST /v1/images, and its operator with `cellblock image build` or `import`.",
        )

    def _describe(
        self, project_id: str, image: Image, limits: Limits, has_egress: bool
    ) -> SessionEnvironment:
        secrets = self._secrets.for_project(project_id)
        project = self._projects.get(project_id)
        rules, routes = (project.policy.egress, project.tcp) if has_egress else ([], {})
        return SessionEnvironment(
            image,
            self._backend.software(image),
            limits,
            self._backend.capabilities.saves_memory,
            reachable=[rule.match for rule in rules if rule.action != "deny"],
            can_install=has_egress and self._settings.allow_package_index,
            secrets=[secret.name for secret in secrets if not isinstance(secret, AwsSecret)],
            aws_secrets=[secret.name for secret in secrets if isinstance(secret, AwsSecret)],
            tcp_variables=[name for route in routes.values() for name in route.variables],
        )
