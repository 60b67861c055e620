"""The package index that the host's pip would use."""

import json
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote_to_bytes, urlsplit

from interpreter.errors import SetupError
from interpreter.policy.destinations import Destination, UrlPattern
from interpreter.policy.egress_rules import Rule

# pip alone knows all the places of its configuration, and its default index's second host.
_READ_PIP_CONFIG = """
import json
from pip._internal.commands import create_command
from pip._internal.models.index import PyPI
options, _ = create_command("install").parse_args([])
urls = [] if options.no_index else [options.index_url, *options.extra_index_urls]
files = [f"https://{PyPI.file_storage_domain}/"] * any(url.startswith(PyPI.url) for url in urls)
print(json.dumps([urls, files, options.cert]))
"""
_READ_METHODS = frozenset({"GET", "HEAD"})


@dataclass
class PackageIndex:
    """The egress rules, environment, CA files and credentials with which sandboxes reach the index."""

    rules: list[Rule] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    ca_paths: list[Path] = field(default_factory=list)
    _credentials: dict[UrlPattern, bytes] = field(default_factory=dict, repr=False)

    def credentials_for(self, to: Destination) -> bytes | None:
        """Return the index's `user:password` for a request, or None.

        They go only with what the index's own rule allows, whatever else a project may ask of that host.
        """
        matching = (
            credentials for pattern, credentials in self._credentials.items() if pattern.matches_strictly(to)
        )
        return next(matching, None) if to.method in _READ_METHODS else None

    def allow(self, url: str) -> str:
        """Add a rule for an index, and return its URL without the credentials, which the proxy adds."""
        parts = urlsplit(url)
        credentials, _, host = parts.netloc.rpartition("@")
        # An index keeps its files beside its listings, not under them.
        pattern = UrlPattern.parse(f"{parts.scheme}://{host}{parts.path.rstrip('/').rpartition('/')[0]}")
        self.rules.append(Rule("of the package index", pattern, methods=_READ_METHODS, may_be_private=True))
        if credentials:
            self._credentials[pattern] = unquote_to_bytes(
                credentials if ":" in credentials else f"{credentials}:"
            )
        return parts._replace(netloc=host).geturl()


def from_pip_config() -> PackageIndex:
    """Build the `PackageIndex` from the host's pip configuration, or raise `SetupError`. Blocking."""
    process = subprocess.run(
        [sys.executable, "-P", "-c", _READ_PIP_CONFIG], capture_output=True, text=True, check=False
    )
    if process.returncode:
        reason = (process.stderr or process.stdout).strip().rpartition("\n")[2]
        raise SetupError(f"allow_package_index: pip's configuration cannot be read. {reason}")
    urls, files, certificates = json.loads(process.stdout)
    index = PackageIndex(
        ca_paths=[Path(certificates)] if certificates and Path(certificates).is_file() else []
    )
    try:
        public_urls = [index.allow(url) for url in urls if url.lower().startswith(("http://", "https://"))]
    except ValueError as error:
        raise SetupError(
            f"allow_package_index: an index's URL in pip's configuration is wrong: {error}."
        ) from None
    if not public_urls:
        raise SetupError(
            "allow_package_index: pip is configured with no http or https index. Set PIP_INDEX_URL."
        )
    for url in files:
        index.allow(url)
    index.env = {
        "PIP_INDEX_URL": public_urls[0],
        "PIP_EXTRA_INDEX_URL": " ".join(public_urls[1:]),
        "PIP_TRUSTED_HOST": " ".join(
            urlsplit(url).netloc for url in public_urls if url.startswith("http://")
        ),
    }
    return index
