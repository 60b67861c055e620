"""The tools' argument models, and the descriptions that a model is given."""

from collections.abc import Sequence
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from interpreter.api.request_body import format_validation_errors
from interpreter.common import limits
from interpreter.errors import Invalid
from interpreter.models import Identifier, SandboxPath, Seconds, Tool
from interpreter.models.searches import MAX_GLOB_CHARS
from interpreter.sessions.image_catalog import SessionEnvironment
from interpreter.settings import Settings

DEFAULT_WAIT_S = 45
"""How long a call waits for a job that may go on after it. MCP's TypeScript clients give up after 60 s."""
_MAX_LINE = 10**12
_MAX_LISTED_PACKAGES = 150
_MAX_LISTED_PROGRAMS = 60
_MAX_LISTED_DESTINATIONS = 30


class Arguments(BaseModel):
    """The base of the tools' argument models.

    A subclass's docstring is its tool's description. OpenAI's APIs have cut those at 1,024 characters.
    """

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True)
    name: ClassVar[str]
    is_read_only: ClassVar[bool] = False
    can_start_session: ClassVar[bool] = False
    """Whether the tool is of any use in an empty session, so that a call may create one."""


class RunCode(Arguments):
    """Run code in a Jupyter kernel in a Linux sandbox. You get what it prints, the value of its last line,
    and any figures as images. Variables, imports and files last from call to call{lifetime}. The folder is
    {folder}. Files that you change {in_workspace} come back as download links for the user. {network}
    {root_and_input} Limits: {memory_mb} MB of memory, {cpus:g} CPU, {timeout_s:g} s a call. Output past
    {text_chars:,} characters is cut. If variables are ever lost, the result says so.
    """

    name, can_start_session = "run_code", True
    code: str = Field(max_length=limits.MAX_CODE_CHARS)
    """{python}{reach}{volumes}"""
    language: Identifier | None = None
    """One of: {languages}. The default is python. Each has its own variables, and they share the files."""
    timeout_s: Seconds | None = None
    """The default is {timeout_s:g}, and the most is {max_timeout_s:g}."""


class RunCommand(Arguments):
    """Run a Bash command in {workdir}, in the sandbox of run_code and with its limits. {network}
    {root} Each call is a new shell with an empty stdin. You get stdout and stderr together, and
    the exit code unless it is 0.
    """

    name, can_start_session = "run_command", True
    command: str = Field(max_length=limits.MAX_ARGUMENT_CHARS - 100, pattern=r"^[^\x00]*$")
    """The sandbox has {programs}.{debian_packages}"""
    timeout_s: Seconds | None = None
    """The default is {timeout_s:g}. The most, and the default in the background, is {max_timeout_s:g}."""
    background: bool = False
    """Return at once with an id, and let it run on, as for a server."""


class ReadFile(Arguments):
    """Read a file in the sandbox: UTF-8 text, up to {text_chars:,} bytes at a time, or a PNG, JPEG, GIF or
    WebP picture. For any other file you get a download link.
    """

    name, is_read_only = "read_file", True
    path: SandboxPath
    """Relative to /workspace, or absolute."""
    offset: int = Field(0, ge=0)
    """The byte to start at."""
    start_line: int | None = Field(None, ge=1, le=_MAX_LINE)
    """Or the line to start at. The first is 1."""
    line_count: int | None = Field(None, ge=1, le=_MAX_LINE)


class WriteFile(Arguments):
    """Write a text file in the sandbox, making its folders and replacing any file of that name."""

    name, can_start_session = "write_file", True
    path: SandboxPath
    """Relative to /workspace, or absolute."""
    content: str


class EditFile(Arguments):
    """Replace a piece of text in a file. It must match exactly, white space included, and only once."""

    name = "edit_file"
    path: SandboxPath
    old: str = Field(max_length=limits.MAX_CODE_CHARS)
    new: str = Field(max_length=limits.MAX_CODE_CHARS)


class SearchFiles(Arguments):
    """Find the lines that match a pattern, as path:line:text. Binary files and folders such as .git and
    node_modules are skipped.
    """

    name, is_read_only = "search_files", True
    pattern: str = Field(min_length=1, max_length=limits.MAX_PATTERN_CHARS)
    """A Python regular expression. Start with (?i) to ignore case."""
    path: SandboxPath = ""
    """A file or a folder. The default is /workspace."""
    glob: str = Field("", max_length=MAX_GLOB_CHARS)
    """Only files like this, such as *.py."""


class ListFiles(Arguments):
    """List a folder in the sandbox, with the sizes of its files."""

    name, is_read_only = "list_files", True
    path: SandboxPath = ""
    """The default is /workspace."""
    after: str = Field("", max_length=1024)
    """Where a long listing said to go on."""


class ReadOutput(Arguments):
    """Read the whole output of run_code or run_command, a piece at a time, as when it was cut."""

    name, is_read_only = "read_output", True
    id: Identifier
    """As given at the end of its result."""
    offset: int = Field(0, ge=0)
    """The character to start at."""


class WaitForOutput(Arguments):
    """Wait for code or a command that is still running. You get its result if it ends, or else its new
    output.
    """

    name, is_read_only = "wait_for_output", True
    id: Identifier
    after: int = Field(0, ge=0)
    """As given in the last result, to skip what you have seen."""
    wait_s: float = Field(DEFAULT_WAIT_S, ge=0, le=limits.MAX_TOOL_WAIT_S)
    """The default is {wait_s}. Use 0 to look at a server's output."""


class StopCommand(Arguments):
    """Stop a command that is still running, with all that it started. It stops code from run_code too."""

    name = "stop_command"
    id: Identifier


class PreviewPort(Arguments):
    """Get a link at which the user can open a web server that runs in the sandbox."""

    name = "preview_port"
    port: int = Field(ge=1, le=65535)


class Reset(Arguments):
    """Restart the sandbox's kernels, losing all variables and imports. Files stay, unless you say so."""

    name = "reset"
    delete_files: bool = False
    """Also empty /workspace."""


TOOLS = {tool_class.name: tool_class for tool_class in Arguments.__subclasses__()}


def find_tool(name: str) -> type[Arguments]:
    """Return a tool's argument model by the tool's name, or raise `Invalid`."""
    if name not in TOOLS:
        raise Invalid("unknown_tool", f"There is no tool {name[:80]!r}. The tools are: {', '.join(TOOLS)}.")
    return TOOLS[name]


def parse(name: str, arguments: object) -> Arguments:
    """Validate a tool's arguments, given as an object or as JSON text.

    Null stands for an argument that is left out, as models in a strict mode send it.
    """
    tool_class = find_tool(name)
    usage = f"{name} takes a JSON object with: {', '.join(tool_class.model_fields)}."
    try:
        decoded = from_json(arguments.strip() or "{}") if isinstance(arguments, str) else arguments
    except ValueError as error:
        raise Invalid("invalid_request", f"The arguments are not valid JSON: {error}. {usage}") from None
    if not isinstance(decoded, dict):
        raise Invalid("invalid_request", f"The arguments are no object. {usage}")
    try:
        return tool_class.model_validate({key: value for key, value in decoded.items() if value is not None})
    except ValidationError as error:
        raise Invalid("invalid_request", f"{format_validation_errors(error, 'argument')} {usage}") from None


def describe(environment: SessionEnvironment, settings: Settings) -> list[Tool]:
    """Build the tools' definitions, with the environment's limits and packages in their descriptions."""
    values = _template_values(environment, settings)

    def render(text: str) -> str:
        return " ".join(text.split()).format_map(values)

    def tool(tool_class: type[Arguments]) -> Tool:
        schema = tool_class.model_json_schema()
        properties = {name: _portable_schema(field) for name, field in schema["properties"].items()}
        for field in properties.values():
            field |= {"description": render(field["description"])} if "description" in field else {}
        shape = {
            "properties": properties,
            "required": schema.get("required", []),
            "additionalProperties": False,
        }
        return Tool(
            name=tool_class.name,
            description=render(schema["description"]),
            input_schema={"type": "object", **shape},
            is_read_only=tool_class.is_read_only,
        )

    return list(map(tool, TOOLS.values()))


def _portable_schema(field: dict[str, Any]) -> dict[str, Any]:
    """Reduce a field's JSON schema to the keywords that every model vendor accepts."""
    merged = field | next(iter(field.get("anyOf", [])), {})
    return {key: merged[key] for key in ("type", "description") if key in merged}


def _template_values(environment: SessionEnvironment, settings: Settings) -> dict[str, object]:
    """Return the values of the placeholders in the tools' descriptions."""
    image, granted = environment.image, environment.limits
    lifetime = f", for {granted.ttl_s:g} s in all" if granted.ttl_s else ""
    if not environment.saves_memory:
        lifetime += f", but variables go after {settings.hibernate_after_s:g} s unused"
    volumes = [f"{m.path} ({'read-only' if m.read_only else 'writable'})" for m in environment.volumes]
    software, network = _software_template_values(environment), _network_template_values(environment)
    python = f"Python {image.python_version} has {software['packages']}.{network['installing']}"
    return {
        **dict(granted),
        "timeout_s": granted.execution_timeout_s,
        "max_timeout_s": settings.max_execution_timeout_s,
        "wait_s": DEFAULT_WAIT_S,
        "text_chars": settings.max_text_chars,
        "python": f"Python cannot run here. {image.python_problem}" if image.python_problem else python,
        "languages": ", ".join(image.languages),
        "lifetime": lifetime,
        "volumes": f" Files in these folders outlast the session: {', '.join(volumes)}." * bool(volumes),
        **_access_template_values(environment),
        **software,
        **network,
    }


def _access_template_values(environment: SessionEnvironment) -> dict[str, str]:
    """Say where code starts, what it can write, and whether it is root."""
    workdir, has_root = environment.image.working_folder, environment.image.has_root
    is_usual = workdir == "/workspace" and not has_root
    writable = f"only {'it' if is_usual else '/workspace'} and /tmp"
    if has_root:
        writable = "/workspace, /tmp and the rest of the system"
    return {
        "workdir": workdir,
        "folder": f"{workdir}; {writable} can be written, {environment.limits.disk_mb} MB each",
        "in_workspace": "there" if is_usual else "in /workspace",
        "root": "You are root." if has_root else "There is no root.",
        "root_and_input": f"{'You are root. There is' if has_root else 'There is no root and'} no input().",
    }


def _software_template_values(environment: SessionEnvironment) -> dict[str, str]:
    software = environment.software
    versions = [
        f"{name} {'.'.join(version.split('.')[:2])}" for name, version in sorted(software.packages.items())
    ]
    packages = f"these packages, with their dependencies: {_listing(versions, _MAX_LISTED_PACKAGES)}"
    programs = f", and these programs: {_listing(software.programs, _MAX_LISTED_PROGRAMS)}"
    debian_packages = f" It also has Debian's {_listing(software.debian_packages, _MAX_LISTED_PROGRAMS)}."
    return {
        "packages": packages if versions else "its standard library",
        "programs": "the basic Unix tools" + programs * bool(software.programs),
        "debian_packages": debian_packages * bool(software.debian_packages),
    }


def _listing(names: Sequence[str], most: int) -> str:
    return ", ".join(names[:most]) + f" and {len(names) - most} more" * (len(names) > most)


def _network_template_values(environment: SessionEnvironment) -> dict[str, str]:
    network = "There is no network, so nothing can be fetched or installed."
    ways = [
        *["HTTP and HTTPS to allowed hosts"] * bool(environment.reachable),
        *["the project's databases"] * bool(environment.tcp_variables),
        *["`pip install`"] * environment.can_install,
    ]
    if ways:
        network = f"The network is closed but for {' and '.join(ways)}."
    reach = ""
    if environment.reachable:
        more = " and others" * (len(environment.reachable) > _MAX_LISTED_DESTINATIONS)
        destinations = ", ".join(
            destination[:100] for destination in environment.reachable[:_MAX_LISTED_DESTINATIONS]
        )
        reach += f" Requests may go to: {destinations}{more}."
    if environment.reachable and environment.secrets:
        reach += f" Credentials for request headers are in os.environ: {', '.join(environment.secrets)}."
    if environment.reachable and environment.aws_secrets:
        reach += " AWS credentials are set up, for boto3 and for Parquet at s3:// URLs."
    if environment.tcp_variables:
        variables = _listing(environment.tcp_variables, 3 * _MAX_LISTED_DESTINATIONS)
        reach += f" Databases and other TCP servers are at these in os.environ: {variables}."
    if any(name.endswith("_URL") for name in environment.tcp_variables):
        reach += " Each URL is PostgreSQL's, and needs no password."
    installing = " `%pip install` adds more." if environment.can_install else " No more can be installed."
    return {"network": network, "reach": reach, "installing": installing}
