from pathlib import Path

import pytest

from tests.typescript.project import Project, build


@pytest.fixture(scope="session")
def project(tmp_path_factory, once):
    return Project(Path(once("typescript", lambda: build(tmp_path_factory.mktemp("typescript")))))
