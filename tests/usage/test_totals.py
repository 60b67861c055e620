"""The running totals against a plain sum."""

from hypothesis import given
from hypothesis import strategies as st
from sqlalchemy import create_engine

from interpreter.store import schema
from interpreter.store.rows import UsageTotals
from interpreter.store.usage import THINNED_TO_S, Entry, UsageTables

ACCOUNTS = [("p", "a"), ("p", "b"), ("q", "a")]
SECONDS = st.integers(1, 4 * THINNED_TO_S) | st.integers(THINNED_TO_S - 1, THINNED_TO_S + 1)
USES = st.lists(st.tuples(SECONDS, st.sampled_from(ACCOUNTS), st.integers(1, 9)), max_size=20).map(sorted)


@given(USES, st.integers(1, 5), SECONDS, SECONDS)
async def test_totals_are_exact_at_any_second_and_after_thinning_at_each_quarter(
    uses, per_write, at, thinned
):
    engine = create_engine("sqlite://")
    with engine.begin() as connection:
        for table in (schema.usage_totals, schema.usage_history, schema.usage_progress):
            table.create(connection)

        async def transact(work):
            return work(connection)

        async def assert_exact(second):
            expected = {key: sum(n for s, own, n in uses if own == key and s < second) for key in ACCOUNTS}
            found = await tables.before(second, 0, None, None)
            assert {key: found.get(key, UsageTotals()).executions for key in ACCOUNTS} == expected

        tables = UsageTables(transact)
        entries = [Entry(account, second, UsageTotals(executions=n)) for second, account, n in uses]
        for start in range(0, len(entries), per_write):
            # Twice, as after a write whose answer was lost.
            for _ in range(2):
                await tables.add("node", str(start), entries[start : start + per_write])
        await assert_exact(at)
        await tables.thin(thinned)
        for second in (max(at, thinned), *range(0, 6 * THINNED_TO_S, THINNED_TO_S)):
            await assert_exact(second)
    engine.dispose()
