"""Database servers on loopback, for sandboxes to reach under TCP rules."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import psycopg

from tests.support.stores import free_port, from_conda_forge, postgres_folder
from tests.support.tls import tls_settings

MYSQL_VERSION = "9.6.0"
# Each is a user, and the name of the way in which it must log in.
LOGINS = {"scram": "scram-sha-256", "md5": "md5", "clear": "password", "trusted": "trust"}


def mysqld_path():
    return from_conda_forge("mysql", MYSQL_VERSION) / "bin/mysqld"


@contextmanager
def _running(argv, log_path, stop_with, is_ready):
    with log_path.open("ab") as log, subprocess.Popen(argv, stdout=log, stderr=log, cwd="/") as process:
        try:
            deadline = time.monotonic() + 120
            while not is_ready():
                assert process.poll() is None and time.monotonic() < deadline, log_path.read_text()
                time.sleep(0.05)
            yield
        finally:
            process.send_signal(stop_with)


class Postgres:
    """A server with the database `shop`, and the users in `LOGINS`, who share one password.

    With `has_tls`, its certificate is for 127.0.0.1, and is in the file `certificate`.
    """

    def __init__(self, *, has_tls):
        self.has_tls, self.port = has_tls, free_port()
        self.password = f"{secrets.token_hex(8)} '@:/%"
        self.place = f"127.0.0.1:{self.port}"

    def __enter__(self):
        with ExitStack() as stack:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="postgres-")))
            files = tls_settings(folder)
            self.certificate, data = files["tls_cert_path"], folder / "data"
            files["tls_key_path"].chmod(0o600)
            as_user, programs = [], postgres_folder()
            if os.geteuid() == 0:
                # It refuses to run as root.
                for path in (folder, *files.values()):
                    shutil.chown(path, "nobody")
                as_user = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"]
            options = ["--username=owner", "--auth=trust", "--no-sync", "--encoding=UTF8", "--locale=C"]
            subprocess.run(
                [*as_user, programs / "initdb", *options, data], check=True, capture_output=True, cwd="/"
            )
            rules = [f"host all {user} 127.0.0.1/32 {method}\n" for user, method in LOGINS.items()]
            (data / "pg_hba.conf").write_text("".join(["local all owner trust\n", *rules]))
            settings = {"fsync": "off", "ssl": "on" if self.has_tls else "off"}
            settings |= {"ssl_cert_file": self.certificate, "ssl_key_file": files["tls_key_path"]}
            argv = [*as_user, programs / "postgres", "-D", data, "-h", "127.0.0.1", "-p", str(self.port)]
            argv += ["-k", folder, *(f"--{name}={value}" for name, value in settings.items())]
            self._folder = folder
            stack.enter_context(_running(argv, folder / "log", signal.SIGQUIT, self._is_ready))
            self._add_users()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def _is_ready(self):
        with suppress(psycopg.OperationalError):
            return self.sql("SELECT 1", database="postgres")

    def _add_users(self):
        self.sql("CREATE DATABASE shop", database="postgres")
        password = self.password.replace("'", "''")
        for user in LOGINS:
            encryption = "md5" if user == "md5" else "scram-sha-256"
            self.sql(
                f"SET password_encryption = '{encryption}'; CREATE ROLE {user} LOGIN PASSWORD '{password}'; "
                f"GRANT ALL ON SCHEMA public TO {user}"
            )

    def sql(self, statement, database="shop"):
        """Run a statement as the server's owner, and return any rows."""
        place = {"host": str(self._folder), "port": self.port, "user": "owner", "dbname": database}
        with psycopg.connect(**place, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def rule(self, name="shop", **changes):
        """A TCP rule that logs in with the secret `PASSWORD`."""
        login = {"protocol": "postgres", "user": "scram", "database": "shop", "secret": "PASSWORD"}
        return {"name": name, "host": "127.0.0.1", "port": self.port, **login, **changes}


@contextmanager
def mysql():
    """A server with the database `shop`, whose user `reader` has a password."""
    server = SimpleNamespace(port=free_port(), password=secrets.token_hex(8))

    def is_ready():
        with suppress(OSError), socket.create_connection(("127.0.0.1", server.port)) as connection:
            return connection.recv(1)

    with tempfile.TemporaryDirectory(prefix="mysql-") as name:
        folder = Path(name)
        (folder / "start.sql").write_text(
            f"CREATE DATABASE shop;\nCREATE USER reader IDENTIFIED BY '{server.password}';\n"
            "GRANT ALL ON shop.* TO reader;\n"
        )
        argv = [
            mysqld_path(),
            "--no-defaults",
            f"--datadir={folder / 'data'}",
            *["--user=root"] * (os.geteuid() == 0),
        ]
        argv += ["--skip-log-bin", "--performance-schema=OFF", "--innodb-doublewrite=OFF"]
        argv += ["--innodb-flush-method=nosync", "--innodb-redo-log-capacity=32M", "--secure-file-priv=NULL"]
        subprocess.run([*argv, "--initialize-insecure"], check=True, capture_output=True)
        argv += ["--bind-address=127.0.0.1", f"--port={server.port}", "--mysqlx=OFF", "--skip-name-resolve"]
        argv += [f"--socket={folder / 'socket'}", f"--init-file={folder / 'start.sql'}"]
        with _running(argv, folder / "log", signal.SIGKILL, is_ready):
            yield server
