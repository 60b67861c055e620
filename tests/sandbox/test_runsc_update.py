"""`cellblock runsc update`, against a server on loopback that is laid out as gVisor's releases are."""

import bz2
import hashlib
import io
import os
import platform
import stat
import subprocess
import tarfile
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from interpreter.errors import SetupError
from interpreter.sandbox import assets
from interpreter.sandbox.runsc import binary, release
from tests.support.client import connect
from tests.support.server import ASSETS, COMMAND, Server, environment

FLAGS = "systrap -ignore-cgroups -overlay2 -compression -leave-running -sidecar-release-enforcement-policy"


def script(version):
    return f"#!/bin/sh\necho 'runsc version release-{version}.0 {FLAGS}'\n".encode()


def entry(name, content=b"", **fields):
    member = tarfile.TarInfo(name)
    member.size = len(content)
    for field, value in fields.items():
        setattr(member, field, value)
    return member, content


def entries_of(version):
    return [
        entry("runsc", script(version), mode=0o6777, uid=1234),
        entry("containerd-shim-runsc-v1", b"not needed"),
        entry("./gvisor-bin", type=tarfile.DIRTYPE),
        entry("./gvisor-bin/gvisor_sentry", version.encode()),
    ]


def packed(entries):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:bz2", compresslevel=1) as tar:
        for member, content in entries:
            tar.addfile(member, io.BytesIO(content))
    return archive.getvalue()


class Releases(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.answers = f"http://127.0.0.1:{self.server_port}/releases", {}

    def path(self, name="latest"):
        return f"/releases/{name}/{platform.machine()}/gvisor.tar.bz2"

    def publish(self, archive, name="latest"):
        checksum = f"{hashlib.sha512(archive).hexdigest()}  gvisor.tar.bz2\n".encode()
        self.answer(self.path(name), archive)
        self.answer(f"{self.path(name)}.sha512", checksum)

    def answer(self, path, body, status=200, headers=None):
        self.answers[path] = status, {"Content-Length": len(body)} if headers is None else headers, body

    def handle_error(self, *_):
        """The client hangs up on what is too large."""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        status, headers, body = self.server.answers.get(self.path, (404, {}, b""))
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def releases():
    with Releases() as running:
        threading.Thread(target=partial(running.serve_forever, 0.01)).start()
        yield running
        running.shutdown()


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "assets/runsc"


@pytest.fixture
def update(releases, folder):
    return lambda name="latest": release.update(folder, releases.url, name, print)


@pytest.fixture
def assert_refused(releases, folder, update, tmp_path):
    """With a release installed, checks that the next update fails and changes nothing."""
    releases.publish(packed(entries_of("20260914")))
    installed = update()
    before = sorted(tmp_path.rglob("*"))
    releases.publish(packed(entries_of("20261214")))

    def check(why):
        with pytest.raises(SetupError, match=why):
            update()
        assert sorted(tmp_path.rglob("*")) == before
        assert (folder / "current/runsc").resolve() == installed.path

    return check


def run_update(releases, **settings):
    argv = [*COMMAND, "runsc", "update", "--mirror", releases.url]
    env = environment(**{"runsc_path": None, **settings})
    return subprocess.run(argv, env=env, capture_output=True, text=True, check=False)


def test_a_release_is_installed_with_its_sidecars_and_nothing_else(releases, folder, update):
    releases.publish(packed(entries_of("20260914")))
    installed = update()
    assert binary.obtain(None, folder, print) == installed == update()
    files = {path: path.stat() for path in installed.path.parent.rglob("*") if path.is_file()}
    assert sorted(path.name for path in files) == ["gvisor_sentry", "runsc"]
    assert {(stat.S_IMODE(found.st_mode), found.st_uid) for found in files.values()} == {
        (0o755, os.geteuid())
    }


def test_an_update_is_never_collected_and_the_one_before_stays_while_it_is_claimed(
    releases, folder, update, tmp_path
):
    installed = []
    for version in ("20260914", "20261012", "20261214"):
        releases.publish(packed(entries_of(version)), version)
        installed.append(update(version).path)
    assets.claim(folder.parent, tmp_path, [installed[0].parent.name])
    for _ in range(2):
        assets.collect(folder.parent, 0)
    assert [path.exists() for path in installed] == [True, False, True]


@pytest.mark.parametrize(("on_path", "used"), [("20260817", "20260914"), ("20261214", "20261214")])
def test_the_newer_of_the_updated_runsc_and_that_on_path_is_used(
    releases, folder, update, tmp_path, monkeypatch, on_path, used
):
    (tmp_path / "bin/gvisor-bin").mkdir(parents=True)
    for name in ("runsc", "gvisor-bin/gvisor_sentry"):
        (tmp_path / "bin" / name).write_bytes(script(on_path))
        (tmp_path / "bin" / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)
    releases.publish(packed(entries_of("20260914")))
    update()
    assert binary.obtain(None, folder, print).version == f"release-{used}.0"


@pytest.mark.parametrize(
    ("suffix", "answer", "why"),
    [
        ("", (b"something else",), "does not match its checksum"),
        ("", (b"", 404), "gvisor.tar.bz2: the server answered 404"),
        ("", (b"half", 200, {"Content-Length": 8}), "ended early"),
        ("", (b"", 200, {"Content-Length": 1 << 40}), "it is over 1,073,741,824 bytes"),
        (".sha512", (b"", 503), "sha512: the server answered 503"),
        (".sha512", (b"<html>Sign in</html>",), "holds no SHA-512 checksum"),
        (".sha512", (b"0" * 5000, 200, {}), "it is over 4,096 bytes"),
        (".sha512", (b"", 302, {"Location": "ftp://127.0.0.1:1/x"}), "only over HTTPS"),
    ],
)
def test_a_bad_download_changes_nothing(releases, assert_refused, suffix, answer, why):
    releases.answer(releases.path() + suffix, *answer)
    assert_refused(why)


@pytest.mark.parametrize(
    ("entries", "why"),
    [
        ([entry("gvisor-bin/../../../../../escaped")], "leads out of it"),
        ([entry("/escaped")], "leads out of it"),
        ([entry("gvisor-bin/up", type=tarfile.SYMTYPE, linkname="../..")], "not a plain file"),
        ([entry("runsc", type=tarfile.LNKTYPE, linkname="../gvisor.tar.bz2")], "not a plain file"),
        ([entry("gvisor-bin/pipe", type=tarfile.FIFOTYPE)], "not a plain file"),
        ([entry("gvisor-bin/a"), entry("gvisor-bin/a/b")], "'gvisor-bin/a/b' cannot be unpacked"),
        ([entry(f"gvisor-bin/{n}") for n in range(201)], "over 200 entries"),
        ([entry("skipped", bytes(2 << 20))], "unpacks to over 1,048,576 bytes"),
        ([entry("README")], "has no runsc"),
        ([entry("runsc", b"not a program")], "does not run"),
        ([entry("runsc", script("20261214"))], "lacks its sidecars"),
    ],
)
def test_a_bad_archive_changes_nothing(releases, assert_refused, monkeypatch, entries, why):
    monkeypatch.setattr(release, "MAX_UNPACKED_BYTES", 1 << 20)
    releases.publish(packed(entries))
    assert_refused(why)


def test_what_is_not_a_whole_archive_changes_nothing(releases, assert_refused):
    for content in (b"plain", bz2.compress(b"x" * 2000), packed(entries_of("20261214"))[:-40]):
        releases.publish(content)
        assert_refused("not a whole tar archive")


def test_a_download_has_a_time_limit(assert_refused, monkeypatch):
    monkeypatch.setattr(release, "MAX_DOWNLOAD_S", 0)
    assert_refused("took over 0 s")


def test_only_https_and_loopback_will_do():
    for url in (release.RELEASES_URL, "http://127.0.0.1:8000/a", "http://[::1]/", "http://localhost/"):
        release.require_secure(url)
    for url in ("http://mirror.example/", "http://127.0.0.1.example/", "file:///etc", "https://[", "mirror"):
        with pytest.raises(SetupError, match="only over HTTPS"):
            release.require_secure(url)


def test_a_release_is_named_by_its_date(update):
    with pytest.raises(SetupError, match="names no release"):
        update("../nightly/latest")


def test_the_command_says_what_failed_and_what_keeps_the_server_from_using_it(releases, tmp_path):
    failed = run_update(releases, assets_dir=tmp_path)
    assert (failed.returncode, "the server answered 404" in failed.stderr) == (2, True)
    releases.publish(packed(entries_of("20260914")))
    done = run_update(releases, assets_dir=tmp_path, runsc_path="/opt/runsc")
    assert (done.returncode, done.stdout.split()[:2]) == (0, ["runsc", "release-20260914.0"])
    assert "until you unset runsc_path" in done.stderr


@pytest.mark.thorough
async def test_the_server_starts_its_sandboxes_with_the_release_that_was_installed(
    server, releases, second_runsc, tmp_path
):
    real = [second_runsc, *(second_runsc.parent / "gvisor-bin").iterdir()]
    releases.publish(packed(entry(str(p.relative_to(second_runsc.parent)), p.read_bytes()) for p in real))
    own_assets = tmp_path / "assets"
    done = run_update(releases, assets_dir=own_assets)
    assert done.returncode == 0, done.stderr
    # The images are borrowed, so this server must collect none.
    (own_assets / "images").symlink_to(ASSETS / "images")
    settings = {"assets_dir": own_assets, "runsc_path": None, "collect_after_s": 10**9}
    with Server(tmp_path, command=None, pool_size=0, use_templates=False, **settings) as own:
        async with connect(own) as api:
            box = await api.create()
            assert await box.text("1 + 1") == "2"
            origin = own.sandbox_of(box.id).read_metadata().origin
    assert done.stdout.split()[2] == str(own_assets / "runsc" / origin.runsc / "runsc")
