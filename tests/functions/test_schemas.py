"""The check of arguments agrees with the library's own, and stays bounded where that does not."""

import asyncio

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from interpreter.common import limits
from interpreter.errors import Invalid
from interpreter.models import FunctionDeclaration
from interpreter.sessions.argument_schemas import problem_with, require_usable_schemas

NAMES = st.sampled_from(["a", "ab", "b1", "c"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(0, 2) | NAMES,
    lambda items: st.lists(items, max_size=3) | st.dictionaries(NAMES, items, max_size=3),
    max_leaves=6,
)
PATTERNS = st.sampled_from(["^a", r"\d$", "b|c"])
SCHEMAS = st.recursive(
    st.booleans() | st.fixed_dictionaries({"type": st.sampled_from(["string", "array", "object"])}),
    lambda schemas: st.fixed_dictionaries(
        {},
        optional={
            "pattern": PATTERNS,
            "uniqueItems": st.booleans(),
            "properties": st.dictionaries(NAMES, schemas, max_size=2),
            "patternProperties": st.dictionaries(PATTERNS, schemas, max_size=2),
            "additionalProperties": schemas,
        },
    ),
    max_leaves=5,
)


def function(schema):
    return FunctionDeclaration(name="f", input_schema=schema)


@seed(1)
@settings(max_examples=150, deadline=None)
@given(SCHEMAS, VALUES)
def test_our_keywords_agree_with_the_librarys(schema, value):
    schema, arguments = {"properties": {"x": schema}}, {"x": value}
    problem = asyncio.run(problem_with("p", arguments, function(schema)))
    assert (problem is None) == Draft202012Validator(schema).is_valid(arguments)


async def test_the_schemas_of_pydantic_and_zod_work():
    tree = {"$defs": {"Node": {"type": "array", "items": {"$ref": "#/$defs/Node"}}}}
    tree["properties"] = {"root": {"$ref": "#/$defs/Node"}}
    pair = {"$schema": "http://json-schema.org/draft-07/schema#"}
    pair["properties"] = {
        "p": {"items": [{"type": "string", "pattern": r"^(?!\.)\p{L}+$"}, {"type": "null"}]}
    }
    await require_usable_schemas("p", [function(tree), function(pair)])
    assert await problem_with("p", {"root": [[], [[]]]}, function(tree)) is None
    assert "at root.1.0, 3 is not of type" in await problem_with("p", {"root": [[], [3]]}, function(tree))
    assert await problem_with("p", {"p": ["é", None]}, function(pair)) is None
    assert "at p.1" in await problem_with("p", {"p": ["é", 1]}, function(pair))


@pytest.mark.parametrize(
    ("schema", "why"),
    [
        ({"$ref": "http://schemas.invalid/a.json"}, "outside itself"),
        ({"properties": {"a": {"$dynamicRef": "file:///etc/passwd"}}}, "outside itself"),
        ({"type": "array"}, "must be 'object'"),
        ({"properties": []}, "at properties"),
        ({"patternProperties": {"a": True}, "unevaluatedProperties": False}, "both patternProperties"),
        ({"description": "x" * 70_000}, "more than 65,536 bytes"),
    ],
)
async def test_a_schema_that_cannot_be_used_is_refused(schema, why):
    with pytest.raises(Invalid, match=why):
        await require_usable_schemas("p", [function(schema)])


async def test_no_schema_makes_a_check_run_on(monkeypatch):
    backtracking = {"$schema": "http://json-schema.org/draft-07/schema#", "pattern": "^(a+)+$"}
    assert "does not match" in await problem_with(
        "p", {"a": "a" * 99 + "b"}, function({"properties": {"a": backtracking}})
    )
    unique = function({"properties": {"a": {"uniqueItems": True}}})
    assert await problem_with("p", {"a": [{"n": n} for n in range(30_000)]}, unique) is None
    for reference in ("#", "#/nowhere"):
        assert "could not be checked" in await problem_with("p", {}, function({"$ref": reference}))
    monkeypatch.setattr(limits, "ARGUMENT_CHECK_S", 0.05)
    doubling = {f"d{n}": {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(60)} | {"d60": {}}
    problem = await problem_with("p", {}, function({"$defs": doubling, "$ref": "#/$defs/d0"}))
    assert "could not be checked in 0.05 s" in problem
