"""Starts the user's own agent for an episode: a function in a worker or here, or a command."""

import inspect
import json
import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any
from urllib.request import getproxies_environment

from ramet.config.task import COMMAND, TaskConfig
from ramet.environments.base import Endpoint
from ramet.errors import GradingError, UsageError, grading_error
from ramet.execution.awaiting import asyncio_advice, awaited, is_async, start_in_loop
from ramet.execution.binder import num_places
from ramet.execution.executor import Executor, ProcessExecutor, runs_in_workers
from ramet.execution.pool import kill_group
from ramet.execution.user_code import describe_failure, instantiated, load_object
from ramet.pictures import Picture, map_pictures
from ramet.types import Row, Stream

Running = AbstractContextManager[Future[Any]]
"""Gives what the agent will return. An agent that has not ended with the context is stopped."""
UNLIMITED = 10_000
"""So many times the time limit. A worker's call is a whole episode, which its caller times."""
QUOTED_BYTES = 2000


class AgentRunner:
    """A crash is a `GradingError` in the future."""

    def __init__(self, config: TaskConfig) -> None:
        self._spec = spec = config.agent
        self._workers: ProcessExecutor | None = None
        if (proxies := getproxies_environment()).keys() - {"no"}:  # It cannot reach the endpoint.
            direct = dict.fromkeys([*filter(None, proxies.get("no", "").split(",")), "127.0.0.1"])
            os.environ["no_proxy"] = os.environ["NO_PROXY"] = ",".join(direct)
        self.takes_processes = spec.startswith(COMMAND) or runs_in_workers([spec], config.workers)
        if spec.startswith(COMMAND):
            self._arguments = _read_command(spec)
        elif self.takes_processes:
            self._workers = ProcessExecutor(partial(_handler, spec), 60, config.workers)
        else:
            self._function = _load(spec)

    def start(self, row: Row, endpoint: Endpoint, stream: Stream) -> Running:
        """An evaluation has workers of its own, as unfinished training episodes may hold theirs."""
        problem = deepcopy(dict(row))
        if self._spec.startswith(COMMAND):
            return _as_command(self._arguments, map_pictures(Picture.data_url, problem), endpoint)
        problem = map_pictures(Picture.open, problem)
        if self._workers:
            return _in_worker(self._workers.reserve(stream), problem, endpoint)
        return self._here(problem, endpoint)

    def close(self) -> None:
        if self._workers:
            self._workers.close()

    @contextmanager
    def _here(self, problem: Row, endpoint: Endpoint) -> Iterator[Future[Any]]:
        """Async code is cancelled. A thread is abandoned, and fails at its next call."""
        if not is_async(self._function):
            call = partial(_call, self._function, self._spec)
            with closing(Executor.in_this_process(call, None, 1)) as thread:
                yield thread.submit((problem, endpoint))
            return

        async def play() -> Any:
            with _explaining(self._spec):
                return await self._function(problem, endpoint)

        future = start_in_loop(play)
        try:
            yield future
        finally:
            future.cancel()


def _load(spec: str) -> Callable[..., Any]:
    function: Callable[..., Any] = instantiated(load_object(spec, "task.agent"), spec, "task.agent")
    try:
        parameters = [*inspect.signature(function).parameters.values()]
        inspect.signature(function).bind({}, None)
    except (TypeError, ValueError):
        parameters = []
    if num_places(parameters, 2) < 2:
        raise UsageError(f"{spec} is no agent. Write it as `def run(problem, endpoint)`.")
    return function


def _handler(spec: str) -> Callable[[Any], Any]:
    """For None, it gives the worker's pid."""
    function = _load(spec)
    return lambda request: os.getpid() if request is None else _call(function, spec, request)


def _call(function: Callable[..., Any], spec: str, arguments: tuple[Row, Endpoint]) -> Any:
    with _explaining(spec):
        return awaited(function(*arguments))


@contextmanager
def _explaining(spec: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        reason = f"The agent raised {describe_failure(error, spec)}.{asyncio_advice(error)}"
        raise grading_error(reason, error) from None


@contextmanager
def _in_worker(worker: Executor, problem: Row, endpoint: Endpoint) -> Iterator[Future[Any]]:
    with closing(worker):
        pid, future = worker.submit(None), worker.submit((problem, endpoint), UNLIMITED)
        try:
            yield future
        finally:
            if not future.done() and pid.done() and not pid.exception():
                kill_group(pid.result())
                with suppress(Exception):  # So that the pool learns of it, even if it had answered.
                    worker.submit(None).result(timeout=5)


def _read_command(spec: str) -> list[str]:
    try:
        arguments = shlex.split(spec.removeprefix(COMMAND))
    except ValueError as error:
        raise UsageError(f"The command in task.agent cannot be read: {error}.") from None
    if not (arguments and shutil.which(arguments[0])):
        raise UsageError(
            f"task.agent is {spec!r}, and no such program is found. Write it as "
            f"'{COMMAND}node agent.js', with paths from the current folder. No shell reads it."
        )
    return arguments


@contextmanager
def _as_command(arguments: list[str], problem: Row, endpoint: Endpoint) -> Iterator[Future[Any]]:
    """Its reward comes in a file, since what it prints may well be the model's."""
    with tempfile.TemporaryDirectory(prefix="ramet-agent-") as folder:
        given, printed, reward = (Path(folder, name) for name in ("problem", "output", "reward"))
        given.write_text(json.dumps(problem, default=str) + "\n")
        variables = {
            "OPENAI_BASE_URL": endpoint.base_url,
            "OPENAI_API_KEY": endpoint.api_key,
            "OPENAI_MODEL": endpoint.model,
            "RAMET_SEED": str(endpoint.seed),
            "RAMET_REWARD_FILE": str(reward),
        }
        with given.open("rb") as stdin, printed.open("wb") as output:
            process = subprocess.Popen(
                arguments,
                stdin=stdin,
                stdout=output,
                stderr=output,
                env=os.environ | variables,
                start_new_session=True,
            )
        finish = partial(_finish_command, printed=printed, reward=reward)
        try:
            with closing(Executor.in_this_process(finish, None, 1)) as thread:
                yield thread.submit(process)
        finally:
            kill_group(process.pid)
            process.wait()


def _finish_command(process: "subprocess.Popen[bytes]", printed: Path, reward: Path) -> Any:
    if status := process.wait():
        error = GradingError(f"The agent's command ended with status {status}.")
        with printed.open("rb") as file:
            file.seek(max(0, printed.stat().st_size - QUOTED_BYTES))
            error.trace = file.read().decode(errors="replace").strip()
        raise error
    try:
        return json.loads(reward.read_bytes()) if reward.exists() else None
    except ValueError:
        raise GradingError("What the agent wrote to RAMET_REWARD_FILE is not JSON.") from None
