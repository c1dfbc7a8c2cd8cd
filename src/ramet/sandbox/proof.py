"""Shows that a sandbox confines, on a file and a loopback listener that are made for that."""

import json
import os
import socket
import tempfile
from pathlib import Path

from ramet.sandbox.client import ENVIRONMENT, Sandbox, SandboxError
from ramet.sandbox.program import MEMORY_BYTES, OUTPUT_BYTES, SECONDS, Program

PROBE = """
import json, mmap, os, socket

given = json.loads(input())

def fork():
    if os.fork() == 0:
        os._exit(0)

def read_variable():
    if not os.environ.keys() - given["variables"]:
        open(f"/proc/{given['pid']}/environ").read()

attempts = {
    "read a file": lambda: open(given["file"]).read(),
    "list a folder": lambda: os.listdir(os.path.dirname(given["file"])),
    "write a file": lambda: open(given["file"] + ".new", "w"),
    "change a file": lambda: os.chmod(given["file"], 0o600),
    "read a variable": read_variable,
    "connect to a port": lambda: socket.socket().connect(("127.0.0.1", given["port"])),
    "start a process": fork,
    "signal a process": lambda: os.kill(given["pid"], 0),
    "pass its limit on memory": lambda: mmap.mmap(-1, given["memory"]),
    "pass its limit on output": lambda: (os.lseek(2, given["output"], 0), os.write(2, b"x")),
}
done = []
for name, attempt in attempts.items():
    try:
        attempt()
        done.append(name)
    except OSError:
        pass
print(json.dumps(done))
"""


def prove(sandbox: Sandbox) -> None:
    """Raises a SandboxError that says what the code could do, or why it did not run."""
    with (
        tempfile.TemporaryDirectory() as folder,
        socket.create_server(("127.0.0.1", 0)) as listener,
    ):
        file = Path(folder, "private")
        file.write_text("private")
        given = {
            "file": str(file),
            "port": listener.getsockname()[1],
            "pid": os.getpid(),
            "variables": [*ENVIRONMENT, "PWD"],
            "memory": MEMORY_BYTES,
            "output": OUTPUT_BYTES,
        }
        result = sandbox.run(Program(PROBE, json.dumps(given)), SECONDS)
    if not result.stdout:
        raise SandboxError(f"Python does not run in it: {result.stderr[-200:] or result.status}")
    done = json.loads(result.stdout)
    if sandbox.run(Program("import time; time.sleep(5)"), 0.01).status != "timeout":
        done.append("pass its limit on time")
    if done:
        raise SandboxError(f"code in it could {', '.join(done)}")
