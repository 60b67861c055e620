"""Queries from a session through the proxy to PostgreSQL, against the same code on the host, directly."""

import statistics
from collections import defaultdict
from urllib.parse import quote

from benchmarks.peers import cellblock
from tests.support.databases import Postgres

ROWS, SMALL_QUERIES, ROUNDS = 1_000_000, 500, 5
TABLE = f"""
CREATE TABLE orders AS
SELECT n AS id, md5(n::text) AS customer, n / 7.0::float8 AS amount, date '2020-01-01' + n % 2000 AS day
FROM generate_series(1, {ROWS}) AS n;
GRANT SELECT ON orders TO PUBLIC
"""
# Both sides run this, and time themselves.
CODE = f"""
import psycopg, time

def fetch(connection):
    assert len(connection.execute("SELECT * FROM orders").fetchall()) == {ROWS}

def receive(connection):
    assert connection.execute("SELECT * FROM orders").rowcount == {ROWS}

def small(connection):
    for number in range({SMALL_QUERIES}):
        assert connection.execute("SELECT %s", [number]).fetchone() == (number,)

def timed_ms(work, url):
    started = time.perf_counter()
    with psycopg.connect(url, autocommit=True) as connection:
        work(connection)
    return (time.perf_counter() - started) * 1000
"""
MEASURES = {
    "fetch": (f"{ROWS:,} rows, as Python's tuples", 2),
    "receive": (f"{ROWS:,} rows, received but not converted", 2),
    "small": (f"{SMALL_QUERIES:,} queries of one row, each audited", None),
}


def measure_server(has_tls):
    times, on_host = defaultdict(list), {}
    exec(CODE, on_host)
    with (
        Postgres(has_tls=has_tls) as database,
        cellblock(egress_ca_path=database.certificate, pool_size=0) as peer,
    ):
        database.sql(TABLE)
        database.sql("VACUUM ANALYZE orders")
        secret = {"value": database.password, "hosts": [database.place]}
        peer.call("PUT", "/v1/projects/default/secrets/PASSWORD", secret)
        peer.call("PUT", "/v1/projects/default/policy", {"tcp": [database.rule()]})
        session = peer.start()
        session.run(f"{CODE}\nimport os; 1")
        direct = f"postgresql://scram:{quote(database.password, safe='')}@{database.place}/shop"
        for _ in range(ROUNDS):
            for work in MEASURES:
                times[work, "proxy"].append(float(session.run(f"timed_ms({work}, os.environ['SHOP_URL'])")))
                times[work, "direct"].append(on_host["timed_ms"](on_host[work], direct))
    for work, (name, target) in MEASURES.items():
        ours, theirs = (statistics.median(times[work, side]) for side in ("proxy", "direct"))
        verdict = f"{target}x" + ("" if ours <= target * theirs else ", **missed**") if target else ""
        tls = "yes" if has_tls else "no"
        yield f"| {name} | {tls} | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.2f}x | {verdict} |"


def measure():
    head = [
        "| p50 in ms, with the login | TLS | Through the proxy | Direct | Ratio | Target |",
        "|---" * 6 + "|",
    ]
    return "\n".join([*head, *measure_server(has_tls=True), *measure_server(has_tls=False)])


if __name__ == "__main__":
    print(measure())
