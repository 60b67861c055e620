import json
import signal
import subprocess

import pytest

from tests.support.server import COMMAND, TOKEN, environment


@pytest.fixture
def cellblock(server):
    def run(*arguments, wait=True, stdin=None, **settings):
        env = environment(**{"url": server.url, "token": TOKEN, **settings})
        if wait:
            return subprocess.run(
                [*COMMAND, *arguments], env=env, input=stdin, capture_output=True, text=True, check=False
            )
        return subprocess.Popen(
            [*COMMAND, *arguments], env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )

    return run


def test_run_takes_code_a_file_or_stdin(cellblock, tmp_path):
    done = cellblock("run", "print('hi'); 6 * 7")
    assert (done.returncode, done.stdout, done.stderr) == (0, "hi\n42\n", "")
    (tmp_path / "set.py").write_bytes("word = 'é'\r\n".encode("utf-8-sig"))
    (tmp_path / "say.SH").write_bytes(b"echo from bash\r\n")
    assert cellblock("run", "-s", "cli", tmp_path / "set.py").returncode == 0
    assert cellblock("run", "-s", "cli", "-", stdin="print(word)").stdout == "é\n"
    assert cellblock("run", "-s", "cli", tmp_path / "say.SH").stdout == "from bash\n"
    assert "root False, not True" in cellblock("run", "-s", "cli", "--root", "1").stderr


@pytest.mark.parametrize(
    ("arguments", "status", "said"),
    [
        (["1/0"], 1, "ZeroDivisionError: division by zero"),
        (["--timeout", "0.3", "import time; time.sleep(60)"], 124, "time limit"),
        (["import os; os._exit(3)"], 137, "exited with code 3"),
        (["missing.py"], 2, "no file missing.py"),
        (["-l", "cobol", "1"], 2, "no language 'cobol'"),
        (["--token", "wrong", "1"], 2, "token is wrong"),
    ],
)
def test_the_exit_status_reflects_the_result(cellblock, arguments, status, said):
    done = cellblock("run", "-s", "cli", *arguments)
    assert done.returncode == status
    assert said in done.stderr


@pytest.mark.quick
def test_run_streams_and_ctrl_c_stops_the_cell(cellblock):
    with cellblock("run", "-s", "cli", "print('begun'); import time; time.sleep(600)", wait=False) as running:
        assert running.stdout.readline() == "begun\n"
        running.send_signal(signal.SIGINT)
        assert "Cancelled" in running.stderr.read()
    assert running.returncode == 130


def test_sessions_are_created_listed_and_deleted(cellblock):
    session_id = cellblock("sessions", "create", "[bold]mine").stdout.strip()
    [row] = [line.split() for line in cellblock("sessions").stdout.splitlines() if session_id in line]
    assert row[1:4] == ["[bold]mine", "running", "default"]
    assert cellblock("sessions", "delete", "[bold]mine").returncode == 0
    assert session_id not in [
        session["id"] for session in json.loads(cellblock("sessions", "list", "--json").stdout)
    ]


def test_doctor_finds_every_protection(cellblock, tmp_path):
    done = cellblock("doctor", "--data-dir", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("  ok  ") == 14
    assert list(tmp_path.iterdir()) == []


def test_serve_names_a_broken_setting_or_a_taken_port(cellblock, server, tmp_path):
    (tmp_path / "c.toml").write_text("max_sessions = 'many'")
    broken = cellblock("serve", "--config", tmp_path / "c.toml")
    assert (broken.returncode, "Traceback" in broken.stderr) == (2, False)
    assert f"{tmp_path}/c.toml, key max_sessions" in broken.stderr
    assert "already in use" in cellblock("serve", "--port", str(server.port), "--data-dir", tmp_path).stderr
