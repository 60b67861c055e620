import errno

import pytest

from interpreter.kernels.supervisor import syscalls

# Without the allowlist, gVisor lets an ordinary user do each of these.
PROBES = """
import ctypes, errno, socket
libc = ctypes.CDLL(None, use_errno=True)
def outcome(name, *arguments):
    return errno.errorcode[ctypes.get_errno()] if getattr(libc, name)(*arguments) == -1 else "allowed"
print(outcome("msgget", 0, 0o600), outcome("process_vm_readv", 1, 0, 0, 0, 0, 0), outcome("unshare", 0))
"""
WORK = """
import concurrent.futures, importlib, io, multiprocessing.shared_memory as shared, socket, sqlite3, subprocess
import numpy, pandas, pyarrow.parquet, scipy.linalg
pandas.DataFrame(scipy.linalg.inv(numpy.eye(50)), columns=map(str, range(50))).to_parquet("t.parquet")
sqlite3.connect("t.db").execute("create table t (a)")
memory = shared.SharedMemory(create=True, size=10); memory.close(); memory.unlink()
socket.getaddrinfo("localhost", 80); socket.if_nameindex()
tools = "tar cJf t.txz t.db && zip -q t.zip t.db && cp -a t.db u && git init -q r && ps >/dev/null"
subprocess.run(tools, shell=True, check=True)
concurrent.futures.ThreadPoolExecutor().submit(lambda: len(pandas.read_parquet("t.parquet"))).result()
"""


@pytest.mark.every_backend
async def test_calls_outside_the_allowlist_fail_and_the_images_tools_work(box):
    assert (await box.command("python", "-c", PROBES))["stdout"] == "EPERM EPERM EPERM\n"
    assert await box.text(PROBES) == "EPERM EPERM EPERM"
    assert (await box.text(WORK)).startswith("50\n")


@pytest.mark.thorough
async def test_the_allowlist_can_be_turned_off(own_server):
    box = await (await own_server(syscall_allowlist=False, use_templates=False)).create()
    assert (await box.command("python", "-c", PROBES))["stdout"] == "allowed allowed allowed\n"


def verdict(machine, number, argument=0, architecture=None):
    """Runs the filter as a kernel would, which covers arm64's too."""
    steps, at, value = syscalls.program(machine), 0, 0
    data = {
        0: number,
        4: architecture or {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}[machine],
        16: argument,
    }
    while (step := steps[at])[0] != 0x06:
        operation, if_true, if_false, operand = step
        holds = {0x20: True, 0x15: value == operand, 0x35: value >= operand, 0x45: value & operand}[operation]
        value = data[operand] if operation == 0x20 else value
        at += 1 + (if_true if holds else if_false)
    return "allowed" if step[3] == 0x7FFF0000 else errno.errorcode[step[3] & 0xFFFF]


@pytest.mark.parametrize("machine", ["x86_64", "aarch64"])
def test_the_filter_allows_the_list_and_nothing_else(machine):
    numbers = syscalls.numbers(machine)
    assert {n for n in range(500) if verdict(machine, n, 1) == "allowed"} == set(numbers.values())
    assert (
        verdict(machine, numbers["clone"], 0x10000000) == verdict(machine, numbers["socket"], 17) == "EPERM"
    )
    clone3, in_x32, in_i386 = (435,), (0x40000001,), (1, 0, 0x40000003)
    assert {verdict(machine, *call) for call in (clone3, in_x32, in_i386)} == {"ENOSYS"}
