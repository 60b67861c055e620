import pytest

from interpreter.sandbox.runsc import huge_pages
from interpreter.sandbox.runsc.binary import Runsc


@pytest.mark.parametrize(
    ("flags", "setting", "is_advised"),
    [
        ("-app-huge-pages", "always within_size advise [never] deny force", True),
        ("-app-huge-pages", "always within_size [advise] never deny force", False),
        ("-app-huge-pages", None, False),
        ("-platform", "advise [never]", False),
    ],
)
def test_they_are_advised_where_they_are_off_and_runsc_would_use_them(tmp_path, flags, setting, is_advised):
    (runsc := tmp_path / "runsc").write_text(f"#!/bin/sh\necho {flags}\n")
    runsc.chmod(0o755)
    if setting:
        (tmp_path / "shmem_enabled").write_text(setting)
    advice = huge_pages.advice(Runsc(runsc, "1"), tmp_path / "shmem_enabled")
    assert (f"echo advise > {tmp_path}/shmem_enabled" in (advice or "")) == is_advised
