"""Confining a pod from inside its own kernel, before any code but ours has run.

A pod's spec cannot take its network away, or bound a mount. So PID 1 enters new user, network and mount
namespaces, which needs no privilege, sets them up, and gives up the capabilities that could undo that.
This file runs before the package is installed, so it imports nothing of it.
"""

import ctypes
import fcntl
import json
import os
import re
import resource
import socket
import struct
import sys
from collections.abc import Mapping
from typing import Any

_libc = ctypes.CDLL(None, use_errno=True)

_NEW_MOUNTS, _NEW_HOSTNAME, _NEW_USERS, _NEW_NETWORK = 0x20000, 0x4000000, 0x10000000, 0x40000000
_READ_ONLY, _NO_SUID, _NO_DEVICES, _NO_EXEC, _REMOUNT, _BIND = 1, 2, 4, 8, 32, 4096
_MOUNT_FLAGS = {"nosuid": _NO_SUID, "nodev": _NO_DEVICES, "noexec": _NO_EXEC}
# These are the kernel's own, and hold no file of the user's.
_KERNEL_MOUNTS = re.compile(r"/proc(/.*)?|/dev(/pts|/null|/zero|/full|/u?random|/tty)?")
_CAPABILITIES = {
    "CAP_CHOWN": 0,
    "CAP_DAC_OVERRIDE": 1,
    "CAP_FOWNER": 3,
    "CAP_FSETID": 4,
    "CAP_KILL": 5,
    "CAP_SETGID": 6,
    "CAP_SETUID": 7,
    "CAP_NET_BIND_SERVICE": 10,
    "CAP_SYS_CHROOT": 18,
    "CAP_AUDIT_WRITE": 29,
    "CAP_SETFCAP": 31,
}
_CAPABILITY_VERSION_3 = 0x20080522
_PR_CAPBSET_READ, _PR_CAPBSET_DROP, _PR_SET_NO_NEW_PRIVS = 23, 24, 38
_SIOCGIFFLAGS, _SIOCSIFFLAGS, _IFF_UP = 0x8913, 0x8914, 1
_INTERFACE_FLAGS = struct.Struct("16sH22x")


def check(result: int, action: str) -> None:
    if result:
        raise OSError(f"could not {action}: {os.strerror(ctypes.get_errno())}")


def _enter_namespaces() -> None:
    """Enter new namespaces with the same ids. Only a process that stays outside may map those."""
    parent, (reading, writing) = os.getpid(), os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.close(writing)
            os.read(reading, 1)
            for name in ("uid_map", "gid_map"):
                with open(f"/proc/{parent}/{name}", "wb", buffering=0) as file:
                    file.write(b"0 0 65536\n")
            os._exit(0)
        finally:
            os._exit(1)
    check(_libc.unshare(_NEW_USERS | _NEW_NETWORK | _NEW_MOUNTS | _NEW_HOSTNAME), "make namespaces")
    os.close(reading)
    os.close(writing)
    if os.waitpid(child, 0)[1]:
        raise OSError("could not map the ids of its user namespace")


def _set_up_network() -> None:
    """Bring loopback up, and check that nothing else is. Linux may add idle tunnel devices."""
    with socket.socket() as handle:
        for _, name in socket.if_nameindex():
            request = _INTERFACE_FLAGS.pack(name.encode(), 0)
            _, flags = _INTERFACE_FLAGS.unpack(fcntl.ioctl(handle, _SIOCGIFFLAGS, request))
            if name != "lo" and flags & _IFF_UP:
                raise OSError(f"it still has the network interface {name}")
            if name == "lo" and not flags & _IFF_UP:
                fcntl.ioctl(handle, _SIOCSIFFLAGS, _INTERFACE_FLAGS.pack(b"lo", flags | _IFF_UP))


def mount(source: str, target: str, flags: int, kind: str = "", options: str = "") -> None:
    arguments = (source.encode(), os.fsencode(target), kind.encode(), ctypes.c_ulong(flags), options.encode())
    check(_libc.mount(*arguments), f"mount {target}")


def _mount_tmpfs(target: str, options: list[str]) -> None:
    own_options = ",".join(option for option in options if option not in _MOUNT_FLAGS)
    mount("tmpfs", target, _NO_SUID | _NO_DEVICES, "tmpfs", own_options)


def _write_files(folder: str, files: Mapping[str, bytes]) -> None:
    for parent in {os.path.dirname(name) for name in files}:
        os.makedirs(f"{folder}/{parent}", exist_ok=True)
    for name, content in files.items():
        with open(f"{folder}/{name}", "wb", buffering=0) as file:
            file.write(content)


def _make_read_only(*, but_for: list[str]) -> None:
    """Remount all that can be written, such as the termination log and an image's volumes."""
    with open("/proc/self/mountinfo", "rb") as file:
        lines = [line.split(b" ") for line in file]
    # A later mount hides an earlier one at the same place.
    options_by_target = {
        os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), fields[4])): fields[5]
        for fields in lines
    }
    for target, options in options_by_target.items():
        is_own = any(f"{target}/".startswith(f"{folder}/") for folder in but_for)
        if is_own or _KERNEL_MOUNTS.fullmatch(target) or not os.path.exists(target):
            continue
        if not os.statvfs(target).f_flag & os.ST_RDONLY:
            kept = sum(_MOUNT_FLAGS.get(option, 0) for option in options.decode().split(","))
            mount("", target, _REMOUNT | _BIND | _READ_ONLY | kept)


def _set_up_mounts(files: Mapping[str, bytes], config: dict[str, Any]) -> None:
    code, writable = config["code_folder"], config["mounts"]
    if not (os.path.isdir(code) and os.path.islink("/home/user")):
        raise OSError("its image is not prepared for pods. Build on kernel.Dockerfile's target `pod`")
    for target, options in writable.items():
        _mount_tmpfs(target, options)
    _mount_tmpfs(code, ["mode=755", "size=16m"])
    _write_files(code, files)
    # The kubelet's own name the pod's address and the cluster's resolver.
    for path, text in config["files"].items():
        if os.path.exists(path):
            _write_files(code, {path: text.encode()})
            mount(f"{code}{path}", path, _BIND)
    _make_read_only(but_for=list(writable))


def drop_capabilities(*, but_for: list[str]) -> None:
    kept = [_CAPABILITIES[name] for name in but_for]
    for number in range(64):
        if number not in kept and _libc.prctl(_PR_CAPBSET_READ, number, 0, 0, 0) == 1:
            check(_libc.prctl(_PR_CAPBSET_DROP, number, 0, 0, 0), "drop a capability")
    mask = sum(1 << number for number in kept)
    header, sets = struct.pack("Ii", _CAPABILITY_VERSION_3, 0), struct.pack("6I", mask, mask, 0, 0, 0, 0)
    check(_libc.capset(header, sets), "drop its capabilities")
    check(_libc.prctl(_PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), "give up new privileges")


def main(files: Mapping[str, bytes], config_json: str) -> None:
    """Confine this process, install `files`, and run the config's module. Exit if any step fails."""
    config = json.loads(config_json)
    os.umask(0o022)
    try:
        _enter_namespaces()
        socket.sethostname(config["hostname"])
        _set_up_network()
        _set_up_mounts(files, config)
        for name, most in config["rlimits"].items():
            number = getattr(resource, f"RLIMIT_{name}")
            if (hard := resource.getrlimit(number)[1]) != resource.RLIM_INFINITY:
                most = min(most, hard)
            resource.setrlimit(number, (most, most))
        drop_capabilities(but_for=config["capabilities"])
    except OSError as error:
        sys.exit(f"The pod cannot be confined: {error}.")
    os.execv(
        sys.executable, [sys.executable, "-I", "-S", f"{config['code_folder']}/launch.py", config["module"]]
    )
