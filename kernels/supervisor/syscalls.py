"""The allowlist of system calls: a seccomp filter that gVisor applies to the supervisor and all it starts.

It is set here and not in the OCI spec, whose filter depends on a flag of the runtime and cannot say ENOSYS.
"""

import ctypes
import errno
import os
import socket
import struct

from .base import libc

# name:x86-64:arm64
_ALLOWED = """
    # Files and folders
    open:2:- openat:257:56 creat:85:- close:3:57 close_range:436:436 read:0:63 write:1:64 pread64:17:67
    pwrite64:18:68 readv:19:65 writev:20:66 preadv:295:69 pwritev:296:70 preadv2:327:286 pwritev2:328:287
    lseek:8:62 stat:4:- fstat:5:80 lstat:6:- newfstatat:262:79 statx:332:291 statfs:137:43 fstatfs:138:44
    access:21:- faccessat:269:48 faccessat2:439:439 dup:32:23 dup2:33:- dup3:292:24 fcntl:72:25 ioctl:16:29
    flock:73:32 fsync:74:82 fdatasync:75:83 sync:162:81 syncfs:306:267 sync_file_range:277:84 truncate:76:45
    ftruncate:77:46 fallocate:285:47 fadvise64:221:223 readahead:187:213 getdents:78:- getdents64:217:61
    getcwd:79:17 chdir:80:49 fchdir:81:50 rename:82:- renameat:264:38 renameat2:316:276 mkdir:83:-
    mkdirat:258:34 rmdir:84:- link:86:- linkat:265:37 unlink:87:- unlinkat:263:35 symlink:88:-
    symlinkat:266:36 readlink:89:- readlinkat:267:78 chmod:90:- fchmod:91:52 fchmodat:268:53 chown:92:-
    fchown:93:55 lchown:94:- fchownat:260:54 umask:95:166 mknod:133:- mknodat:259:33 utime:132:-
    utimes:235:- futimesat:261:- utimensat:280:88 getxattr:191:8 lgetxattr:192:9 fgetxattr:193:10
    listxattr:194:11 llistxattr:195:12 flistxattr:196:13 setxattr:188:5 lsetxattr:189:6 fsetxattr:190:7
    removexattr:197:14 lremovexattr:198:15 fremovexattr:199:16 sendfile:40:71 copy_file_range:326:285
    splice:275:76 pipe:22:- pipe2:293:59 memfd_create:319:279 inotify_init:253:- inotify_init1:294:26
    inotify_add_watch:254:27 inotify_rm_watch:255:28

    # Memory
    brk:12:214 mmap:9:222 munmap:11:215 mremap:25:216 mprotect:10:226 madvise:28:233 msync:26:227
    mincore:27:232 mlock:149:228 mlock2:325:284 munlock:150:229 mlockall:151:230 munlockall:152:231
    membarrier:324:283 mbind:237:235 get_mempolicy:239:236 set_mempolicy:238:237

    # Processes and threads
    clone:56:220 fork:57:- vfork:58:- execve:59:221 execveat:322:281 exit:60:93 exit_group:231:94
    wait4:61:260 waitid:247:95 getpid:39:172 getppid:110:173 gettid:186:178 getpgid:121:155 getpgrp:111:-
    setpgid:109:154 getsid:124:156 setsid:112:157 prctl:157:167 arch_prctl:158:- seccomp:317:277
    set_tid_address:218:96 set_robust_list:273:99 get_robust_list:274:100 rseq:334:293 futex:202:98
    restart_syscall:219:128 getrlimit:97:163 setrlimit:160:164 prlimit64:302:261 getrusage:98:165
    getpriority:140:141 setpriority:141:140 ioprio_get:252:31 ioprio_set:251:30 getcpu:309:168
    sched_yield:24:124 sched_getaffinity:204:123 sched_setaffinity:203:122 sched_getparam:143:121
    sched_setparam:142:118 sched_getscheduler:145:120 sched_setscheduler:144:119
    sched_get_priority_max:146:125 sched_get_priority_min:147:126 sched_rr_get_interval:148:127
    pidfd_open:434:434 pidfd_send_signal:424:424

    # Identity
    getuid:102:174 geteuid:107:175 getgid:104:176 getegid:108:177 getresuid:118:148 getresgid:120:150
    getgroups:115:158 setuid:105:146 setgid:106:144 setreuid:113:145 setregid:114:143 setresuid:117:147
    setresgid:119:149 setgroups:116:159 capget:125:90 capset:126:91

    # Signals
    kill:62:129 tkill:200:130 tgkill:234:131 pause:34:- sigaltstack:131:132 rt_sigaction:13:134
    rt_sigprocmask:14:135 rt_sigreturn:15:139 rt_sigpending:127:136 rt_sigsuspend:130:133
    rt_sigtimedwait:128:137 rt_sigqueueinfo:129:138 rt_tgsigqueueinfo:297:240 signalfd:282:-
    signalfd4:289:74

    # Time and waiting
    time:201:- times:100:153 gettimeofday:96:169 clock_gettime:228:113 clock_getres:229:114
    clock_nanosleep:230:115 nanosleep:35:101 alarm:37:- getitimer:36:102 setitimer:38:103
    timer_create:222:107 timer_settime:223:110 timer_gettime:224:108 timer_getoverrun:225:109
    timer_delete:226:111 timerfd_create:283:85 timerfd_settime:286:86 timerfd_gettime:287:87 select:23:-
    pselect6:270:72 poll:7:- ppoll:271:73 epoll_create:213:- epoll_create1:291:20 epoll_ctl:233:21
    epoll_wait:232:- epoll_pwait:281:22 epoll_pwait2:441:441 eventfd:284:- eventfd2:290:19

    # Sockets and shared memory
    socket:41:198 socketpair:53:199 bind:49:200 listen:50:201 accept:43:202 accept4:288:242 connect:42:203
    shutdown:48:210 getsockname:51:204 getpeername:52:205 getsockopt:55:209 setsockopt:54:208 sendto:44:206
    sendmsg:46:211 sendmmsg:307:269 recvfrom:45:207 recvmsg:47:212 recvmmsg:299:243 shmget:29:194
    shmat:30:196 shmdt:67:197 shmctl:31:195 semget:64:190 semop:65:193 semtimedop:220:192 semctl:66:191

    # The system
    uname:63:160 sysinfo:99:179 syslog:103:116 getrandom:318:278
"""
_ALLOWED_FOR_ROOT = "chroot:161:51"
# Those whose first argument names a process to signal.
_SIGNALLING = ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo", "pidfd_open")
# The column, and the architecture as seccomp names it.
_MACHINES = {"x86_64": (1, 0xC000003E), "aarch64": (2, 0xC00000B7)}
# Libraries try the calls from here on, clone3 among them, and fall back only if they seem not to exist.
_FIRST_RECENT = 424
_NEW_NAMESPACES = 0x7E020000
# With it, an older gVisor lets a process choose a signal that the supervisor gets when its sibling exits.
_SAME_PARENT = 0x8000
_FAMILIES = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK)

_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16
_PR_SET_SECCOMP, _MODE_FILTER = 22, 2

Instruction = tuple[int, int, int, int]
"""A BPF instruction: the operation, how many to skip if true and if false, and the operand."""
_ALLOW: Instruction = (_RETURN, 0, 0, 0x7FFF0000)
_DENY_EPERM: Instruction = (_RETURN, 0, 0, 0x50000 | errno.EPERM)
_DENY_ENOSYS: Instruction = (_RETURN, 0, 0, 0x50000 | errno.ENOSYS)


def numbers(machine: str, *, for_root: bool = False) -> dict[str, int]:
    """Return the numbers of the allowed system calls on an architecture, by name."""
    words = [*_ALLOWED.split(), *(_ALLOWED_FOR_ROOT.split() if for_root else ())]
    entries = [word.split(":") for word in words if ":" in word]
    column = _MACHINES[machine][0]
    return {entry[0]: int(entry[column]) for entry in entries if entry[column] != "-"}


def _if_equal(value: int, then: list[Instruction]) -> list[Instruction]:
    """Return instructions that run `then` only if the loaded word equals `value`."""
    return [(_IF_EQUAL, 0, len(then), value), *then]


def program(machine: str, *, for_root: bool = False) -> list[Instruction]:
    """Return the filter's BPF program for an architecture."""
    allowed, first_argument = numbers(machine, for_root=for_root), (_LOAD, 0, 0, _FIRST_ARGUMENT)
    families = [step for family in _FAMILIES for step in _if_equal(family, [_ALLOW])]
    return [
        *((_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, _MACHINES[machine][1]), _DENY_ENOSYS),
        (_LOAD, 0, 0, _NUMBER),
        *_if_equal(
            allowed.pop("clone"),
            [first_argument, (_IF_ANY_BIT, 0, 1, _NEW_NAMESPACES | _SAME_PARENT), _DENY_EPERM, _ALLOW],
        ),
        *_if_equal(allowed.pop("socket"), [first_argument, *families, _DENY_EPERM]),
        *(
            step
            for first, last in _consecutive_ranges(sorted(allowed.values()))
            for step in _allow_range(first, last)
        ),
        *((_IF_AT_LEAST, 0, 1, _FIRST_RECENT), _DENY_ENOSYS, _DENY_EPERM),
    ]


def _consecutive_ranges(ascending: list[int]) -> list[tuple[int, int]]:
    """Return the first and last number of each run of consecutive numbers."""
    firsts = [number for number in ascending if number - 1 not in ascending]
    return list(zip(firsts, (number for number in ascending if number + 1 not in ascending), strict=True))


def _allow_range(first: int, last: int) -> list[Instruction]:
    """Return instructions that allow the system calls from `first` to `last`."""
    return [(_IF_AT_LEAST, 0, 2, first), (_IF_AT_LEAST, 1, 0, last + 1), _ALLOW]


def install_filter(*, for_root: bool = False) -> None:
    """Install the filter. Call it before any thread or child is started. It cannot be undone."""
    _install(program(os.uname().machine, for_root=for_root))


def protect_init() -> None:
    """Refuse signals to PID 1. Linux would ignore them, and gVisor would end the whole namespace."""
    known = numbers(os.uname().machine)
    refuse_pid_1 = [(_LOAD, 0, 0, _FIRST_ARGUMENT), *_if_equal(1, [_DENY_EPERM]), _ALLOW]
    checks = [step for name in _SIGNALLING for step in _if_equal(known[name], refuse_pid_1)]
    _install([(_LOAD, 0, 0, _NUMBER), *checks, _ALLOW])


def _install(steps: list[Instruction]) -> None:
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    header = struct.pack("HP", len(steps), ctypes.addressof(code))
    if libc.prctl(_PR_SET_SECCOMP, _MODE_FILTER, header, 0, 0):
        raise OSError(ctypes.get_errno(), "the allowlist of system calls could not be set")
