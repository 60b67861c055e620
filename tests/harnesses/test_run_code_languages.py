"""/run_code with real compilers, Node.js and Deno, in images that are built for these tests."""

import base64

import pytest

from tests.harnesses.test_run_code import as_verl, run  # noqa: F401
from tests.sandbox.test_images import image_command
from tests.support.server import ASSETS, Server

pytestmark = [pytest.mark.thorough, pytest.mark.timeout(900)]

SUM_IN_CPP = """
#include <bits/stdc++.h>
#include "start.h"
int main() {
    long sum = START;
    std::thread([&] { for (long n; std::cin >> n;) sum += n; }).join();
    std::ofstream("out") << std::optional(sum).value();
    std::cout << sum << std::endl;
}
"""
ROOT_IN_C = (
    '#include <math.h>\n#include <stdio.h>\nint main() { double x; scanf("%lf", &x); return sqrt(x); }'
)
SCRIPTS = [
    "console.log(2 * require('fs').readFileSync(0, 'utf8') + '')",
    "import { readFileSync } from 'node:fs';\nconsole.log(2 * readFileSync(0, 'utf8') + '')",
]


@pytest.fixture(scope="module")
def assets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("assets")
    (folder / "runsc").symlink_to(ASSETS / "runsc")
    (folder / "apt.txt").write_text("g++\nnodejs\n")
    for arguments in (["compilers", "--base", "slim", "--apt", folder / "apt.txt"], ["javascript"]):
        build = image_command(folder, "build", *arguments)
        _, errors = build.communicate()
        assert build.returncode == 0, errors
    return folder


@pytest.fixture(scope="module")
def server(request, assets, tmp_path_factory):
    settings = {"assets_dir": assets, "default_image": getattr(request, "param", "compilers"), "pool_size": 0}
    with Server(tmp_path_factory.mktemp("server"), **settings) as running:
        yield running


def test_cpp_is_compiled_with_its_files_and_run_with_its_stdin(run):  # noqa: F811
    files = {"start.h": base64.b64encode(b"#define START 39").decode()}
    done = run(SUM_IN_CPP, "cpp", stdin="1 2", files=files, fetch_files=["out"], compile_timeout=120)
    assert (done.status, done.compile_result.status, done.compile_result.return_code) == (
        "Success",
        "Finished",
        0,
    )
    assert (done.run_result.stdout, done.files) == ("42\n", {"out": "NDI="})


def test_a_program_that_does_not_compile_is_not_run(run):  # noqa: F811
    done = run("int main() { return nope; }", "cpp", compile_timeout=120)
    assert (done.status, done.run_result, done.compile_result.return_code) == ("Failed", None, 1)
    assert "nope" in done.compile_result.stderr
    slow = run(SUM_IN_CPP, "cpp", compile_timeout=0.01)
    assert (slow.status, slow.run_result, slow.compile_result.status) == ("Failed", None, "TimeLimitExceeded")


async def test_c_runs_under_verls_limits_with_large_stdin(api):
    request = as_verl(ROOT_IN_C, " " * 5_000_000 + "49", language="c", memory_limit_MB=64)
    answer = (await api.request("POST", "/run_code", request)).expect(200)
    assert (answer["compile_result"]["return_code"], answer["run_result"]["return_code"]) == (0, 7)
    request = as_verl("int main() { for (;;); }", language="c", run_timeout=0.3)
    answer = (await api.request("POST", "/run_code", request)).expect(200)
    assert (answer["status"], answer["run_result"]["status"]) == ("Failed", "TimeLimitExceeded")


@pytest.mark.parametrize("server", ["compilers", "javascript"], indirect=True)
async def test_javascript_runs_as_a_script_or_a_module(api, run):  # noqa: F811
    for code in SCRIPTS:
        answer = (await api.request("POST", "/run_code", as_verl(code, "21", language="nodejs"))).expect(200)
        assert (answer["run_result"]["stdout"], answer["compile_result"]) == ("42\n", None), answer
    failed = run("throw new RangeError('no')", "nodejs")
    assert (failed.status, "RangeError" in failed.run_result.stderr) == ("Failed", True)


@pytest.mark.parametrize("server", ["javascript"], indirect=True)
async def test_a_run_in_another_kernel_takes_files_but_no_stdin(api):
    request = {"code": "Deno.copyFileSync('a', 'b')", "language": "javascript", "files": {"a": "YQ=="}}
    done = (await api.request("POST", "/v1/run", request | {"fetch_files": ["b"]})).expect(200)
    assert done["fetched_files"] == {"b": "YQ=="}
    refused = await api.request("POST", "/v1/run", request | {"stdin": ""})
    assert (refused.status, "only the python and bash kernels" in refused.message) == (400, True)
