"""A session behaves as a small machine of its own would: its size, its user and its files."""

import ast
import json
import os
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st
from yarl import URL

from interpreter.kernels.files.names import escape, unescape
from tests.support.client import eventually

SIZES = """
import ctypes, multiprocessing.pool, os, subprocess, joblib, psutil, pyarrow
def shell(command): return int(subprocess.check_output(command, shell=True))
def size():
    info = (ctypes.c_ulong * 16)()
    ctypes.CDLL(None).sysinfo(info)
    with multiprocessing.pool.ThreadPool() as pool: workers = pool._processes
    machine = {
        os.sysconf('SC_PHYS_PAGES') * os.sysconf('SC_PAGE_SIZE'),
        info[4],
        psutil.virtual_memory().total,
        shell("awk '/MemTotal/ {print $2}' /proc/meminfo") << 10,
    }
    cgroup = {shell(f'cat /sys/fs/cgroup/{name}') for name in ('memory.max', 'memory/memory.limit_in_bytes')}
    cpus = {
        os.cpu_count(), len(os.sched_getaffinity(0)), os.sysconf('SC_NPROCESSORS_ONLN'), workers,
        shell('env -i nproc'), psutil.cpu_count(), psutil.cpu_count(logical=False), pyarrow.cpu_count(),
        joblib.cpu_count(), joblib.cpu_count(only_physical_cores=True),
    }
    quota = open('/sys/fs/cgroup/cpu.max').read().split()[0], shell('cat /sys/fs/cgroup/cpu/cpu.cfs_quota_us')
    return {size >> 20 for size in machine}, {size >> 20 for size in cgroup}, cpus, set(map(int, quota))
"""
# As a zip made on Chinese Windows has it, and how the APIs spell that.
GBK, SPELLED = "报表".encode("gbk"), r"\udcb1\udca8\udcb1\udced"


async def value(box, code):
    return ast.literal_eval(await box.text(code))


async def changes(box, code):
    result = await box.run(code)
    assert result["status"] == "ok", result["text"]
    return {file["path"]: file["change"] for file in result["files"]}


async def test_libraries_see_the_sessions_size_also_after_waking_and_in_a_fork(box):
    await box.text(SIZES)
    expected = ({512}, {512}, {1}, {100_000})
    assert await value(box, "size()") == expected
    await box.post("/hibernate")
    assert await value(await box.fork(), "size()") == expected
    taken = (
        "free = lambda: psutil.virtual_memory().available >> 20; before = free(); block = b'x' * (99 << 20)"
    )
    # The figure is a sample, and other processes' memory comes and goes too.
    assert 50 <= await value(box, f"{taken}\nwhile (drop := before - free()) < 50: pass\ndrop") < 200


@pytest.mark.every_backend
async def test_limits_that_have_no_template_are_seen_too(api, backend_name):
    box = await api.create(limits={"memory_mb": 700, "cpus": 1.5, "disk_mb": 8})
    machine, *others = await value(box, f"{SIZES}\nsize()")
    assert others == [{700}, {min(2, len(os.sched_getaffinity(0)))}, {150_000}]
    # Docker shows the container's cap, which has room for files and for gVisor.
    assert machine == {700 if backend_name == "runsc" else 700 + 3 * 8 + 16 + 256 + 256 + 700 // 16}


async def test_a_duckdb_query_that_is_larger_than_memory_costs_no_variables(box):
    await box.text("import duckdb; k = 7")
    settings = "select current_setting('memory_limit'), current_setting('threads')"
    limit, threads = await value(box, f"duckdb.sql({settings!r}).fetchone()")
    assert (250 < float(limit.removesuffix(" MiB")) < 280, threads) == (True, 1)
    query = "select list(repeat('x', 2000) || i) from range(1000000) t(i)"
    result = await box.run(f"duckdb.sql({query!r}).fetchone()")
    assert result["status"] == "error" and result["error"]["ename"] == "OutOfMemoryException", result["text"]
    assert await box.text("k") == "7"


async def test_a_write_that_keeps_size_and_mtime_is_reported_and_a_read_is_not(box):
    await box.upload("uploaded", b"0" * 100)
    # The large one is more than the supervisor reads.
    await box.text(
        "import mmap, os, sqlite3, numpy as np\n"
        "np.save('small.npy', np.zeros(10)); np.save('large.npy', np.zeros(17 << 17))\n"
        "db = sqlite3.connect('db'); db.execute('create table t (a)'); db.close()\n"
        "for name in 'ab': open(name, 'w').write(name); os.utime(name, (9, 9))\n"
        "os.link('a', 'same')"
    )
    script = "import numpy; numpy.load('large.npy', mmap_mode='r+')[0] = 7"
    c_map = (
        "import ctypes; c_mmap = ctypes.CDLL(None).mmap; c_mmap.restype = ctypes.c_void_p\n"
        "with open('uploaded', 'r+b') as f: at = ctypes.c_void_p(c_mmap(None, 100, 3, 1, f.fileno(), None))\n"
        "ctypes.memset(at, 49, {}); ctypes.CDLL(None).munmap(at, 100)"
    )
    for code, modified in [
        (c_map.format(1), ["uploaded"]),
        (c_map.format(0), []),
        ("small = np.load('small.npy', mmap_mode='r+'); small[0] = 1", ["small.npy"]),
        ("large = np.load('large.npy', mmap_mode='r+'); large.sum(), small.sum()", []),
        ("large[-1] = 1", ["large.npy"]),
        ("1 + 1", []),
        ("large[-1] = 2; small[0] = 2", ["large.npy", "small.npy"]),
        ("large[-1] = 2; copy = np.load('large.npy', mmap_mode='c'); copy[0] = 5", []),
        ("assert copy[0] == 5; os.rename('small.npy', 'x'); os.rename('x', 'small.npy')", []),
        ("if not os.fork(): large[1] = 1; os._exit(0)\nos.wait()", ["large.npy"]),
        ("large[2] = 1; del large, small, copy", ["large.npy"]),
        (f'!python -c "{script}"', ["large.npy"]),
        ("f = open('b', 'r+b'); m = mmap.mmap(f.fileno(), 0); m[:] = b'c'; m.close()", ["b"]),
        ("f.close(); open('a', 'r+').close(); open('a', 'a').close(); os.chmod('a', 0o600)", []),
        ("db = sqlite3.connect('db'); db.execute('select * from t').fetchall(); db.close()", []),
        ("open('a', 'w').write('z'); os.utime('a', (9, 9))", ["a", "same"]),
        ("!cp -p a b", ["b"]),
    ]:
        assert await changes(box, code) == dict.fromkeys(modified, "modified"), code
    await box.text("large = np.load('large.npy', mmap_mode='r+')")
    await box.post("/hibernate")
    assert await changes(box, "large[:3].tolist() == [7, 1, 1] or 1 / 0") == {}
    assert await changes(await box.fork(), "large[3] = 1") == {"large.npy": "modified"}


async def test_a_map_that_a_cell_leaves_alone_is_not_read_and_locks_are_kept(box):
    await box.text(
        "import fcntl, mmap, os, subprocess\n"
        "f = open('x', 'w+b'); f.truncate(20 << 20); m = mmap.mmap(f.fileno(), 0)\n"
        "fcntl.lockf(f, fcntl.LOCK_EX)\n"
        "import zlib; reads, crc32 = [], zlib.crc32\n"
        "zlib.crc32 = lambda *what: reads.append(1) or crc32(*what)"
    )
    await box.text("os.fork() or os._exit(0); os.wait();")
    await box.text("reads.clear()")
    assert await changes(box, "assert not reads; m[0] = 1") == {"x": "modified"}
    assert await value(box, "len(reads)") >= 20
    lock = "import fcntl; fcntl.lockf(open('x', 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    assert "BlockingIOError" in (await box.command("python", "-c", lock))["stderr"]


async def test_the_user_has_a_name_in_every_python(shared):
    names = "import getpass, os; print(os.getlogin(), getpass.getuser())"
    assert await shared.text(names) == "user user"
    script = f"""cd $(mktemp -d); python -m venv --without-pip v; v/bin/python -c '{names}'; whoami"""
    assert (await shared.command("sh", "-c", script))["stdout"] == "user user\nuser\n"
    # A `sitecustomize` of the user's still runs.
    await shared.upload("/tmp/own/sitecustomize.py", b"print('own')")
    own = await shared.command("python", "-c", names, env={"PYTHONPATH": "/tmp/own"})
    assert (own["stdout"], own["stderr"]) == ("own\nuser user\n", "")


PIECES = [b"\\", b"u", b"dc", b"ff", b"005c", b"\\udcff", b"\xff", b"\xe6\x98", b"\xa5", b"/", b"a"]


@given(st.lists(st.sampled_from(PIECES)).map(b"".join) | st.binary())
def test_every_file_name_has_a_text_of_its_own(name):
    text = escape(name.decode(errors="surrogateescape")).encode().decode()
    assert unescape(text).encode(errors="surrogateescape") == name
    if b"\\" not in name and name.decode(errors="ignore").encode() == name:
        assert text == name.decode()


async def test_a_name_that_is_not_utf8_works_at_every_door(api, box):
    path = f"{SPELLED}/{SPELLED}.txt"
    made = await box.run(
        f"import os; name = {GBK!r}; os.mkdir(name); os.symlink(name, 'link')\n"
        "for each in name + b'.txt', b'\\xfe', b'\\xff', b'z':\n"
        "    open(name + b'/' + each, 'wb').write(b'%r' % each)\n"
        "print(*sorted(os.listdir()))"
    )
    names = [rf"{SPELLED}.txt", r"\udcfe", r"\udcff", "z"]
    assert {file["path"] for file in made["files"]} == {"link", *(f"{SPELLED}/{name}" for name in names)}
    assert made["text"].startswith(f"link {SPELLED}\n")
    content = b"%r" % (GBK + b".txt")
    assert await value(box, f"open('{path}', 'rb').read()") == content
    assert (await box.command("cat", "z", cwd=SPELLED))["stdout"] == "b'z'"

    assert (await box.get("/files"))["items"][0]["link_target"] == SPELLED
    listed = (await box.get(f"/files?path={quote(SPELLED)}"))["items"]
    assert sorted(entry["name"] for entry in listed) == sorted(names)
    link = await box.post("/links", path=path)
    async with api.http.get(URL(link["url"], encoded=True)) as response:
        assert await response.read() == content

    for tool, arguments, expected in [
        ("list_files", {"path": SPELLED}, f"{SPELLED}.txt"),
        ("read_file", {"path": path}, content.decode()),
    ]:
        assert json.dumps(expected)[1:-1] in json.dumps(await box.post(f"/tools/{tool}", **arguments))
    contents = f"/s/{box.id}/api/contents"
    folder = (await api.request("GET", f"{contents}/{quote(SPELLED)}")).expect(200)
    assert sorted(item["name"] for item in folder["content"]) == sorted(names)
    assert (await api.request("GET", f"{contents}/{quote(path)}")).json["content"] == content.decode()
    (await api.request("PATCH", f"{contents}/{quote(SPELLED)}/%5Cudcfe", {"path": r"\udcfd"})).expect(200)

    notebook = {"path": f"{SPELLED}/a.ipynb", "type": "notebook", "kernel": {"name": "python3"}}
    (await api.request("POST", f"/s/{box.id}/api/sessions", notebook)).expect(201)
    assert await value(box, "len(os.listdir())") == 3

    await box.upload(rf"{SPELLED}/\udcff", b"new")
    await box.post("/hibernate")
    fork = await box.fork()
    assert await fork.download(path) == content
    assert (await fork.file("DELETE", path)).status == 204
    left = "sorted(os.listdir(name)), open(name + b'/\\xff').read(), os.path.exists(b'\\xfd')"
    assert await value(fork, left) == ([b"z", b"\xff"], "new", True)


async def test_a_command_starts_in_any_folder_of_the_users_and_in_none_of_the_supervisors(box):
    await box.text("import os; os.mkdir('own', 0o700); os.mkdir('shut', 0); os.symlink('/proc/self', 'self')")
    assert (await box.command("pwd", cwd="own"))["stdout"] == "/workspace/own\n"
    assert (await box.command("pwd", cwd="shut"))["exit_code"] == 126
    seen = (await box.command("sh", "-c", "echo /proc/$$; pwd -P", cwd="self"))["stdout"].split()
    assert seen[0] == seen[1] != "/proc/1"


async def test_an_idle_kernel_gives_back_the_memory_of_freed_arrays(box):
    used = "import psutil; psutil.Process().memory_info().rss >> 20"
    before = int(await box.text(used))
    await box.text("import numpy; arrays = [numpy.ones(1 << 20) for _ in range(30)]; del arrays[:-1]")

    async def is_given_back():
        return int(await box.text(used)) < before + 50

    await eventually(is_given_back, every_s=3)
