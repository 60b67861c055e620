import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from interpreter.store import chain

logs = st.lists(st.text(max_size=5), min_size=2, max_size=6).map(
    lambda codes: chain.link_records([chain.entry("act", "p", "s", code=code) for code in codes], chain.START)
)


def head_of(rows):
    return chain.Head(rows[-1].seq, rows[-1].hash)


@given(logs)
def test_a_log_verifies_as_rows_and_as_lines_however_they_are_formatted(rows):
    lines = [json.dumps(json.loads(row.document), ensure_ascii=False) for row in rows]
    assert chain.verify(rows, head_of(rows[:1])) == chain.verify(lines, head_of(rows)) == head_of(rows)


@given(logs, st.data())
def test_an_edit_a_removal_a_reordering_and_a_cut_tail_are_found(rows, data):
    at = data.draw(st.integers(0, len(rows) - 2))
    before, row, after = rows[:at], rows[at], rows[at + 1 :]
    record = json.loads(row.document)
    field = data.draw(st.sampled_from(sorted(record)))
    [resealed] = chain.link_records(
        [chain.entry("act", "p", "s", code="another")], head_of(before) if before else chain.START
    )
    for changed, words in (
        ([*before, row._replace(document=json.dumps({**record, field: "edited"})), *after], "edited"),
        ([*before, row._replace(document=row.document[1:]), *after], "edited"),
        ([*before, '{"code":"first",' + row.document[1:], *after], "edited"),
        ([*before, row._replace(session_id="hidden"), *after], "edited"),
        ([*before, resealed, *after], "edited or replaced"),
        ([*before, *after], "removed"),
        ([*before, after[0], row, *after[1:]], "moved"),
    ):
        with pytest.raises(chain.Broken, match=f"Record {at + 1} was .*{words}"):
            chain.verify(changed)
    with pytest.raises(chain.Broken, match="tail was cut"):
        chain.verify(before, head_of(rows))
    with pytest.raises(chain.Broken, match="rewritten"):
        chain.verify([*before, resealed], head_of([row]))
