"""Obtaining a release of gVisor from its makers, for `cellblock runsc update`."""

import bz2
import hashlib
import http.client
import ipaddress
import platform
import re
import shutil
import tarfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import IO
from urllib.parse import urlsplit

from interpreter.common.limits import KIB, MIB
from interpreter.errors import SetupError
from interpreter.sandbox import host_tools
from interpreter.sandbox.runsc import binary

RELEASES_URL = "https://storage.googleapis.com/gvisor/releases/release"
ARCHIVE = "gvisor.tar.bz2"
# The release of September 2026 is 166 MB to download, and has under ten files.
MAX_ARCHIVE_BYTES = 1024 * MIB
MAX_UNPACKED_BYTES = 2048 * MIB
MAX_ENTRIES = 200
MAX_DOWNLOAD_S = 3600
_MAX_CHECKSUM_BYTES = 4 * KIB
_MAX_SILENCE_S = 60
_ARCHITECTURES = ("x86_64", "aarch64")


def update(folder: Path, releases_url: str, release: str, progress: host_tools.Progress) -> binary.Runsc:
    """Download, verify and unpack a release among the copies of runsc in `folder`, and make it current.

    Until the last step, which is one rename, servers find what they found before. No other copy is touched.
    """
    if not re.fullmatch(r"latest|20\d{6}(\.\d+)?", release):
        raise SetupError(f"{release!r} names no release of gVisor. Give a date, such as 20260914, or latest.")
    if (machine := platform.machine()) not in _ARCHITECTURES:
        raise SetupError(f"gVisor is released for {' and '.join(_ARCHITECTURES)}, and not for {machine}.")
    url = f"{releases_url.rstrip('/')}/{release}/{machine}/{ARCHIVE}"
    # Not under the lock of the copies, for which a server that starts would have to wait.
    with host_tools.locked_scratch(folder / "download", progress) as scratch:
        expected = _published_checksum(f"{url}.sha512")
        progress(f"Downloading {url}")
        if (actual := _download(url, scratch / ARCHIVE)) != expected:
            raise SetupError(
                f"The download does not match its checksum: its SHA-512 is {actual}, and not {expected}. "
                "Nothing was installed. Try again, in case a release came out just now."
            )
        progress("The checksum matches. Unpacking")
        _unpack(scratch / ARCHIVE, scratch / "release")
        try:
            unpacked = binary.probe(scratch / "release/runsc")
        except SetupError as error:
            raise SetupError(f"The release cannot be used, so nothing was installed: {error}.") from None
        copy = binary.copy_to_assets(unpacked, folder, progress)
        (scratch / "link").symlink_to(copy.path.parent.name)
        (scratch / "link").replace(folder / binary.CURRENT)
        host_tools.run("write runsc to disk", ["sync", folder])
    return copy


def require_secure(url: str) -> None:
    """Refuse all but HTTPS, and HTTP on loopback. The checksum is only as good as the way that it comes."""
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme == "https" and parts.hostname:
            return
        if parts.scheme == "http" and (
            parts.hostname == "localhost" or ipaddress.ip_address(parts.hostname or "").is_loopback
        ):
            return
    raise SetupError(f"gVisor is downloaded only over HTTPS, or from loopback, and not from {url[:200]}.")


class _SecureOnly(urllib.request.BaseHandler):
    """A check of each request, including those that redirects lead to."""

    handler_order = 0

    def default_open(self, request: urllib.request.Request) -> None:
        require_secure(request.full_url)


def _chunks(url: str, max_bytes: int) -> Iterator[bytes]:
    """Yield the body at a URL. Raise `SetupError` if it fails, or is too large or too slow."""
    require_secure(url)
    size, deadline = 0, time.monotonic() + MAX_DOWNLOAD_S
    try:
        with urllib.request.build_opener(_SecureOnly).open(url, timeout=_MAX_SILENCE_S) as response:
            # Its `length` is what remains of the size that the server announced, if it did.
            while size + (response.length or 0) <= max_bytes and (chunk := response.read1(MIB)):
                size += len(chunk)
                if time.monotonic() > deadline:
                    raise SetupError(f"Could not download {url}: it took over {MAX_DOWNLOAD_S} s.")
                yield chunk
            if size + (response.length or 0) > max_bytes:
                raise SetupError(f"Could not download {url}: it is over {max_bytes:,} bytes.")
            if response.length:
                raise SetupError(f"Could not download {url}: the connection ended early.")
    except urllib.error.HTTPError as error:
        raise SetupError(f"Could not download {url}: the server answered {error.code}.") from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise SetupError(f"Could not download {url}: {getattr(error, 'reason', error)}.") from None


def _published_checksum(url: str) -> str:
    """Return the checksum in a file that `sha512sum` wrote."""
    found = re.match(rb"\s*([0-9a-fA-F]{128})(\s|$)", b"".join(_chunks(url, _MAX_CHECKSUM_BYTES)))
    if found is None:
        raise SetupError(f"{url} holds no SHA-512 checksum.")
    return found[1].decode().lower()


def _download(url: str, path: Path) -> str:
    """Download a file, and return its SHA-512."""
    digest = hashlib.sha512()
    with path.open("xb") as file:
        for chunk in _chunks(url, MAX_ARCHIVE_BYTES):
            digest.update(chunk)
            file.write(chunk)
    return digest.hexdigest()


class _BoundedArchive(bz2.BZ2File):
    """A compressed file that fails past `MAX_UNPACKED_BYTES`, counting headers and skipped entries too."""

    def read(self, size: int | None = -1) -> bytes:
        if self.tell() > MAX_UNPACKED_BYTES:
            raise SetupError(f"The release unpacks to over {MAX_UNPACKED_BYTES:,} bytes.")
        try:
            return super().read(size)
        except (OSError, EOFError) as error:
            raise tarfile.ReadError(str(error)) from None


def _unpack(archive: Path, target: Path) -> None:
    """Unpack runsc and its sidecars, as plain files with our own owner and mode. Skip all else."""
    (target / binary.SIDECARS).mkdir(parents=True)
    try:
        with (
            _BoundedArchive(archive) as stream,
            tarfile.open(fileobj=stream, mode="r|", bufsize=64 * KIB) as entries,
        ):
            for count, entry in enumerate(entries, 1):
                if count > MAX_ENTRIES:
                    raise SetupError(f"The release has over {MAX_ENTRIES} entries.")
                if (name := _wanted_name(entry)) and (content := entries.extractfile(entry)):
                    _write_program(content, target, name)
    except tarfile.TarError as error:
        raise SetupError(f"The release is not a whole tar archive compressed with bzip2: {error}.") from None
    if not (target / "runsc").is_file():
        raise SetupError("The release has no runsc in it.")


def _write_program(content: IO[bytes], target: Path, name: PurePosixPath) -> None:
    try:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        with (target / name).open("wb") as file:
            shutil.copyfileobj(content, file)
        (target / name).chmod(0o755)
    except OSError as error:
        raise SetupError(
            f"The release's entry {str(name)[:200]!r} cannot be unpacked: {error.strerror}."
        ) from None


def _wanted_name(entry: tarfile.TarInfo) -> PurePosixPath | None:
    """Return where an entry goes, or None if it is not needed. Refuse one that is not safe."""
    name = PurePosixPath(entry.name)
    if name.is_absolute() or ".." in name.parts:
        raise SetupError(f"The release's entry {entry.name[:200]!r} leads out of it.")
    if entry.isdir() or not (name.parts == ("runsc",) or name.parent.is_relative_to(binary.SIDECARS)):
        return None
    if not entry.isfile() or entry.issparse():
        raise SetupError(f"The release's entry {entry.name[:200]!r} is not a plain file.")
    return name
