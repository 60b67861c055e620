"""Running skopeo, which does all the talking to a registry. It gets none of the host's logins."""

import base64
import errno
import json
import os
import re
import shutil
import subprocess
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from interpreter.common import limits
from interpreter.models import RegistryCredentials
from interpreter.sandbox.images.references import Reference
from interpreter.sandbox.images.tracking import Cause, ImportFailed, Tracker

_POLL_S = 0.2
_SIGNATURE_POLICY = Path("/etc/containers/policy.json")
_INHERITED = ("PATH", "SSL_CERT_FILE", "SSL_CERT_DIR", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY")
# The host's configuration may name a credential helper, which would answer with the host's own login.
_NO_HELPERS = 'credential-helpers = ["containers-auth.json"]\n'
_CAUSES: list[tuple[str, Cause, str]] = [
    (r"digest did not match|does not match (provided|selected|expected)", "digest_mismatch",
     "What the registry sent for {source} does not match its digest."),
    (r"toomanyrequests|too many requests", "pull_failed",
     "The registry limits the rate of pulls, and refused {source} for now."),
    (r"unauthorized|authentication required|invalid username|denied:|is denied|403 \(?forbidden",
     "registry_denied",
     "The registry refused {login} for {source}. Some say so too of a repository that does not exist."),
    (r"manifest unknown|name unknown|reading manifest.*(not found|404)", "source_not_found",
     "The registry has no image {source}. Check its name, and its tag or digest."),
    (r"\bEOF\b|connection reset|broken pipe", "pull_failed", "The pull of {source} broke off."),
    (r"x509: ", "pull_failed",
     "The registry's certificate is not trusted, so {source} was not pulled. If the registry has an "
     "authority of its own, the operator can add that to the host's."),
    (r"pinging|no such host|connection refused", "pull_failed",
     "The registry of {source} cannot be reached."),
    ("", "pull_failed", "{source} could not be pulled."),
]  # fmt: skip


def require_installed() -> None:
    if not shutil.which("skopeo"):
        raise ImportFailed(
            "pull_tool_missing",
            "Pulling an image needs skopeo on the server. On Debian or Ubuntu, run: sudo apt-get install "
            "skopeo. An archive can be imported without it.",
        )


@dataclass(frozen=True)
class Skopeo:
    """skopeo, set up for one repository. All that it writes goes into `folder`."""

    reference: Reference
    credentials: RegistryCredentials | None
    is_insecure: bool
    folder: Path
    tracker: Tracker

    def manifest(self, digest: str | None) -> bytes:
        """Return a manifest or an index as the registry has it. None stands for the reference's tag."""
        return self._run(["inspect", "--raw"], "", [f"docker://{self.reference.at(digest)}"])

    def config(self, manifest_digest: str) -> bytes:
        source = f"docker://{self.reference.at(manifest_digest)}"
        return self._run(["inspect", "--raw", "--config"], "", [source])

    def copy(self, manifest_digest: str, layout: str, measure: Callable[[], int]) -> None:
        """Download the blobs that an OCI layout in `folder` lacks. `measure` gives the bytes so far."""
        options = ["copy", "--quiet", "--remove-signatures", "--dest-oci-accept-uncompressed-layers"]
        places = [f"docker://{self.reference.at(manifest_digest)}", f"oci:{layout}:image"]
        self._run(options, "src-", places, measure)

    def _environment(self) -> dict[str, str]:
        (settings := self.folder / ".config/containers/registries.conf.d").mkdir(parents=True, exist_ok=True)
        (settings / "logins.conf").write_text(_NO_HELPERS)
        inherited = {name: value for name, value in os.environ.items() if name.upper() in _INHERITED}
        own = dict.fromkeys(("HOME", "TMPDIR", "XDG_RUNTIME_DIR"), str(self.folder))
        # As root, it would otherwise keep a list of every project's blobs in /var/lib.
        return inherited | own | {"_CONTAINERS_ROOTLESS_UID": str(os.geteuid() or 65534)}

    def _logins(self) -> bytes:
        if self.credentials is None:
            return b"{}"
        pair = f"{self.credentials.username}:{self.credentials.password.get_secret_value()}"
        login = {"auth": base64.b64encode(pair.encode()).decode()}
        return json.dumps({"auths": {self.reference.registry: login}}).encode()

    def _run(
        self, command: Sequence[str], side: str, places: Sequence[str], measure: Callable[[], int] = int
    ) -> bytes:
        with ExitStack() as stack:
            # In memory, so that no crash leaves a password on the disk.
            logins, output, complaints = (
                stack.enter_context(os.fdopen(os.memfd_create("skopeo"), "w+b", 0)) for _ in range(3)
            )
            logins.write(self._logins())
            argv = [
                *["setpriv", "--pdeathsig", "KILL", "skopeo"],
                *([] if _SIGNATURE_POLICY.exists() else ["--insecure-policy"]),
                *command,
                f"--{side}authfile=/proc/self/fd/{logins.fileno()}",
                *([] if self.credentials else [f"--{side}no-creds"]),
                f"--{side}tls-verify={str(not self.is_insecure).lower()}",
                *places,
            ]
            process = subprocess.Popen(
                argv,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=complaints,
                pass_fds=[logins.fileno()],
                env=self._environment(),
                cwd=self.folder,
                process_group=0,
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            self._wait(process, measure)
            if process.returncode:
                complaints.seek(0)
                raise self._failure(complaints.read(limits.MIB).decode(errors="replace"))
            output.seek(0)
            return output.read(limits.MAX_IMAGE_DOCUMENT_BYTES + 1)

    def _wait(self, process: subprocess.Popen[bytes], measure: Callable[[], int]) -> None:
        received, moved_at = 0, time.monotonic()
        while process.returncode is None:
            with suppress(subprocess.TimeoutExpired):
                process.wait(_POLL_S)
            if (now := max(measure(), received)) > received:
                moved_at = time.monotonic()
            self.tracker.advance(now - received)
            received = now
            if process.returncode is None and time.monotonic() - moved_at > limits.PULL_IDLE_TIMEOUT_S:
                raise ImportFailed(
                    "pull_failed",
                    f"The pull of {self.reference.at(self.reference.digest)} broke off: the registry sent "
                    f"nothing for {limits.PULL_IDLE_TIMEOUT_S} s.",
                )

    def _failure(self, complaints: str) -> Exception:
        said = (complaints.strip().splitlines() or ["nothing"])[-1]
        if quoted := re.search(r'msg="(.*)"', said):
            said = quoted[1].replace('\\"', '"')
        said = re.sub(r'^Error parsing image name "[^"]*": ', "", said)
        if "no space left on device" in said:
            return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        # A redirect's URL may be signed, and a registry may repeat what it was sent.
        said = re.sub(r"\?[^\s\"]+", "", said).replace(str(self.folder), "")
        if self.credentials:
            said = said.replace(self.credentials.password.get_secret_value(), "***")
        # A repository's name must not pass for a cause.
        words = said.replace(f"/{self.reference.path}", "").replace(f":{self.reference.tag}", "")
        cause, message = next((c, text) for pattern, c, text in _CAUSES if re.search(pattern, words, re.I))
        login = "these credentials" if self.credentials else "a pull with no credentials"
        message = message.format(source=self.reference.at(self.reference.digest), login=login)
        return ImportFailed(cause, f"{message} skopeo said: {said[-500:]}")
