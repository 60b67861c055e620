"""Stored documents keep their field names, and each field of a session's record has one owner."""

import ast
import json
import sqlite3
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import pytest

import interpreter
from interpreter.models import ExecutionRequest, ForkRequest, RunRequest, SessionRequest
from interpreter.sessions.idempotency import IdempotencyKey
from interpreter.sessions.jobs.metadata import JobMetadata
from interpreter.sessions.snapshots import Snapshot
from interpreter.sessions.state.record import SessionRecord
from tests.releases.test_promises import as_far_as

FIRST_RELEASE = Path(__file__).parents[1] / "releases/0.1.0/data/cellblock.db"
SOURCE = Path(interpreter.__file__).parent
LOSS = {"note": "It died.", "state_lost": True}


def stored(table):
    with closing(sqlite3.connect(f"{FIRST_RELEASE.as_uri()}?immutable=1", uri=True)) as database:
        documents = [json.loads(text) for (text,) in database.execute(f"SELECT document FROM {table}")]
    assert documents
    return documents


def written_again(model, document):
    return json.loads(model.model_validate_json(json.dumps(document)).model_dump_json())


def test_sessions_and_snapshots_are_written_as_the_first_release_wrote_them():
    lease = {"length_s": 5.0, "ends_at": None, "pauses_at_end": True, "resumes_on_use": False}
    for document in stored("sessions"):
        document |= {"lease": lease, "retry_name": "retry/1", "untold": {"commands": [LOSS]}}
        # The migration has sealed any that there was.
        del document["env"]
        # It is converted as it is read, which tests/saving/test_formats.py checks.
        del document["saved"]
        assert as_far_as(written_again(SessionRecord, document), document) == document | {"format": 2}
    for document in stored("snapshots"):
        written = written_again(Snapshot, document)
        del document["saved"]
        assert as_far_as(written, document) == document | {"format": 2}


def test_jobs_are_written_as_the_first_release_wrote_them():
    imprint = {"session": "s", "journal_position": 3, "template": None}
    undo = {"checkpoint": "c", "imprint": imprint, "untold": {"s": [LOSS]}, "failure": ["error", None]}
    origin = {"client": "c", "header": {}, "stop_on_error": True}
    for document in stored("jobs"):
        books = document["books"] | {"undo": undo, "origin": origin, "launch": {"stdin": "x"}}
        assert as_far_as(written_again(JobMetadata, books), books) == books


def test_a_keyed_run_of_the_first_release_is_still_found_by_its_key_and_shows_no_name():
    [document] = (found for found in stored("sessions") if found["is_one_shot"])
    record = SessionRecord.model_validate(document | {"name": "run/1"})
    assert (record.name, record.names, record.to_row(0).name) == (None, ["run/1"], "run/1")


def test_keys_give_the_fingerprints_and_names_that_the_first_release_stored():
    cell = IdempotencyKey.of("k", ExecutionRequest(code="1", env={"B": "2", "A": "1"}, wait=False))
    assert cell.fingerprint == "a0a091742c24d085cf121da7d21f00f90287a9230b38147e68108e40cd60e4c0"
    assert (
        IdempotencyKey.of("k", RunRequest(code="1")).name_for_run()
        == "run/8254c329a92850f6d539dd376f4816ee2764517da5e0235514af433164480d7a"
    )
    assert (
        IdempotencyKey.of("k", SessionRequest(name="n")).name_for_session()
        == "retry/11e2dbcf425fba654e00e95aa49303ad494f7689ed9baebc260e4dd308f90900"
    )
    assert (
        IdempotencyKey.of("k", ForkRequest()).name_for_session("parent")
        == "retry/32d7679101a4678c970a088585e7dfed31eecea8d174c06f453cc3024542eb5b"
    )


@pytest.fixture(scope="module")
def writers():
    """The modules that assign to each field of something called `record`, or to an item of that field."""
    found = defaultdict(set)
    for path in (*SOURCE.glob("sessions/**/*.py"), *SOURCE.glob("api/**/*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
                target = node.value if isinstance(node, ast.Subscript) else node
                if isinstance(target, ast.Attribute) and ast.unparse(target.value).endswith("record"):
                    found[target.attr].add(str(path.relative_to(SOURCE)))
    return found


def test_each_field_of_the_record_is_assigned_by_one_module_and_none_by_a_front_door(writers):
    assert writers["state"] == {"sessions/state/machine.py"}
    assert {field: modules for field, modules in writers.items() if len(modules) > 1} == {}
    assert [module for modules in writers.values() for module in modules if module.startswith("api/")] == []
