import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from interpreter.store import audit_chain

logs = st.lists(st.text(max_size=5), min_size=2, max_size=6).map(
    lambda codes: audit_chain.link_records(
        [audit_chain.entry("act", "p", "s", code=code) for code in codes], audit_chain.START
    )
)


def head_of(rows):
    return audit_chain.Head(rows[-1].seq, rows[-1].hash)


@given(logs)
def test_a_log_verifies_as_rows_and_as_lines_however_they_are_formatted(rows):
    lines = [json.dumps(json.loads(row.document), ensure_ascii=False) for row in rows]
    assert (
        audit_chain.verify(rows, head_of(rows[:1]))
        == audit_chain.verify(lines, head_of(rows))
        == head_of(rows)
    )


@given(logs, st.data())
def test_an_edit_a_removal_a_reordering_and_a_cut_tail_are_found(rows, data):
    at = data.draw(st.integers(0, len(rows) - 2))
    before, row, after = rows[:at], rows[at], rows[at + 1 :]
    record = json.loads(row.document)
    field = data.draw(st.sampled_from(sorted(record)))
    [resealed] = audit_chain.link_records(
        [audit_chain.entry("act", "p", "s", code="another")], head_of(before) if before else audit_chain.START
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
        with pytest.raises(audit_chain.BrokenChain, match=f"Record {at + 1} was .*{words}"):
            audit_chain.verify(changed)
    with pytest.raises(audit_chain.BrokenChain, match="tail was cut"):
        audit_chain.verify(before, head_of(rows))
    with pytest.raises(audit_chain.BrokenChain, match="rewritten"):
        audit_chain.verify([*before, resealed], head_of([row]))
