"""A PostgreSQL and an S3 server of a test's own, for a cluster."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from interpreter.sandbox import host_tools
from tests.support.runsc import say
from tests.support.server import ASSETS

MINIO_VERSION = "2025.01.20.14.49.07"


def free_port(host="127.0.0.1"):
    with socket.create_server((host, 0)) as free:
        return free.getsockname()[1]


def postgres_folder():
    """Debian keeps the server's programs off PATH."""
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    assert found, "The cluster's tests need PostgreSQL's server: apt-get install postgresql"
    return Path(found).parent


def from_conda_forge(name, version):
    """Return the folder of the package NAME-server. It is obtained once, and kept beside the assets."""
    folder = ASSETS / "test-tools" / f"{name}-{version}"
    with host_tools.locked_scratch(folder.parent, say) as scratch:
        if not folder.exists():
            assert shutil.which("micromamba"), f"These tests need micromamba, to obtain {name}"
            options = ["--quiet", "--yes", "--channel=conda-forge", f"--prefix={scratch / 'new'}"]
            host_tools.run(f"obtain {name}", ["micromamba", "create", *options, f"{name}-server={version}"])
            (scratch / "new").rename(folder)
    return folder


def minio_path():
    return Path(shutil.which("minio") or from_conda_forge("minio", MINIO_VERSION) / "bin/minio")


class Stores:
    """Both servers, as a context. `wrapper` starts each of their commands, as nsenter would."""

    def __init__(self, host="127.0.0.1", wrapper=(), ports=None):
        self.host, self._wrapper = host, list(wrapper)
        self.database_port, self.store_port = ports or (free_port(host), free_port(host))
        self._password, self._stack = secrets.token_hex(12), ExitStack()

    def __enter__(self):
        with self._stack as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="stores-")))
            self.folder.chmod(0o755)
            self._log = stack.enter_context((self.folder / "log").open("ab"))
            self._start_store()
            self._start_database()
            self._wait_for("pg_isready", "--quiet", f"--host={self.host}", f"--port={self.database_port}")
            self._wait_for("curl", "-fs", "--noproxy", "*", f"{self.store_endpoint()}/minio/health/cluster")
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _spawn(self, argv, stop_with, **options):
        process = subprocess.Popen([*self._wrapper, *argv], stdout=self._log, stderr=self._log, **options)
        self._stack.callback(process.wait)
        self._stack.callback(process.send_signal, stop_with)
        return process

    def _start_store(self):
        (self.folder / "s3").mkdir()
        env = {
            "MINIO_ROOT_USER": "cellblock",
            "MINIO_ROOT_PASSWORD": self._password,
            "HOME": str(self.folder),
        }
        env |= {
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CI_CD": "on",
            "PATH": os.environ["PATH"],
        }
        argv = [
            minio_path(),
            "server",
            "--quiet",
            f"--address={self.host}:{self.store_port}",
            self.folder / "s3",
        ]
        self.store_process = self._spawn(argv, signal.SIGKILL, env=env)

    def _start_database(self):
        (data := self.folder / "postgres").mkdir(mode=0o700)
        (self.folder / "password").write_text(self._password)
        as_user, programs = [], postgres_folder()
        if os.geteuid() == 0:
            # It refuses to run as root.
            shutil.chown(data, "nobody")
            as_user = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]
        options = ["--username=cellblock", f"--pwfile={self.folder / 'password'}", "--auth=md5", "--no-sync"]
        initdb = [*as_user, programs / "initdb", *options, "--encoding=UTF8", "--locale=C", data]
        subprocess.run(initdb, check=True, capture_output=True, cwd="/")
        with (data / "pg_hba.conf").open("a") as rules:
            rules.write("host all all all md5\n")
        options = ["-D", data, "-h", self.host, "-p", str(self.database_port), "-k", ""]
        self.database_process = self._spawn(
            [*as_user, programs / "postgres", *options], signal.SIGQUIT, cwd="/"
        )

    def _run(self, program, *arguments, **options):
        path = postgres_folder() / program
        argv = [*self._wrapper, path if path.exists() else program, *arguments]
        return subprocess.run(argv, check=True, capture_output=True, text=True, **options).stdout

    def _wait_for(self, *argv):
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline:
            with suppress(subprocess.CalledProcessError):
                return self._run(*argv)
            time.sleep(0.1)
        raise RuntimeError(f"{argv} never succeeded:\n{(self.folder / 'log').read_text()}")

    def database_url(self, name, port=None):
        return f"postgresql://cellblock:{self._password}@{self.host}:{port or self.database_port}/{name}"

    def store_endpoint(self, port=None):
        return f"http://{self.host}:{port or self.store_port}"

    def store_environment(self, port=None):
        """With these, obstore asks no metadata service for anything."""
        return {
            "AWS_ACCESS_KEY_ID": "cellblock",
            "AWS_SECRET_ACCESS_KEY": self._password,
            "AWS_ENDPOINT_URL": self.store_endpoint(port),
            "AWS_REGION": "us-east-1",
            "AWS_ALLOW_HTTP": "true",
        }

    def sql(self, name, statement):
        """Return the rows, each a list of texts."""
        options = ["--no-psqlrc", "--quiet", "--tuples-only", "--no-align", "--set=ON_ERROR_STOP=1"]
        output = self._run("psql", *options, "--field-separator=\t", self.database_url(name), input=statement)
        return [line.split("\t") for line in output.splitlines()]

    def create(self):
        """Make a database and a bucket, and return the name that both have."""
        name = f"c{secrets.token_hex(6)}"
        self.sql("postgres", f"CREATE DATABASE {name}")
        signing = ["--aws-sigv4", "aws:amz:us-east-1:s3", "--user", f"cellblock:{self._password}"]
        self._run("curl", "-fsS", "--noproxy", "*", *signing, "-X", "PUT", f"{self.store_endpoint()}/{name}")
        return name
