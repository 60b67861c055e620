"""Real drivers in a real sandbox, against databases on loopback. tests/policy has the other addresses."""

import asyncio
import json
import subprocess

import pytest

from tests.releases.test_saved_memory import first_release, upgrade_default_image  # noqa: F401
from tests.support.client import eventually
from tests.support.databases import LOGINS, Postgres, mysql
from tests.support.server import COMMAND, TOKEN, environment
from tests.support.stores import free_port
from tests.support.tenants import new_tenant
from tests.tenants.test_egress import value

START = """
import os, psycopg
def connect(name="SHOP", **options):
    return psycopg.connect(os.environ[f"{name}_URL"], autocommit=True, **options)
def one(statement, name="SHOP", **options):
    with connect(name, **options) as connection:
        return connection.execute(statement).fetchone()[0]
"""
HAS_TLS = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"


@pytest.fixture(scope="module")
def postgres():
    with Postgres(has_tls=False) as database:
        yield database


@pytest.fixture(scope="module")
def secure_postgres():
    with Postgres(has_tls=True) as database:
        yield database


async def box_with(tenant, database, *rules, **fields):
    await tenant.set_secret("PASSWORD", database.password, database.place)
    await tenant.set_policy(tcp=list(rules) or [database.rule()])
    box = await tenant.box(**fields)
    await box.text(START)
    return box


async def failure(box, code, **fields):
    """Return the note of a cell that fails, which its `text` must have too."""
    result = await box.run(code, **fields)
    assert result["status"] == "error" and result["notes"], result["text"]
    assert result["notes"][0] in result["text"]
    return result["notes"][0], result["error"]["evalue"]


async def refusal(box, code, **fields):
    """Return why a connection to PostgreSQL failed, which the driver's exception must say too."""
    note, said = await failure(box, code, **fields)
    assert note in said
    return note


async def statements(tenant):
    return [(r["kind"], r.get("statement"), r["count"]) for r in await tenant.audit("sql_statement")]


def connections(database, user):
    return database.sql(f"SELECT count(*) FROM pg_stat_activity WHERE usename = '{user}'")[0][0]


@pytest.mark.every_backend
async def test_the_proxy_logs_in_and_audits_and_the_password_stays_outside(tenant, postgres):
    box = await box_with(tenant, postgres)
    result = await box.run("one('SELECT current_user || current_database()')")
    assert result["text"] == "'scramshop'"

    async def closed():
        return await tenant.audit("egress_response")

    await eventually(closed)
    opened, statement, ended = await tenant.audit("egress_request", "sql_statement", "egress_response")
    assert {record["request_id"] for record in (statement, ended)} == {opened["request_id"]}
    assert {record["execution_id"] for record in (opened, statement, ended)} == {result["id"]}
    assert (opened["url"], opened["rule"], opened["user"], opened["secrets"]) == (
        f"postgres://{postgres.place}",
        "shop",
        "scram",
        ["PASSWORD"],
    )
    assert statement["statement"] == "SELECT current_user || current_database()"
    assert ended["bytes_received"] > 0 and "reason" not in ended and ended["tls"] is False

    environment = (await box.command("env"))["stdout"]
    assert "SHOP_HOST=127.0.0.1\n" in environment and "SHOP_URL=postgresql://scram@127.0.0.1:" in environment
    assert postgres.password[:16] not in environment + json.dumps(await tenant.audit())


def test_a_rule_is_set_with_the_command_and_read_with_the_sdk(api, client, postgres, tmp_path):
    settings = [f"{name} = {json.dumps(setting)}" for name, setting in postgres.rule().items()]
    (policy := tmp_path / "policy.toml").write_text("\n".join(["[[tcp]]", *settings]))
    argv = [*COMMAND, "project", "create", "acme", tmp_path.name, "--policy", policy]
    made = subprocess.run(
        argv, env=environment(url=api.server.url, token=TOKEN), capture_output=True, check=True
    )
    [rule] = client.admin.project(made.stdout.decode().strip()).policy.tcp
    assert postgres.rule().items() <= rule.model_dump().items()


async def test_pandas_sqlalchemy_prepared_statements_and_copy_work_and_are_audited(tenant, postgres):
    box = await box_with(tenant, postgres)
    await box.text(
        "db = connect()\n"
        "db.execute('CREATE TABLE notes (n int, body text)')\n"
        "with db.cursor().copy('COPY notes FROM STDIN') as copy:\n"
        "    for n in range(50_000): copy.write_row((n, 'é' * 20))"
    )
    later = await box.run("[db.execute('SELECT %s + 1', [n], prepare=True).fetchone()[0] for n in (1, 2)]")
    assert later["text"] == "[2, 3]"
    assert await statements(tenant) == [
        ("query", "CREATE TABLE notes (n int, body text)", 1),
        ("query", "COPY notes FROM STDIN", 1),
        ("prepare", "SELECT $1 + 1", 1),
        *[("execute", "SELECT $1 + 1", 1)] * 2,
    ]
    assert (await tenant.audit("sql_statement"))[-1]["execution_id"] == later["id"]

    await box.text("db.cursor().executemany('INSERT INTO notes VALUES (%s)', [[-1]] * 300)")
    inserts = [
        count for kind, text, count in await statements(tenant) if "INSERT" in text and kind != "prepare"
    ]
    assert sum(inserts) == 300

    await box.text("import pandas as pd, sqlalchemy; url = os.environ['SHOP_URL']")
    assert await value(box, "pd.read_sql('SELECT * FROM notes', url).shape") == (50_300, 2)
    round_trip = (
        "engine = sqlalchemy.create_engine(url)\n"
        "pd.DataFrame({'a': range(300)}).to_sql('numbers', engine, index=False)\n"
        "int(pd.read_sql_table('numbers', engine).a.sum())"
    )
    assert await value(box, round_trip) == sum(range(300))

    await tenant.set_policy(tcp=[postgres.rule()], mask=["email"])
    assert await value(box, "one(\"SELECT length('ann@example.com \" + 'x ' * 500_000 + \"')\")") == 1_000_016
    long = (await tenant.audit("sql_statement"))[-1]
    assert long["statement"].startswith("SELECT length('[e-mail] x") and long["truncated"]
    assert len(long["statement"]) <= 65_536

    private = await tenant.box(ephemeral=True)
    await private.text(f"{START}\none('SELECT 4711', application_name='private')")
    records = [record for record in await tenant.audit() if record["session_id"] == private.id]
    assert [len(r["statement_sha256"]) for r in records if r["type"] == "sql_statement"] == [64]
    assert "SELECT" not in str(records) and "private" not in str(records)


async def test_each_kind_of_login_works_and_tls_is_verified_or_else_refused(
    tenant, own_server, postgres, secure_postgres
):
    secure = secure_postgres
    stranger = await box_with(tenant, secure, secure.rule(), secure.rule("off", tls="off"))
    assert "certificate is not trusted (self-signed certificate)" in await refusal(stranger, "connect()")
    assert await value(stranger, f"one({HAS_TLS!r}, 'OFF')") is False

    async with new_tenant(await own_server(egress_ca_path=secure.certificate)) as trusting:
        by_name = secure.rule(
            "misnamed", host="localhost", addresses=["127.0.0.1"], user="trusted", secret=None
        )
        rules = [secure.rule(user, user=user) for user in LOGINS]
        box = await box_with(
            trusting, secure, *rules, by_name, postgres.rule("required", tls="require", secret=None)
        )
        for user in LOGINS:
            assert await value(box, f"one('SELECT current_user', {user.upper()!r})") == user
            assert await value(box, f"one({HAS_TLS!r}, {user.upper()!r})") is True
        cancelled = await box.run(
            "import threading; db = connect('SCRAM'); done = threading.Event()\n"
            "def cancel():\n"
            "    while not done.wait(0.1): db.cancel_safe()\n"
            "threading.Thread(target=cancel).start()\n"
            "try: db.execute('SELECT repeat($$x$$, 3000000), pg_sleep(600)')\n"
            "finally: done.set()"
        )
        assert cancelled["error"]["ename"] == "QueryCanceled"
        assert await value(box, "one('SELECT repeat($$x$$, 3000000)', 'SCRAM').count('x')") == 3_000_000
        assert "not valid for 'localhost'" in await refusal(box, "connect('MISNAMED')")
        assert "has no TLS, which its rule requires" in await refusal(box, "connect('REQUIRED')")


async def test_each_failure_names_its_cause(tenant, postgres):
    down = free_port()
    box = await box_with(
        tenant,
        postgres,
        postgres.rule(),
        postgres.rule("down", port=down, secret=None),
        postgres.rule("nowhere", database="nowhere"),
        postgres.rule("unset", secret="UNSET"),
        postgres.rule("without", secret=None),
        postgres.rule("named", host="localhost", secret=None),
        postgres.rule("network", host="localhost", addresses=["127.0.0.0/8"], user="clear", secret="LOCAL"),
        postgres.rule("api", port=tenant.operator.server.port, secret=None),
    )
    await tenant.set_secret("LOCAL", postgres.password, "localhost")
    for code, words in (
        ("connect('DOWN')", f"to down (127.0.0.1:{down}) failed: its host is down, or nothing listens"),
        ("connect('NOWHERE')", 'database "nowhere" does not exist'),
        ("connect('UNSET')", "the secret UNSET, which the project lacks"),
        ("connect('WITHOUT')", "wants a password, and its rule names no `secret`"),
        ("connect('NAMED')", "private or special address that no rule names"),
        ("connect('NETWORK')", "wants the password in the clear"),
        ("connect('API')", "this server's own API"),
        ("connect(dbname='postgres')", "leads only to the database shop"),
        ("connect(replication='database')", "a replication connection"),
        ("connect(options='-c role=owner')", "may not choose its `role`"),
    ):
        assert words in await refusal(box, code), code
    other = await box.run(
        "one('SELECT user || current_setting($$search_path$$)', user='owner', options='-c search_path=x')"
    )
    assert other["text"].startswith("'scramx'") and "logs in as scram" in other["notes"][0]
    assert "$SHOP_URL" in (await failure(box, "os.environ['DATABASE_URL']"))[0]

    stray = (
        "import socket, struct; s = socket.create_connection(('127.0.0.1', int(os.environ['SHOP_PORT'])))\n"
        "s.sendall(struct.pack('>4I', 16, 80877102, 1, 2)); s.recv(1000)[5:].decode()"
    )
    assert "on a connection that the session does not have" in await value(box, stray)
    ended = await box.run("one('SELECT pg_terminate_backend(pg_backend_pid())')")
    assert "terminating connection due to administrator command" in ended["error"]["evalue"]

    assert "a dry run has no network" in await refusal(box, "connect()", dry_run=True)
    closed = await tenant.box(egress=False)
    assert "egress set to false" in await refusal(closed, f"{START}\nconnect()")

    await tenant.set_secret("PASSWORD", "not the password", postgres.place)
    wrong = await refusal(box, "connect()")
    assert 'password authentication failed for user "scram"' in wrong and "secret PASSWORD is wrong" in wrong
    await tenant.set_secret("PASSWORD", postgres.password, "127.0.0.1:1")
    assert f"secret PASSWORD do not include {postgres.place}" in await refusal(box, "connect()")
    assert "do not include" in (await tenant.audit("egress_refused"))[-1]["reason"]


async def test_a_query_ends_with_its_cell_or_its_process(tenant, postgres):
    def is_sleeping():
        return postgres.sql("SELECT 1 FROM pg_stat_activity WHERE wait_event = 'PgSleep'")

    box = await box_with(tenant, postgres)
    running = await box.begin("db = connect(); db.execute('SELECT pg_sleep(600)')", timeout_s=100)
    await eventually(is_sleeping)
    await box.post(f"/executions/{running['id']}/cancel")
    assert (await box.wait(running))["state_lost"] is False
    assert not is_sleeping()
    assert await value(box, "db.execute('SELECT 1').fetchone()") == (1,)

    await box.text(
        "import subprocess, sys\n"
        f"child = subprocess.Popen([sys.executable, '-c', {START!r} + 'one(\"SELECT pg_sleep(600)\")'])"
    )
    await eventually(is_sleeping)
    await box.text("child.kill()")
    await eventually(lambda: not is_sleeping())


async def test_limits_hold_and_connections_follow_the_policy(tenant, postgres):
    box = await tenant.box()
    await box.text(START)
    await tenant.set_secret("PASSWORD", postgres.password, postgres.place)
    await tenant.set_policy(tcp=[postgres.rule()], egress_download_mb=1, egress_upload_mb=1)
    url = await value(box, "db = connect(); os.environ['SHOP_URL']")
    # Together these are over the limit, which is for each statement.
    await box.text("for _ in range(3): db.execute('SELECT repeat($$x$$, 600000)')")
    assert "egress_download_mb of 1" in (await failure(box, "one('SELECT repeat($$x$$, 3000000)')"))[0]
    assert "egress_upload_mb of 1" in (await failure(box, "one('SELECT 1' + ' ' * 3000000)"))[0]

    await tenant.set_policy(tcp=[postgres.rule("added"), postgres.rule()], statements_per_minute=2)
    assert await value(box, "db.execute('SELECT 1').fetchone(), os.environ['SHOP_URL']") == ((1,), url)
    assert "statements_per_minute of 2" in await refusal(box, "[one('SELECT 1', 'ADDED') for _ in range(3)]")

    await tenant.set_policy(tcp=[postgres.rule("added", user="trusted")])
    await eventually(lambda: connections(postgres, "scram") == 0)
    assert "its rule has been removed" in (await box.run("db.execute('SELECT 1')"))["text"]
    assert "its rule has been removed" in (await failure(box, "connect()"))[0]

    crowd = "held = []\nwhile len(held) < 70: held.append(connect('ADDED'))"
    assert "has 64 TCP connections open" in await refusal(box, crowd)

    await tenant.set_policy(tcp=[postgres.rule()], egress_requests_per_minute=1)
    await eventually(lambda: connections(postgres, "trusted") == 0)
    assert "egress_requests_per_minute of 1" in await refusal(box, "connect(); connect()")

    await tenant.set_policy(tcp=[postgres.rule()])
    await box.text("db = connect()")
    (await tenant.operator.request("DELETE", f"{tenant.path}/secrets/PASSWORD")).expect(200, 204)
    assert "PASSWORD, which the project lacks" in (await box.run("db.execute('SELECT 1')"))["text"]


async def test_rules_outlast_hibernation_a_fork_and_the_servers_death(own_server, postgres):
    api = await own_server()
    async with new_tenant(api) as tenant:
        box = await box_with(tenant, postgres)
        await box.text("db = connect()")
        await box.post("/hibernate")
        assert "Connect again" in (await failure(box, "db.execute('SELECT 1')"))[0]
        fork = await box.fork()
        assert [await value(each, "one('SELECT 7')") for each in (box, fork)] == [7, 7]

        await box.text("db = connect()")
        api.server.kill()
        await asyncio.to_thread(api.server.start)
        assert "Connect again" in (await failure(box, "db.execute('SELECT 1')"))[0]
        assert await value(box, "one('SELECT 8')") == 8
    assert api.server.errors() == []


async def test_mysql_works_as_plain_tcp(tenant):
    with mysql() as database:
        await tenant.set_policy(tcp=[{"name": "my-sql", "host": "127.0.0.1", "port": database.port}])
        box = await tenant.box()
        await box.text(
            "import os, pymysql\n"
            "place = dict(host=os.environ['MY_SQL_HOST'], port=int(os.environ['MY_SQL_PORT']))\n"
            f"connect = lambda: pymysql.connect(**place, user='reader', password='{database.password}')"
        )
        query = "with connect() as db:\n    (rows := db.cursor()).execute('SELECT REPEAT(7, 3000000)')\n"
        assert await value(box, f"{query}rows.fetchone()[0].count('7')") == 3_000_000

        async def closed():
            return await tenant.audit("egress_response")

        [ended] = await eventually(closed)
        assert (ended["url"], ended["rule"]) == (f"tcp://127.0.0.1:{database.port}", "my-sql")
        assert ended["bytes_received"] > 3_000_000 and "reason" not in ended
    assert "its host is down, or nothing listens" in (await failure(box, "connect()"))[0]


async def test_each_direction_ends_by_itself_and_a_cut_is_a_reset(tenant):
    uploads = []

    async def count(reader, writer):
        writer.write(b"%d" % len(await reader.read()) * 200_000)
        writer.close()

    async def greet(reader, writer):
        writer.write(b"hello")
        writer.write_eof()
        uploads.append(len(await reader.read()))
        writer.close()

    async with (
        await asyncio.start_server(count, "127.0.0.1", 0) as counter,
        await asyncio.start_server(greet, "127.0.0.1", 0) as greeter,
    ):
        rules = [
            {"name": name, "host": "127.0.0.1", "port": server.sockets[0].getsockname()[1]}
            for name, server in (("count", counter), ("greet", greeter))
        ]
        await tenant.set_policy(tcp=rules)
        box = await tenant.box(env={"GREET_HOST": "localhost"})
        first = await box.run(
            "import os, socket\n"
            "def connect(name):\n"
            "    return socket.create_connection(('127.0.0.1', int(os.environ[f'{name}_PORT'])))\n"
            "def counted():\n"
            "    with connect('COUNT') as s:\n"
            "        s.sendall(bytes(3_000_000)); s.shutdown(socket.SHUT_WR)\n"
            "        return s.makefile('rb').read()"
        )
        assert first["notes"] == [
            "$GREET_HOST is set by the session's env, and so does not lead to the TCP rule greet."
        ]
        assert await value(box, "counted() == b'3000000' * 200_000") is True
        late = "with connect('GREET') as s: got = s.makefile('rb').read(); s.sendall(bytes(3_000_000))\ngot"
        assert await value(box, late) == b"hello"
        assert await eventually(lambda: uploads) == [3_000_000]

        await tenant.set_policy(tcp=rules, egress_download_mb=1)
        note, said = await failure(box, "counted()")
        assert "egress_download_mb of 1" in note and "reset" in said

        port = await value(box, "int(os.environ['COUNT_PORT'])")
        await tenant.set_policy()
        other = await tenant.box()
        await other.text(f"import socket; mine = socket.socket(); mine.bind(('127.0.0.1', {port}))")
        await tenant.set_policy(tcp=rules)
        attempt = f"socket.create_connection(('127.0.0.1', {port})).close()"
        assert f"has taken $COUNT_PORT ({port})" in (await failure(other, attempt))[0]
        await other.text("mine.close()")
        await other.text(attempt)


@pytest.mark.thorough
async def test_a_session_of_the_first_release_goes_on_and_is_told_why_it_has_no_port(
    own_server,
    first_release,  # noqa: F811
    postgres,
):
    api = await own_server(**first_release, use_templates=False)
    box = await api.create()
    await box.post("/hibernate")
    api.server.kill()
    upgrade_default_image(first_release["assets_dir"])
    api.server.command = COMMAND
    api.server.start()
    (await api.request("PUT", "/v1/projects/default/policy", {"tcp": [postgres.rule()]})).expect(200)
    assert await box.text("import os, socket; 1") == "1"
    attempt = "socket.create_connection(('127.0.0.1', int(os.environ['SHOP_PORT'])))"
    assert "started by an older release" in (await failure(box, attempt))[0]
    assert api.server.errors() == []
