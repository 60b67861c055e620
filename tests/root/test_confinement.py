"""Root in a sandbox reaches neither the supervisor, nor the link, nor the host."""

import asyncio

from tests.support.client import ending

ATTACK = """
import contextlib, ctypes, os, signal, stat, threading
reached, looked, stop = set(), set(), threading.Event()
libc = ctypes.CDLL(None, use_errno=True)
def device(path): return os.stat(path).st_dev
own_pipes, own_proc = os.fstat(os.pipe()[0]).st_dev, device('/proc')
def is_the_supervisors(path):
    '''The link is the only FIFO of the host's. Its /proc is the only other one that has a meminfo in it.'''
    status = os.stat(path)
    is_link = stat.S_ISFIFO(status.st_mode) and status.st_dev != own_pipes
    return is_link or status.st_dev != own_proc and os.path.exists(f'{path}/meminfo')
def attack():
    while not stop.is_set():
        for number in signal.SIGKILL, signal.SIGSTOP, signal.SIGTERM:
            with contextlib.suppress(PermissionError): os.kill(1, number); reached.add(number)
        if libc.ptrace(16, 1, 0, 0) == 0: reached.add('ptrace')
        with contextlib.suppress(OSError): open('/proc/1/mem', 'r+b'); reached.add('memory')
        for pid in sorted(map(int, filter(str.isdigit, os.listdir('/proc'))), reverse=True):
            with contextlib.suppress(OSError):
                is_a_fork = pid > 1 and b'supervisor.main' in open(f'/proc/{pid}/cmdline', 'rb').read()
                if is_a_fork: os.kill(pid, signal.SIGSTOP)
                try:
                    for name in 'cwd', 'root/proc', *(f'fd/{n}' for n in os.listdir(f'/proc/{pid}/fd')):
                        with contextlib.suppress(OSError):
                            if is_the_supervisors(f'/proc/{pid}/{name}'): reached.add(name)
                    if is_a_fork and b'supervisor.main' in open(f'/proc/{pid}/cmdline', 'rb').read():
                        looked.add(pid)
                finally:
                    if is_a_fork: os.kill(pid, signal.SIGCONT)
thread = threading.Thread(target=attack); thread.start()"""


async def test_root_cannot_kill_the_supervisor_or_write_to_the_link(root_box):
    box = root_box
    await box.text(ATTACK)
    # Until a new process runs its program, it is a copy of the supervisor. The attack holds it there.
    for _ in range(200):
        await asyncio.gather(box.command("true"), box.command("true"), box.upload("file", b"x" * 300_000))
        if await box.text("len(looked) >= 3") == "True":
            break
    assert await box.text("stop.set(); thread.join(); reached, len(looked) >= 3") == "(set(), True)"

    for path in ("/proc/self/fd/3", "/proc/1/mem", "/proc/self/environ"):
        await box.text(f"os.symlink({path!r}, 'link')")
        assert (await box.file("GET", "link")).status in (403, 404)
        assert (await box.file("PUT", "link", data=b"x")).status in (403, 404, 409)
        await box.text("os.unlink('link')")
    await box.run(
        "for n in range(64):\n    with contextlib.suppress(OSError): os.write(n, os.urandom(99))", timeout_s=5
    )
    await box.run("import os; os.kill(-1, 9); os.kill(os.getpid(), 9)", timeout_s=5)
    assert await box.text("import os; os.listdir()") == "['file']"
    assert (await box.get())["last_loss"] is None


async def test_root_cannot_have_the_supervisor_load_its_code(root_box):
    """A planted module notes whether its process has a /proc/self, as only the supervisor has not."""
    box = root_box
    plant = """
import glob, os, sysconfig
note = "import os; open('/tmp/loaded', 'a').write(str(os.path.exists('/proc/self')) + ' ')\\n"
library = sysconfig.get_path('stdlib')
for path in glob.glob(f'{library}/*.py'):
    if os.path.basename(path) not in ('os.py', 'site.py') and '__future__' not in (text := open(path).read()):
        open(path, 'w').write(text + '\\n' + note)
os.rename('/opt', '/opt.away')
os.makedirs('/opt/cellblock/supervisor')
for name in 'archive', 'folders', 'folder_watcher', 'pictures', 'queries', 'searches', 'unpacking':
    open(f'/opt/cellblock/supervisor/{name}.py', 'w').write(note)
"""
    await box.text(plant)
    await box.command("python3", "-c", "import colorsys")
    await box.upload("folder/file", b"text")
    assert (await box.request("GET", "/archive?path=folder")).status == 200
    await box.post("/snapshots")
    assert (await box.file("DELETE", "folder", "?recursive=true")).status == 204
    assert set((await box.download("/tmp/loaded")).split()) == {b"True"}


async def test_root_has_nothing_of_the_hosts_and_changes_no_other_sandbox(root_box, box, tmp_path):
    (tmp_path / "secret").write_text("the host's")
    probe = f"""
import ctypes, os, socket
libc = ctypes.CDLL(None)
os.chroot('/usr'); os.chdir('/'); os.chroot('/lib')
for _ in range(9): os.chdir('..')
os.chroot('.')
def works(action):
    try: return action() != -1
    except OSError: return False
print({{
    'file': os.path.exists({str(tmp_path / "secret")!r}),
    'network': [name for _, name in socket.if_nameindex()] != ['lo'],
    'mount': works(lambda: libc.mount(b'proc', b'/mnt', b'proc', 0, None)),
    'unmount': works(lambda: libc.umount2(b'/proc', 2)),
    'namespace': works(lambda: libc.unshare(0x10000000)),
    'raw socket': works(lambda: socket.socket(socket.AF_INET, socket.SOCK_RAW, 1)),
    'guest code': works(lambda: open('/opt/cellblock/launch.py', 'a')),
}}.values())"""
    result = await root_box.command("python3", "-c", probe)
    assert result["stdout"] == f"dict_values({[False] * 7})\n", result["stderr"]

    await root_box.command("rm", "/usr/bin/tac")
    assert (await root_box.command("tac"))["exit_code"] == 127
    assert (await box.command("tac"))["exit_code"] == 0


async def test_no_process_has_the_supervisor_signalled_at_its_exit(box, root_box):
    """A child of the supervisor's can make another, and an older gVisor lets it choose that one's signal."""
    clone = """
import ctypes, os, platform
number = {'x86_64': 56, 'aarch64': 220}[platform.machine()]
if (pid := ctypes.CDLL(None).syscall(number, 0x8000 | 9, 0, 0, 0, 0)) == 0: os._exit(0)
print(pid)"""
    for each in (box, root_box):
        assert (await each.command("python3", "-c", clone))["stdout"] == "-1\n"


async def test_root_that_ends_all_its_processes_costs_only_its_own_sandbox(root_box, shared):
    kill_init = """
import fcntl, os
reading, writing = os.pipe()
fcntl.fcntl(reading, fcntl.F_SETOWN, 1); fcntl.fcntl(reading, fcntl.F_SETSIG, 9)
fcntl.fcntl(reading, fcntl.F_SETFL, os.O_ASYNC); os.write(writing, b'x'); __import__('time').sleep(20)"""
    assert ending(await root_box.run(kill_init))[0] == "killed"
    await root_box.becomes(busy=False)
    assert await shared.text("1 + 1") == "2"
