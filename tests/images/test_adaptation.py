"""What an import makes of an image's Python, shell, accounts and working folder. Nothing here is run."""

import io
import stat

import pytest

from interpreter.errors import SetupError
from interpreter.sandbox.images import own_python, pins
from interpreter.sandbox.images.adaptation import adapt
from interpreter.sandbox.images.unpack import unpack
from tests.support.container_images import ELF, FOLDER, IPYKERNEL, LINK, USABLE, archive

LIBRARY = "usr/local/lib/python3.12"
WITHOUT_IPYKERNEL = USABLE | {IPYKERNEL: None, f"{LIBRARY}/asyncio/x": b"", f"{LIBRARY}/ctypes/x": b""}


@pytest.fixture
def adapted(tmp_path, monkeypatch):
    """The real Python takes a while to obtain, and test_any_image.py runs it."""
    (built := tmp_path / "built/bin").mkdir(parents=True)
    (built / "bash").touch()
    monkeypatch.setattr(own_python, "obtain", lambda *_: built.parent)

    def run(entries, workdir=None, python=None, mode=0o755, is_trusted=True):
        unpack(io.BytesIO(archive(entries, mode)), root := tmp_path / "root")
        return root, adapt(
            root,
            env={},
            workdir=workdir,
            python=python,
            progress=print,
            assets=tmp_path,
            is_trusted=is_trusted,
        ).runtime

    return run


def test_an_image_that_can_run_the_kernels_gets_nothing_of_ours(adapted):
    root, runtime = adapted(USABLE | {".cellblock/workspace": (LINK, "/etc")}, workdir="/")
    assert (runtime.needs_own_python, runtime.python_problem, runtime.workdir) == (False, None, None)
    assert list((root / ".cellblock").iterdir()) == []


def test_a_projects_image_keeps_its_kernel_but_never_runs_the_supervisor(adapted):
    runtime = adapted(USABLE, is_trusted=False)[1]
    assert (runtime.needs_own_python, runtime.python_problem) == (True, None)


@pytest.mark.parametrize("name", ["etc", "opt"])
def test_a_projects_image_may_not_redirect_what_the_supervisor_loads(adapted, name):
    with pytest.raises(SetupError, match=f"/{name} is a symbolic link"):
        adapted(USABLE | {name: (LINK, "/proc/self/root/elsewhere")}, is_trusted=False)


@pytest.mark.parametrize(
    ("entries", "problem"),
    [
        ({"server": ELF}, "no Python 3"),
        ({"usr/bin/python3": ELF, "usr/lib/python3.9/os.py": b""}, "Python 3.9, at /usr/bin/python3"),
        (WITHOUT_IPYKERNEL | {f"{LIBRARY}/ctypes/x": None}, "lacks ctypes from its standard library"),
    ],
)
def test_an_image_says_why_it_has_no_python_kernel_and_always_has_both_shells(adapted, entries, problem):
    root, runtime = adapted(entries)
    assert runtime.needs_own_python and problem in runtime.python_problem
    assert all(
        (root / "bin" / name).is_symlink() or (root / "bin" / name).exists() for name in ("bash", "sh")
    )
    assert (root / "etc/passwd").read_text().startswith("root:x:0:0:")


def test_a_python_is_lent_wheels_for_its_version_and_c_library_but_keeps_the_packages_that_will_do(adapted):
    installed = ["ipykernel-6.29.5", "packaging-24.2", "traitlets-4.3.3", "pygments-2.x--index-url"]
    entries = {f"{LIBRARY}/site-packages/{name}.dist-info/METADATA": b"" for name in installed}
    on_musl = {"usr/local/bin/python3.12": ELF + b"/lib/ld-musl-any.so.1"}
    root, runtime = adapted(WITHOUT_IPYKERNEL | entries | on_musl)
    lent = {path.name.partition("-")[0]: path for path in root.glob(".cellblock/kernel/*.dist-info")}
    assert (runtime.python_problem, runtime.python) == (None, "/usr/local/bin/python3")
    assert {"ipykernel", "traitlets", "pygments"} <= lent.keys() and "packaging" not in lent
    assert "musllinux" in (lent["pyzmq"] / "WHEEL").read_text()


def test_an_image_is_imported_even_if_ipykernel_cannot_be_had(adapted, monkeypatch):
    def fail(*_, **__):
        raise SetupError("Could not reach the operator's index")

    monkeypatch.setattr(pins, "install_kernel", fail)
    problem = adapted(WITHOUT_IPYKERNEL)[1].python_problem
    assert "-m pip install ipykernel" in problem and "operator's index" not in problem


@pytest.mark.parametrize(
    ("given", "workdir", "files"),
    [
        ("root/../root/task/", "/root/task", None),
        ("/made/now", "/made/now", None),
        ("/home/user/repo", "/workspace/repo", "/home/user.image"),
        ("/workspace", "/workspace", None),
    ],
)
def test_any_user_can_enter_the_working_folder(adapted, given, workdir, files):
    entries = USABLE | {"root": (FOLDER, ""), "root/task": (FOLDER, ""), "home/user/repo/a": b""}
    root, runtime = adapted(entries, given, mode=0o700)
    link = root / ".cellblock/workspace"
    assert (runtime.workdir, str(link.readlink()) if link.is_symlink() else None) == (workdir, files)
    if not workdir.startswith("/workspace"):
        folder = root / workdir[1:]
        assert all(stat.S_IMODE(step.stat().st_mode) & 0o005 == 0o005 for step in (folder, folder.parent))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"workdir": "/usr/bin/bash"}, "WORKDIR, /usr/bin/bash, is not a folder"),
        ({"workdir": "/a\nb"}, "no usable path"),
        ({"python": "/opt/python"}, "no Python 3 at /opt/python"),
    ],
)
def test_a_working_folder_or_a_python_that_is_not_there_is_named(adapted, options, cause):
    with pytest.raises(SetupError, match=cause):
        adapted(USABLE, **options)
