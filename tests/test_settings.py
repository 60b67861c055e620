import os

import pytest

from interpreter import settings
from interpreter.errors import SetupError


@pytest.fixture
def load(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.startswith("CELLBLOCK_")]:
        monkeypatch.delenv(name)

    def load_from(content, **flags):
        (tmp_path / "c.toml").write_bytes(content.encode() if isinstance(content, str) else content)
        return settings.load(tmp_path / "c.toml", **flags)

    return load_from


def test_the_default_is_loopback_with_caps_and_no_cors(load):
    chosen = load("")
    assert (chosen.host, chosen.port, chosen.allow_uncapped, chosen.cors_origins) == (
        "127.0.0.1",
        8888,
        False,
        [],
    )


def test_a_flag_beats_the_environment_which_beats_the_file(load, monkeypatch):
    monkeypatch.setenv("CELLBLOCK_PORT", "2")
    monkeypatch.setenv("CELLBLOCK_MAX_SESSIONS", "2")
    chosen = load("port = 1\nmax_sessions = 1\nmax_upload_mb = 1", port=3, host=None)
    assert (chosen.port, chosen.max_sessions, chosen.max_upload_mb) == (3, 2, 1)


def test_a_file_as_people_save_and_type_it(load, tmp_path):
    chosen = load('\ufeffMAX-SESSIONS = 3\r\nLog_Level = "DEBUG"\r\ndata_dir = "data"\r\n')
    assert (chosen.max_sessions, chosen.log_level, chosen.data_dir) == (3, "debug", tmp_path / "data")


@pytest.mark.parametrize(
    "value",
    [
        "https://a.example,http://b:3000",
        "https://A.example/; http://b:3000",
        '["https://a.example", "http://b:3000"]',
    ],
)
def test_origins_in_the_environment(load, monkeypatch, value):
    monkeypatch.setenv("CELLBLOCK_CORS_ORIGINS", value)
    assert load("").cors_origins == ["https://a.example", "http://b:3000"]


@pytest.mark.parametrize("typed", ["a/b", "/a/b/", " //a/b "])
def test_a_base_path_as_people_type_it(load, typed):
    assert load(f"base_path = '{typed}'").base_path == "/a/b"


def test_idle_sessions_hibernate_later_on_docker_unless_told(load):
    told = ("", "hibernate_after_s = 5")
    assert [load(f"backend = 'Docker'\n{line}").hibernate_after_s for line in told] == [3600, 5]


def test_a_lower_maximum_lowers_the_default(load):
    chosen = load("max_memory_mb = 512\nmax_ttl_s = 60")
    assert (chosen.default_memory_mb, chosen.default_ttl_s) == (512, 60)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("port = 'eighty'", "c.toml, key port: Input should be a valid integer"),
        ("max_sessions = true", "c.toml, key max_sessions: "),
        ("max_sesions = 3", "c.toml, key max_sesions: there is no such setting. Did you mean max_sessions"),
        ("[server]\nport = 1", "c.toml, key server"),
        ("port = 1\nhost = localhost\n", r"c.toml is not valid TOML.*line 2.*key host"),
        ("limits_profiles = [{memory = 512}]", "key limits_profiles, memory: Extra inputs"),
        ("limits_profiles = [{pids = 5000}]", r"limits_profiles has pids 5000, above max_pids \(1024\)"),
        ("limits_profiles = 'memory_mb=512'", "key limits_profiles: it must be JSON"),
        ("port = 1\nPORT = 2", "key PORT: port is set twice"),
        ("default_cpus = 3\nmax_cpus = 2", r"c.toml, key default_cpus.*\(3\) is above max_cpus \(2\)"),
        ("cors_origins = ['chat.example']", "key cors_origins: an origin looks like"),
        ("operator_token = 'short'", "key operator_token: a token is 8"),
        ("base_path = '/a b'", "key base_path: a base path looks like"),
        ("base_path = '/a/..'", "key base_path: a base path looks like"),
        ("tls_key_path = 'key.pem'", "key tls_key_path: .*tls_cert_path is not"),
        ("port = 1".encode("utf-16"), "c.toml is not UTF-8"),
    ],
)
def test_a_broken_file_names_file_and_key(load, content, cause):
    with pytest.raises(SetupError, match=cause):
        load(content)


def test_a_broken_variable_is_named(load, monkeypatch):
    monkeypatch.setenv("CELLBLOCK_IDLE_TIMEOUT_S", "1h")
    with pytest.raises(SetupError, match="CELLBLOCK_IDLE_TIMEOUT_S: Input should be a valid number"):
        load("")
