"""A real server in a process of its own, for tests and benchmarks."""

import json
import os
import re
import shutil
import signal
import sqlite3
import ssl
import subprocess
import sys
import time
import urllib.request
from contextlib import closing, suppress
from pathlib import Path

import psutil

from interpreter import settings
from interpreter.sandbox.runsc.folder import SandboxFolder
from interpreter.sandbox.runsc.staging import Staging
from tests.support import docker
from tests.support.forked import ForkedCommand

TOKEN = "test-token-0123456789"
COMMAND = [sys.executable, "-m", "interpreter"]
# runsc and the images are shared with `make serve`, and kept between runs.
ASSETS = settings.load().assets
# Tests count sandboxes. With None, a setting has its real default.
_ONLY_WHAT_IS_ASKED_FOR = {"max_pool_size": 0, "keep_spare_runsc": False}


def environment(**overrides):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("CELLBLOCK_")}
    chosen = {"assets_dir": ASSETS, "operator_token": TOKEN, **_ONLY_WHAT_IS_ASKED_FOR, **overrides}
    for name in ("runsc_path", "docker_runtime"):
        if value := os.environ.get(f"CELLBLOCK_{name.upper()}"):
            chosen.setdefault(name, value)
    # The developer may be signed in to another server, which clients would then use.
    inherited["XDG_CONFIG_HOME"] = str(ASSETS / "test-config")
    return inherited | {
        f"CELLBLOCK_{name.upper()}": str(value) for name, value in chosen.items() if value is not None
    }


class DataFolder:
    """Reads what a server has stored in its `data_dir`."""

    def blobs(self, kind):
        return sorted((self.data_dir / "saved").glob(f"{kind}-*"))

    def query(self, sql, *parameters):
        with closing(sqlite3.connect(self.data_dir / "cellblock.db")) as database:
            return database.execute(sql, parameters).fetchall()

    def record(self, session_id):
        [(document,)] = self.query("SELECT document FROM sessions WHERE id = ?", session_id)
        return json.loads(document)

    def last_saves(self):
        """The blobs that the saves of awake sessions name."""
        records = (json.loads(row[0]) for row in self.query("SELECT document FROM sessions"))
        saves = [record["saved"] for record in records if record["state"] == "running" and record["saved"]]
        parts = [part for saved in saves for part in [*saved["layers"], saved["memory"]] if part]
        return [self.data_dir / "saved" / part["blob"] for part in parts]


class Server(DataFolder):
    def __init__(self, folder, data_dir=None, wrapper=(), command=COMMAND, **overrides):
        """With no `command`, it is forked."""
        self.data_dir = data_dir or folder / "data"
        self.log_path = folder / "server.log"
        self.command, self.overrides = [*wrapper, *COMMAND] if wrapper else command, overrides
        self.process = None
        self.port = 0

    @property
    def url(self):
        scheme = "https" if "tls_cert_path" in self.overrides else "http"
        return f"{scheme}://127.0.0.1:{self.port}{self.overrides.get('base_path', '')}"

    @property
    def trust(self):
        certificate = self.overrides.get("tls_cert_path")
        return certificate and ssl.create_default_context(cafile=certificate)

    def start(self, within_s=900):
        """A later start takes the same port, as a restarted server would."""
        arguments = ["serve", "--port", str(self.port), "--data-dir", str(self.data_dir)]
        env, cwd = environment(**self.overrides), self.log_path.parent
        with self.log_path.open("ab") as log:
            already = log.tell()
            if self.command:
                self.process = subprocess.Popen(
                    [*self.command, *arguments], stdout=log, stderr=log, env=env, cwd=cwd
                )
            else:
                self.process = ForkedCommand(arguments, self.log_path, env, cwd)
        deadline = time.monotonic() + within_s
        while not (
            found := re.search(rb"serving at https?://\S+:(\d+)", self.log_path.read_bytes()[already:])
        ):
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.kill()
                raise RuntimeError(f"the server did not start:\n{self.log}")
            time.sleep(0.05)
        self.port = int(found[1])
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        return self.process.wait(100)

    def call(self, method, path):
        request = urllib.request.Request(
            self.url + path, method=method, headers={"Authorization": f"Bearer {TOKEN}"}
        )
        with urllib.request.urlopen(request, context=self.trust) as response:
            return json.loads(response.read() or "null")

    def wait_for_stock(self, ready=0, within_s=200):
        deadline = time.monotonic() + within_s
        while not all(
            (s["has_template"] or self.is_on_docker or self.is_on_kubernetes) and s["ready"] >= ready
            for s in self.call("GET", "/v1/pool")["items"]
        ):
            assert time.monotonic() < deadline, self.log
            time.sleep(0.05)
        return self

    def wait_for_spare(self, within_s=60):
        """The folder of the runsc that waits for a checkpoint, once it has come as far as its hook."""
        deadline = time.monotonic() + within_s
        while True:
            for folder in self.sandboxes():
                with suppress(OSError, ValueError, psutil.Error):
                    children = psutil.Process(int(folder.launcher_pid.read_text())).children()
                    if any(str(folder.stdin) in child.cmdline() for child in children):
                        return folder
            assert time.monotonic() < deadline, self.log
            time.sleep(0.05)

    def copy_templates_from(self, other):
        """They take seconds to build."""
        self.data_dir.mkdir(mode=0o700, exist_ok=True)
        shutil.copytree(other.data_dir / "keys", self.data_dir / "keys", dirs_exist_ok=True)
        (self.data_dir / "saved").mkdir(exist_ok=True)
        for template in other.blobs("template"):
            shutil.copy(template, self.data_dir / "saved")

    def leftovers(self):
        """Blobs and checkpoints, but for templates."""
        kept = self.blobs("template") + self.last_saves()
        blobs = [path for path in (self.data_dir / "saved").iterdir() if path not in kept]
        written = [path for path in self.staged() if not path.name.startswith("loaded")]
        return blobs + written + self.staged()[len(self.blobs("template")) :]

    def staged(self):
        folder = Staging(Path("/dev/shm"), self.data_dir / "sandboxes", print).folder
        return sorted(folder.glob("*"))

    def mounts(self):
        """What is mounted under its data folder."""
        points = (Path(line.split()[4]) for line in Path("/proc/self/mountinfo").read_text().splitlines())
        return [point for point in points if point.is_relative_to(self.data_dir)]

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        """After a kill, a new server is needed to take the sandboxes down. Deleting beats hibernating."""
        if self.process.poll() is not None and (
            self.is_on_kubernetes
            or (docker.containers_of(self) if self.is_on_docker else self.sandboxes() or self.staged())
            or self.mounts()
        ):
            self.start()
        # A test's server may have another token.
        with suppress(OSError):
            while self.process.poll() is None and (left := self.call("GET", "/v1/sessions")["items"]):
                for session in left:
                    self.call("DELETE", f"/v1/sessions/{session['id']}")
        self.stop()

    @property
    def log(self):
        return self.log_path.read_text(errors="replace")

    def errors(self):
        entries = (json.loads(line) for line in self.log.splitlines() if line.startswith('{"time"'))
        return [entry for entry in entries if entry["level"] in ("error", "critical")]

    def resident_mb(self):
        return psutil.Process(self.process.pid).memory_info().rss / 2**20

    def peak_mb(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1024

    def reset_peak(self):
        Path(f"/proc/{self.process.pid}/clear_refs").write_text("5")

    def descriptors(self):
        return psutil.Process(self.process.pid).num_fds()

    def sandbox_of(self, session_id):
        return SandboxFolder(self.data_dir / "sandboxes" / self.record(session_id)["sandbox_id"])

    @property
    def is_on_docker(self):
        return self.overrides.get("backend") == "docker"

    @property
    def is_on_kubernetes(self):
        return self.overrides.get("backend") == "kubernetes"

    def container_of(self, session_id):
        name = f"cellblock-{self.record(session_id)['sandbox_id']}"
        [container] = (found for found in docker.containers_of(self) if found.name == name)
        return container

    def signal_sandbox(self, session_id, number):
        if self.is_on_docker:
            os.kill(self.container_of(session_id).attrs["State"]["Pid"], number)
        elif self.is_on_kubernetes:
            # Imported late, as benchmarks use this module too and have no need of pytest.
            from tests.support.pods import processes_of

            found = processes_of(
                self.overrides["kubernetes_namespace"], self.record(session_id)["sandbox_id"]
            )
            [sentry, *_] = (process for process in found if "boot" in process.cmdline())
            sentry.send_signal(number)
        else:
            os.kill(int(self.sandbox_of(session_id).sentry_pid.read_text()), number)

    def sandboxes(self):
        return [SandboxFolder(path) for path in (self.data_dir / "sandboxes").glob("*")]


class Footprint:
    """Sandboxes' processes and cgroups, noted while they run, to be looked for when they should be gone."""

    def __init__(self):
        self._processes, self._folders = set(), set()

    def note(self, sandboxes):
        for sandbox in sandboxes:
            self._folders.add(sandbox.path)
            if (description := sandbox.read_metadata()) and description.cgroup:
                self._folders.update(description.cgroup.folders.values())
            try:
                launcher = psutil.Process(int(sandbox.launcher_pid.read_text()))
                self._processes.update([launcher, *launcher.children(recursive=True)])
            except (OSError, ValueError, psutil.Error):
                continue
        return self

    def processes(self):
        def is_alive(process):
            try:
                return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
            except psutil.Error:
                return False

        return [process for process in self._processes if is_alive(process)]

    def folders(self):
        return [folder for folder in self._folders if folder.exists()]

    def remaining(self):
        return self.processes() + self.folders()
