import pytest

from interpreter.cli.shared import connect
from interpreter.errors import SetupError


def test_a_named_server_is_never_swapped_for_the_local_one_nor_sent_its_token(monkeypatch):
    monkeypatch.setenv("CELLBLOCK_OPERATOR_TOKEN", "the-local-token")
    with pytest.raises(SetupError, match="No token"):
        connect("https://elsewhere.example", None)
