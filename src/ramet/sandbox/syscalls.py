"""The system calls that confined code may make, as a seccomp filter that libseccomp compiles.

A back end decides which files can be read. This list leaves no way to open a socket, to start or
signal a process, or to change a file, a limit or a priority.
"""

import errno
import fcntl
import os
import socket
import tempfile
import termios

ALLOWED = (
    *("read", "readv", "pread64", "write", "writev", "lseek", "close", "dup", "dup2", "dup3"),
    *("stat", "lstat", "fstat", "newfstatat", "statx", "access", "faccessat", "faccessat2"),
    *("readlink", "readlinkat", "getdents64", "getcwd", "pipe", "pipe2", "recvfrom", "sendto"),
    *("brk", "mmap", "munmap", "mremap", "mprotect", "madvise", "futex", "rseq", "getrandom"),
    *("rt_sigaction", "rt_sigprocmask", "rt_sigreturn", "sigaltstack", "restart_syscall"),
    *("set_robust_list", "set_tid_address", "sched_yield", "sched_getaffinity", "sysinfo", "uname"),
    *("getpid", "gettid", "getuid", "geteuid", "getgid", "getegid", "getrlimit", "getrusage"),
    *("clock_gettime", "clock_getres", "gettimeofday", "time", "times", "alarm", "setitimer"),
    *("nanosleep", "clock_nanosleep", "select", "pselect6", "poll", "ppoll", "getsockname"),
    *("epoll_create1", "epoll_ctl", "epoll_wait", "epoll_pwait", "exit", "exit_group"),
)
FCNTL_COMMANDS = (
    *(fcntl.F_GETFD, fcntl.F_SETFD, fcntl.F_GETFL, fcntl.F_SETFL),
    *(fcntl.F_DUPFD, fcntl.F_DUPFD_CLOEXEC),
)
IOCTL_REQUESTS = (termios.FIOCLEX, termios.FIONCLEX, termios.FIONBIO)
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
CLONE_THREAD = 0x10000
SOCKET_TYPE_BITS = 0xF


def compile_filter() -> bytes:
    """Any other call fails with EPERM, which Python raises as a PermissionError."""
    from pyseccomp import ALLOW, EQ, ERRNO, MASKED_EQ, Arg, SyscallFilter

    rules = SyscallFilter(ERRNO(errno.EPERM))
    for name in ALLOWED:
        rules.add_rule(ALLOW, name)
    rules.add_rule(ALLOW, "open", Arg(1, MASKED_EQ, WRITING, 0))
    rules.add_rule(ALLOW, "openat", Arg(2, MASKED_EQ, WRITING, 0))
    for command in FCNTL_COMMANDS:
        rules.add_rule(ALLOW, "fcntl", Arg(1, EQ, command))
    for request in IOCTL_REQUESTS:
        rules.add_rule(ALLOW, "ioctl", Arg(1, EQ, request))
    # Its own limits alone. It has no capability with which to raise a hard one.
    rules.add_rule(ALLOW, "prlimit64", Arg(0, EQ, 0))
    # asyncio wakes itself through such a pair, which cannot be connected to anything else.
    rules.add_rule(ALLOW, "socketpair", Arg(1, MASKED_EQ, SOCKET_TYPE_BITS, socket.SOCK_STREAM))
    rules.add_rule(ALLOW, "clone", Arg(0, MASKED_EQ, CLONE_THREAD, CLONE_THREAD))
    rules.add_rule(ERRNO(errno.ENOSYS), "clone3")  # A filter cannot read its flags.
    with tempfile.TemporaryFile() as file:
        rules.export_bpf(file)
        file.seek(0)
        return file.read()
