"""Which of an image's packages and programs a model is told of."""

import json
import re

import pytest

from interpreter.api.tools import catalog
from interpreter.models import LimitsRequest
from interpreter.sandbox.contract import Image, Software
from interpreter.sandbox.images import pins, recipe
from interpreter.sessions.image_catalog import SessionEnvironment
from interpreter.sessions.request_checks import resolve_limits
from interpreter.settings import Settings
from tests.sandbox.test_import import ELF, LINK, USABLE, archive, imported

SITE = "usr/local/lib/python3.12/site-packages"


def wheel(name, *requirements):
    metadata = "".join(f"Requires-Dist: {requirement}\n" for requirement in requirements)
    return {f"{SITE}/{name}-1.2.3.dist-info/METADATA": f"Name: {name}\n{metadata}\nAbout it.".encode()}


def debian(asked, automatic):
    """Each package has its fields, and its programs."""
    packages = asked | automatic
    status = (
        f"Package: {name}\nStatus: install ok installed\n{fields}\n" for name, (fields, _) in packages.items()
    )
    marks = (f"Package: {name}\nAuto-Installed: 1\n" for name in automatic)
    files = {"var/lib/dpkg/status": "\n".join(status), "var/lib/apt/extended_states": "\n".join(marks)}
    for name, (_, programs) in packages.items():
        paths = [f"/usr/bin/{program}" for program in programs.split()]
        files |= {f"var/lib/dpkg/info/{name}.list": "\n".join(["/usr/bin", *paths])} | dict.fromkeys(
            paths, ""
        )
    return {name: text.encode() for name, text in files.items()}


def software_of(tmp_path, entries, **env):
    library = imported(tmp_path, archive(USABLE | entries), **env)
    return library.software(library.find("mine").digest)


def test_packages_are_named_if_nothing_needs_them_or_they_are_well_known(tmp_path):
    entries = (
        wheel("In_House", "NumPy (>=2)", "python_dateutil>=2; python_version > '3'", 'Rich; extra == "cli"')
        | wheel("numpy")
        | wheel("python_dateutil", "six")
        | wheel("rich")
        | wheel("jupyterlab")
        | wheel("jinja2")
        | wheel("six")
    )
    assert software_of(tmp_path, entries).packages == dict.fromkeys(["in-house", "numpy", "rich"], "1.2.3")


def test_a_package_that_the_builder_listed_is_named_whatever_needs_it(tmp_path):
    library = imported(tmp_path, archive(USABLE | wheel("app", "dep") | wheel("dep") | wheel("jinja2")))
    digest = library.find("mine").digest
    path = library.folder / digest / "manifest.json"
    manifest = json.loads(path.read_text())
    # Release 0.1.0 wrote no such list.
    del manifest["requested_packages"]
    path.write_text(json.dumps(manifest))
    assert list(library.software(digest).packages) == ["app"]
    path.write_text(json.dumps(manifest | {"requested_packages": ["dep", "jinja2"]}))
    assert list(library.software(digest).packages) == ["app", "dep", "jinja2"]


def test_a_requirements_file_gives_the_names_that_it_lists(tmp_path):
    (tmp_path / "pip.txt").write_bytes("\ufeff# Tables\r\nOpenPyXL>=3  # why\r\n-r more.txt\r\n".encode())
    (tmp_path / "more.txt").write_text("python_docx\n")
    mine = recipe.from_lists("mine", "slim", tmp_path / "pip.txt", None)
    assert pins.requested_packages(mine) == ["openpyxl", "python-docx"]


def test_programs_are_named_if_they_were_asked_for_or_are_well_known(tmp_path):
    asked = {
        "coreutils": ("Essential: yes\nPre-Depends: libc6 (>= 2), debconf | other", "ls"),
        "debconf": ("", "debconf"),
        "procps": ("", "ps"),
        "graphviz": ("", "acyclic dot neato"),
        "sox": ("", "play rec sox"),
        "gdal-bin": ("", "gdal_translate gdalinfo ogr2ogr ogrinfo"),
        "tesseract-ocr-deu": ("", ""),
        "r-cran-tidyverse": ("", ""),
        "libpq-dev": ("", "pg_config"),
    }
    entries = debian(asked, {"perl": ("", "perl"), "make": ("", "make")})
    entries |= {"app/bin/node": ELF, "elsewhere/java": ELF, "usr/bin/git": (LINK, "/etc/os-release")}
    entries |= {"usr/bin/jq": (LINK, "jq")}
    found = software_of(tmp_path, entries, PATH="/app/bin")
    assert found.programs == ["dot", "gdalinfo", "make", "node", "ogr2ogr", "ogrinfo", "sox"]
    assert found.debian_packages == ["r-cran-tidyverse", "tesseract-ocr-deu"]


def test_debians_python_packages_are_named_only_if_they_were_asked_for(tmp_path):
    entries = debian({"python3-gdal": ("", "")}, {"gyp": ("", "")})
    gdal, gyp = (f"usr/lib/python3/dist-packages/{name}-1.2.egg-info" for name in ("GDAL", "gyp_next"))
    entries |= {gdal: b"", gyp: b"", "var/lib/dpkg/info/python3-gdal.list": f"/{gdal}\n".encode()}
    entries |= {"usr/local/bin/python3": None, "usr/bin/python3": (LINK, "/usr/local/bin/python3.12")}
    assert software_of(tmp_path, entries) == Software({"gdal": "1.2"}, [], [])


def described(software):
    settings = Settings()
    image = Image(name="any", digest="", kernelspecs={})
    limits = resolve_limits(LimitsRequest(), settings)
    tools = catalog.describe(SessionEnvironment(image, software, limits, True, [], False, [], []), settings)
    assert max(len(tool.description) for tool in tools) <= 1024
    return [
        tool.input_schema["properties"][name]["description"]
        for tool, name in zip(tools, ("code", "command"), strict=False)
    ]


def test_an_image_with_nothing_to_name_says_so():
    assert described(Software({})) == [
        "Python 3.13 has its standard library. No more can be installed.",
        "The sandbox has the basic Unix tools.",
    ]


def test_long_lists_are_cut_and_counted():
    names = [f"n{number:03}" for number in range(200)]
    code, command = described(Software(dict.fromkeys(names, "1.2.3"), names, ["r-cran-sf"]))
    assert "n149 1.2 and 50 more." in code
    assert command.endswith("n059 and 140 more. It also has Debian's r-cran-sf.")


@pytest.mark.quick
def test_the_default_image_is_described_by_its_recipe_without_the_plumbing(session):
    code, command = (tool["input_schema"]["properties"] for tool in session.tools("anthropic")[:2])
    named = set(re.findall(r"([\w-]+) \d+\.\d+", code["code"]["description"].partition(":")[2]))
    plumbing = {"ipykernel", "ipywidgets", "jinja2", "nbformat", "pip"}
    assert named == recipe.builtin("default").pip_names - plumbing
    assert command["command"]["description"].endswith(
        ": 7z, bc, curl, file, git, jq, patch, rg, sqlite3, unzip, xz, zip."
    )
