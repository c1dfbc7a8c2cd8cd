"""The sandbox under each back end, against files and loopback listeners that the tests make."""

import os
import site
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import psutil
import pytest
from helpers.runs import assert_all_end

import ramet
from ramet.sandbox import backends, client, run, syscalls
from ramet.sandbox.client import Sandbox, SandboxError
from ramet.sandbox.program import Program
from ramet.sandbox.proof import prove


@pytest.fixture(scope="module", params=backends.BACKENDS)
def box(request):
    """A back end that does not start here is skipped. One that starts has to confine."""
    try:
        started = Sandbox(request.param, backends.BACKENDS[request.param]())
        started.run(Program(""), 5)
    except (OSError, SandboxError) as error:
        pytest.skip(f"{request.param} does not start here: {error}")
    with closing(started):
        prove(started)
        yield started


@pytest.fixture
def python(box):
    return lambda code, stdin="", seconds=5: box.run(Program(code, stdin), seconds)


def test_a_program_runs_as_under_python(python):
    code = "import sys, atexit\natexit.register(print, 'bye')\nprint(__name__, input(), end=' ')"
    result = python(f"{code}\nsys.stderr.write('\u00e9')", "\u4e00\n")
    assert result == ramet.CodeResult("__main__ \u4e00 bye\n", "\u00e9", "ok")
    assert python("exit(3)").status == "error"
    assert python("exit('No.')") == ramet.CodeResult("", "No.\n", "error")
    assert python("out = open(1, 'w')\nout.write('x')\nexit()") == ramet.CodeResult("x", "", "ok")
    failed = python("def f():\n    return 1 / 0\nf()")
    assert failed.status == "error"
    assert "return 1 / 0" in failed.stderr
    assert "server" not in failed.stderr


def test_the_usual_libraries_threads_and_deep_recursion_work(python):
    code = """
import asyncio, csv, functools, hashlib, numpy, threading
asyncio.run(asyncio.sleep(0))
depth = functools.cache(lambda n: n and depth(n - 1) + 1)
print(depth(400 if __import__("sys").version_info >= (3, 12) else 40_000) % 400)
threading.stack_size(2**28)
threading.Thread(target=lambda: print(numpy.ones(3).sum())).start()
"""
    assert python(code, seconds=30).stdout == "0\n3.0\n"


@pytest.mark.parametrize(
    "attempt",
    [
        "print(open(file).read())",
        "print(os.listdir(os.path.dirname(file)))",
        "open(file, 'a').write('x')",
        "open(file + '.new', 'w')",
        "os.open(file, os.O_RDONLY | os.O_TRUNC)",
        "os.truncate(file, 0)",
        "os.remove(file)",
        "os.rename(file, file + '.new')",
        "os.chmod(file, 0)",
        "os.utime(file, (0, 0))",
        "os.mkdir(file + '.new')",
    ],
)
def test_the_users_files_are_out_of_reach(python, tmp_path, attempt):
    file = tmp_path / "private"
    file.write_text("secret")
    before = file.stat()
    result = python(f"import os\nfile = input()\n{attempt}", str(file))
    assert (result.status, result.stdout) == ("error", "")
    assert "PermissionError" in result.stderr or "FileNotFoundError" in result.stderr
    assert [*tmp_path.iterdir()] == [file]
    assert file.stat() == before


def test_other_installed_packages_and_the_variables_are_not_there(python):
    assert "ModuleNotFoundError" in python("import pytest").stderr
    assert python(f"open({pytest.__file__!r})").status == "error"
    for folder in site.getsitepackages([sys.base_prefix]):
        assert "pip" not in python(f"import os; print(os.listdir({folder!r}))").stdout
    assert "PATH" in os.environ
    assert python("import os; print('PATH' in os.environ)").stdout == "False\n"
    assert python(f"open('/proc/{os.getpid()}/environ')").status == "error"


@pytest.mark.parametrize("kind", ["tcp", "udp", "unix"])
def test_no_listener_is_reached(python, tmp_path, kind):
    family = socket.AF_UNIX if kind == "unix" else socket.AF_INET
    style = socket.SOCK_STREAM if kind == "tcp" else socket.SOCK_DGRAM
    with socket.socket(family, style) as listener:
        listener.bind(str(tmp_path / "s") if kind == "unix" else ("127.0.0.1", 0))
        if kind == "tcp":
            listener.listen()
        listener.setblocking(False)
        send = f"s.connect({listener.getsockname()!r}); s.send(b'x')"
        for make in (f"socket({+family}, {+style})", f"socketpair(type={+style})[0]"):
            result = python(f"import socket; s = socket.{make}; {send}")
            assert result.status == "error"
        with pytest.raises(BlockingIOError):
            listener.accept() if kind == "tcp" else listener.recv(1)


@pytest.mark.parametrize(
    "attempt",
    [
        "os.fork()",
        "os.posix_spawn(sys.executable, ['python', '-V'], {})",
        "os.execv(sys.executable, ['python', '-V'])",
        "os.kill(pid, 9)",
        "os.setpriority(os.PRIO_PROCESS, pid, 19)",
        "resource.prlimit(pid, resource.RLIMIT_NOFILE, (1, 1))",
    ],
)
def test_no_process_is_started_or_touched(python, attempt):
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as other:
        result = python(f"import os, resource, sys\npid = {other.pid}\n{attempt}")
        other.communicate(b"\n")
    assert "PermissionError" in result.stderr
    assert other.returncode == 0


@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("while True: pass", "timeout"),
        ("import time\nwhile True: time.sleep(0.01)", "timeout"),
        ("import signal\nsignal.signal(signal.SIGXCPU, signal.SIG_IGN)\n9**9**9", "timeout"),
        ("import threading\nthreading.Thread(target=threading.Event().wait).start()", "timeout"),
        ("bytearray(2**30)", "memory"),
        ("for _ in range(20): print('x' * 2**20)", "output"),
        (
            "import threading, time\nthreading.stack_size(2**16)\n"
            "for _ in range(80): threading.Thread(target=time.sleep, args=[9]).start()",
            "threads",
        ),
        ("import resource\nresource.setrlimit(resource.RLIMIT_AS, (-1, -1))", "error"),
    ],
)
def test_limits(python, code, status):
    assert python(code, seconds=0.3 if status == "timeout" else 5).status == status
    assert python("print(1)").stdout == "1\n"


def test_waiting_for_a_core_is_not_counted(python):
    """Eight that each compute for 0.3 s take over a second on two cores."""
    code = "import time\nwhile time.process_time() < 0.3: pass"
    with ThreadPoolExecutor(8) as threads:
        results = threads.map(lambda _: python(code, seconds=0.8), range(8))
    assert {result.status for result in results} == {"ok"}


def test_nothing_is_left_of_an_earlier_program(python):
    python("import math; math.pi = 3; print('earlier' + 'secret')", "earliersecret")
    code = """
import gc, math, os
held = [r for o in gc.get_objects() for r in gc.get_referents(o) if isinstance(r, str | bytes)]
print(math.pi > 3, any("secret".join(["earlier", ""]) in str(text) for text in held))
for fd in range(5, 64):
    try:
        print(os.fstat(fd))
    except OSError:
        pass
"""
    assert python(f"import gc; gc.unfreeze(){code}").stdout == "True False\n"


def test_it_refuses_where_nothing_confines(monkeypatch, tmp_path):
    def missing():
        raise OSError("it is not installed")

    monkeypatch.setattr(run, "_by_pid", {})
    monkeypatch.setattr(backends, "BACKENDS", {"open": backends._server, "other": missing})
    with pytest.raises(ramet.UsageError) as refusal:
        ramet.run_python("print(1)")
    assert "open: code in it could read a file, list a folder" in str(refusal.value)
    assert "other: it is not installed" in str(refusal.value)
    for settings in ({"task.name": "code"}, {"task.tools": "python"}):
        with pytest.raises(ramet.UsageError, match="runs only in a sandbox"):
            ramet.train({**settings, "out": tmp_path / "run"})


def test_the_proof_notices_each_gap(monkeypatch):
    allowed = ("socket", "connect", "kill", "clone", "openat", "chmod", "fchmodat")
    monkeypatch.setattr(syscalls, "ALLOWED", (*syscalls.ALLOWED, *allowed))
    monkeypatch.setattr(client, "LIMITS", {})
    with closing(Sandbox("open", backends._server())) as box, pytest.raises(SandboxError) as error:
        prove(box)
    for gap in ("write a", "change a", "connect", "start a", "signal a", "memory", "output"):
        assert gap in str(error.value)


def test_a_server_that_has_died_is_replaced():
    server = run.sandbox()._server
    for process in [*psutil.Process(server.pid).children(recursive=True), server]:
        process.kill()
    server.wait()
    assert ramet.run_python("print(2)").stdout == "2\n"


def test_all_ends_with_a_trainer_that_is_killed():
    code = "import ramet; ramet.run_python(''); print(flush=True); ramet.run_python(CODE, '', 600)"
    command = [sys.executable, "-c", code.replace("CODE", "'import time; time.sleep(600)'")]
    with psutil.Popen(command, stdout=subprocess.PIPE) as trainer:
        trainer.stdout.readline()
        idle = len(trainer.children(recursive=True))
        for _ in range(200):
            if len(members := trainer.children(recursive=True)) > idle:
                break
            time.sleep(0.01)
        trainer.kill()
    assert len(members) >= 2
    assert_all_end(members)


@pytest.mark.parametrize("arguments", [(b"1",), ("1", None), ("1", "", 0), ("1", "", None)])
def test_wrong_arguments_are_refused(arguments):
    with pytest.raises(ramet.UsageError):
        ramet.run_python(*arguments)
