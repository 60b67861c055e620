"""Which references the operator's list allows. No connection is made."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from interpreter.errors import SetupError
from interpreter.sandbox.images.references import Reference, allowed_registries, require_allowed
from interpreter.sandbox.images.tracking import ImportFailed

DIGEST = "sha256:" + "a" * 64
ALLOWED = allowed_registries(
    [
        "Registry.Example.com",
        "shared.example.com/team",
        "http://plain.example.com:5000",
        "127.0.0.1:5000",
        "https://localhost:5001",
        "docker-hub/library",
    ]
)


def verdict(source, allowed=ALLOWED):
    try:
        return "plain" if require_allowed(Reference.parse(source), allowed).is_insecure else "tls"
    except ImportFailed as refusal:
        return refusal.cause


@pytest.mark.parametrize(
    ("expected", "sources"),
    [
        (
            "tls",
            [
                "registry.example.com/a",
                "REGISTRY.example.com/a/b_c-d:V1.2",
                f"registry.example.com/a:1@{DIGEST}",
                "shared.example.com/team",
                "shared.example.com/team/task:1",
                "localhost:5001/a",
                "ubuntu:24.04",
                "library/ubuntu",
                # Not skopeo's transport, but a repository with a tag.
                "oci:folder",
            ],
        ),
        ("plain", ["plain.example.com:5000/a", "127.0.0.1:5000/a"]),
        (
            "registry_not_allowed",
            [
                "registry.example.com.example.org/a",
                "evil-registry.example.com/a",
                "sub.registry.example.com/a",
                "registry.example.com:444/a",
                "example.org/registry.example.com/a",
                "shared.example.com/teammate/task",
                "shared.example.com/other/team",
                "plain.example.com/a",
                "127.0.0.1:5001/a",
                "localhost/a",
                "someone/ubuntu",
                "docker-hub/library/ubuntu",
            ],
        ),
        (
            "invalid_reference",
            [
                "registry.example.com@example.org/a",
                "user:secret@registry.example.com/a",
                "registry.example.com#.example.org/a",
                "registry.example.com./a",
                "shared.example.com/team/../other",
                "shared.example.com/team/%2e%2e/other",
                "shared.example.com//team",
                "https://registry.example.com/a",
                "docker://registry.example.com/a",
                "dir:/etc",
                "oci:/var/lib:x",
                "docker-daemon:a:b",
                "--help",
                "registry.example.com/a\n",
                "registry.example.com/a b",
                "registry.example.com/Upper",
                "registry.example.com/a@sha256:short",
                "registry.example.com/",
            ],
        ),
    ],
)
def test_references(expected, sources):
    assert {source: verdict(source) for source in sources} == dict.fromkeys(sources, expected)


def test_nothing_is_allowed_by_default():
    assert {verdict(source, []) for source in ("ubuntu", "localhost/a")} == {"registry_not_allowed"}


@pytest.mark.parametrize(
    "entry",
    ["*", "*.example.com", "hub", "ftp://a.example.com", "a.example.com/A?", "u:secret@a.example.com/?"],
)
def test_a_bad_entry_is_named(entry):
    with pytest.raises(SetupError, match=r"image_registries: '[^@]*' is no registry"):
        allowed_registries([entry])


PIECES = [
    "shared.example.com",
    "team",
    "a",
    "/",
    "/",
    ":",
    ".",
    "..",
    "@",
    DIGEST,
    "5000",
    "-",
    "\\",
    "?",
    "é",
]


@given(st.lists(st.sampled_from(PIECES), max_size=7), st.sampled_from(["", "shared.example.com/team"]))
def test_the_tool_is_given_just_what_was_allowed(pieces, start):
    with suppress(ImportFailed):
        reference = Reference.parse(start + "".join(pieces))
        text = reference.at(reference.digest)
        again = Reference.parse(text)
        assert (again.registry, again.path) == (reference.registry, reference.path)
        require_allowed(reference, allowed_registries(["shared.example.com/team"]))
        assert text.startswith(tuple(f"shared.example.com/team{end}" for end in "/:@"))
        assert ".." not in text.split("/")
