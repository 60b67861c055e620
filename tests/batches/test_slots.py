"""The sharing of a node's slots, under any order of starts and ends."""

from collections import Counter
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from interpreter.models.policy import Policy
from interpreter.sessions.batches.runner import Claim
from interpreter.sessions.batches.slots import Slots, project_limit


def batches_of(projects):
    return [SimpleNamespace(id=f"batch {n}", project_id=project) for n, project in enumerate(projects)]


@given(
    st.lists(st.sampled_from("abcd"), min_size=1, max_size=6),
    st.integers(1, 6),
    st.integers(1, 20),
    st.none() | st.integers(1, 3),
    st.lists(st.integers(0, 20), max_size=30),
)
def test_limits_hold_and_the_project_with_fewest_goes_first(projects, concurrency, places, limit, endings):
    slots, claims = Slots(concurrency, places), []
    for ending in endings:
        while batch := slots.choose([(batch, limit) for batch in batches_of(projects)], claims):
            held = Counter(claim.batch.project_id for claim in claims)
            assert held[batch.project_id] == min(held[project] for project in projects) < (limit or 99)
            assert len(claims) < (concurrency if held[batch.project_id] else 2 * concurrency)
            claims.append(Claim(batch, 0))
        assert 1 <= len(claims) <= max(1, places // 2)
        del claims[ending % len(claims)]


def test_one_slot_goes_to_each_project_in_turn_and_then_to_each_of_its_batches():
    slots, wanting = Slots(1, 2), [(batch, None) for batch in batches_of("aab")]
    assert [slots.choose(wanting, []).id[-1] for _ in range(6)] == list("021202")


def test_a_refused_project_takes_no_slot_and_starts_no_more():
    first, second = batches_of("ab")
    claims = [Claim(first, 0, is_waiting=True), Claim(second, 0)]
    assert Slots(2, 100).choose([(first, None), (second, None)], claims) is second


def test_a_project_may_use_half_of_its_tightest_quota():
    assert project_limit(Policy(), 512, 1) is None
    assert project_limit(Policy(max_sessions=20, total_memory_mb=4096), 512, 2) == 2
    assert project_limit(Policy(max_awake_sessions=1), 512, 3) == 1
