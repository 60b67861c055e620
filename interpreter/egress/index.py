"""The package index that the host's pip would use."""

import json
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote_to_bytes, urlsplit

from interpreter.errors import SetupError
from interpreter.policy.destinations import Destination, Place
from interpreter.policy.egress_rules import Rule

# pip alone knows all the places of its configuration, and its default index's second host.
_ASK_PIP = """
import json
from pip._internal.commands import create_command
from pip._internal.models.index import PyPI
options, _ = create_command("install").parse_args([])
urls = [] if options.no_index else [options.index_url, *options.extra_index_urls]
files = [f"https://{PyPI.file_storage_domain}/"] * any(url.startswith(PyPI.url) for url in urls)
print(json.dumps([urls, files, options.cert]))
"""
_READING = frozenset({"GET", "HEAD"})


@dataclass
class PackageIndex:
    rules: list[Rule] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    ca_paths: list[Path] = field(default_factory=list)
    _logins: dict[Place, bytes] = field(default_factory=dict, repr=False)

    def login_for(self, to: Destination) -> bytes | None:
        """Only for what the index's own rule allows, whatever else a project may ask of that host."""
        own = (login for place, login in self._logins.items() if place.surely_holds(to))
        return next(own, None) if to.method in _READING else None

    def allow(self, url: str) -> str:
        """Gives the URL without its login, which the proxy adds."""
        parts = urlsplit(url)
        login, _, host = parts.netloc.rpartition("@")
        # An index keeps its files beside its listings, not under them.
        place = Place.parse(f"{parts.scheme}://{host}{parts.path.rstrip('/').rpartition('/')[0]}")
        self.rules.append(Rule("of the package index", place, methods=_READING, may_be_private=True))
        if login:
            self._logins[place] = unquote_to_bytes(login if ":" in login else f"{login}:")
        return parts._replace(netloc=host).geturl()


def of_this_host() -> PackageIndex:
    asked = subprocess.run(
        [sys.executable, "-P", "-c", _ASK_PIP], capture_output=True, text=True, check=False
    )
    if asked.returncode:
        why = (asked.stderr or asked.stdout).strip().rpartition("\n")[2]
        raise SetupError(f"allow_package_index: pip's configuration cannot be read. {why}")
    urls, files, certificates = json.loads(asked.stdout)
    index = PackageIndex(
        ca_paths=[Path(certificates)] if certificates and Path(certificates).is_file() else []
    )
    try:
        shown = [index.allow(url) for url in urls if url.lower().startswith(("http://", "https://"))]
    except ValueError as error:
        raise SetupError(
            f"allow_package_index: an index's URL in pip's configuration is wrong: {error}."
        ) from None
    if not shown:
        raise SetupError(
            "allow_package_index: pip is configured with no http or https index. Set PIP_INDEX_URL."
        )
    for url in files:
        index.allow(url)
    index.env = {
        "PIP_INDEX_URL": shown[0],
        "PIP_EXTRA_INDEX_URL": " ".join(shown[1:]),
        "PIP_TRUSTED_HOST": " ".join(urlsplit(url).netloc for url in shown if url.startswith("http://")),
    }
    return index
