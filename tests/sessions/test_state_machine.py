"""The table of a session's states, by itself. test_random_use.py holds a real server to it."""

import re
from pathlib import Path
from typing import get_args

import pytest
from hypothesis import given
from hypothesis import strategies as st

from interpreter.models import Limits, SessionState
from interpreter.sessions.state.machine import (
    PUBLIC_STATES,
    TRANSITIONS,
    Event,
    InvalidTransition,
    State,
    StateMachine,
)
from interpreter.sessions.state.record import SessionRecord
from tests.fakes.backend import IMAGE

# What a client that polls `state` may see next.
PUBLIC_STEPS = {
    "starting": {"starting", "running", "closed"},
    "running": {"running", "hibernated", "closed"},
    "hibernated": {"hibernated", "running", "closed"},
    "closed": set(),
}


def record(**fields):
    fixed = {"id": "s", "project_id": "p", "name": None, "env": {}, "metadata": {}}
    return SessionRecord(image=IMAGE, limits=Limits(), kernels={"s": "python3"}, **fixed, **fields)


def reachable_from(*states):
    found = set(states)
    while more := {after for state in found for after in TRANSITIONS[state].values()} - found:
        found |= more
    return found


def test_every_state_and_event_is_used_and_the_public_values_are_those_of_the_api():
    assert (
        reachable_from(State.STARTING, State.ADOPTING) == set(TRANSITIONS) == set(PUBLIC_STATES) == set(State)
    )
    assert {event for events in TRANSITIONS.values() for event in events} == set(Event)
    assert set(PUBLIC_STATES.values()) == set(get_args(SessionState)) == set(PUBLIC_STEPS)


def test_a_session_can_always_close_and_can_run_again_until_it_has_closed_or_its_server_has_left():
    for state in set(State) - {State.CLOSED}:
        assert TRANSITIONS[state][Event.CLOSE] is State.CLOSED
        assert (State.RUNNING in reachable_from(state)) == (state is not State.DETACHED)


@given(st.sampled_from(get_args(SessionState)), st.sampled_from([None, "box"]), st.data())
def test_any_events_keep_the_record_true_and_a_refused_one_changes_nothing(stored, sandbox_id, data):
    session = record(state=stored, sandbox_id=sandbox_id)
    machine = StateMachine(session)
    assert PUBLIC_STATES[machine.current] == stored
    for _ in range(data.draw(st.integers(0, 30))):
        before, shown = machine.current, session.state
        # Events drawn evenly would mostly be refused, or close it at once.
        onward = [event for event in TRANSITIONS[before] if event is not Event.CLOSE]
        event = data.draw(st.sampled_from([*onward * 10, *Event]))
        if machine.allows(event):
            machine.apply(event)
            assert session.state in PUBLIC_STEPS[shown]
        else:
            with pytest.raises(InvalidTransition, match=f"{before.name}: no {event.name}"):
                machine.apply(event)
            assert (machine.current, session.state) == (before, shown)
        after_crash = StateMachine(SessionRecord.from_row(session.to_row(0)))
        assert PUBLIC_STATES[after_crash.current] == PUBLIC_STATES[machine.current] == session.state


def test_the_diagram_in_the_docs_is_the_table():
    page = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    drawn = set(re.findall(r"^ +(\w+) --> (\w+): (\w+)$", page, re.MULTILINE))
    assert drawn == {
        (state.name.lower(), after.name.lower(), event.name.lower())
        for state, events in TRANSITIONS.items()
        for event, after in events.items()
        if event is not Event.CLOSE
    }
