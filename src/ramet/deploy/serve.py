"""`ramet serve`: a model behind the endpoint that agents are trained through."""

import logging
import os
import secrets
from concurrent.futures import wait
from contextlib import closing
from dataclasses import replace
from itertools import count

from ramet.config import Config
from ramet.config.judge import LOOPBACK
from ramet.config.load import load_config, task_key
from ramet.config.task import ANY_TASK_KEYS, USERS_AGENT
from ramet.endpoint.inbox import Call, Inbox
from ramet.endpoint.protocol import ApiError, ChatRequest
from ramet.endpoint.server import ANY_KEY, Server
from ramet.errors import UsageError, first_line
from ramet.inference.base import Distribution, SamplingParams
from ramet.launch.local import ModelSetup
from ramet.rollout.agents.base import Agent, GroupState
from ramet.rollout.client import ModelClient, Play
from ramet.rollout.dialogue import Dialogue
from ramet.rollout.driver import Driver
from ramet.rollout.mix import open_mix
from ramet.rollout.replies import ReplyLog
from ramet.runs.policies import SavedPolicy
from ramet.tasks.registry import UNGRADED
from ramet.types import ONLY_TASK, GroupRequest, Problem, Stream, Trajectory

log = logging.getLogger(__name__)

KEY_VARIABLE = "RAMET_API_KEY"
MOST_TOKENS = 2**15
"""Of one reply, whatever the request asks for."""
LEAST_TEMPERATURE = 1e-4
NO_PROBLEM = GroupRequest(Problem("served", {}, kind=UNGRADED, graded=False), Stream.EVAL, 0)


class ServingAgent(Agent):
    """Answers one call."""

    def __init__(self, group: GroupState, client: ModelClient, call: Call) -> None:
        super().__init__(group, client)
        self._call = call

    def play(self) -> Play[Trajectory]:
        dialogue = Dialogue(self.renderer, self.client, self.group.request.problem)
        try:
            self._call.answer.set_result((yield from dialogue.answer(self._call.request)))
        except ApiError as error:
            self._call.answer.set_exception(error)
        except Exception as error:  # A template or a tool's schema can fail in any way.
            log.exception("A request has failed.")
            self._call.answer.set_exception(ApiError(first_line(error), "internal", status=500))
        return dialogue.played


def serve(
    config: Config, task: str, saved: SavedPolicy | None, name: str, host: str, port: int
) -> None:
    """Until it is interrupted. Calls that come while the model loads wait for it."""
    key = os.environ.get(KEY_VARIABLE, "").strip() or ANY_KEY
    if key == ANY_KEY and host not in LOOPBACK:
        raise UsageError(
            f"On {host}, other machines could use the model. Put a key of your choice in the "
            f"variable {KEY_VARIABLE}, or leave out --host."
        )
    task = task or next(iter(config.tasks), ONLY_TASK)
    resolved = ((saved and saved.run.info()) or {}).get("resolved", {})
    is_agents = config.task_configs()[task].agent_name() == USERS_AGENT
    reply_prefix = "" if is_agents else resolved.get(task_key(task, "task.reply_prefix"), "")
    config, inbox = _without_task(config, task), Inbox(remembers=False)
    with (
        closing(Server(name, host, port)) as server,
        server.admitting(inbox, key),
        open_mix(config) as mix,
    ):
        mix[ONLY_TASK].kinds[UNGRADED].reply_prefix = reply_prefix
        setup = ModelSetup(config, mix, training=False)
        policy = setup.load_for_generation(saved.weights if saved else None)
        renderer, numbers = setup.renderers[ONLY_TASK], count()
        group = GroupState(NO_PROBLEM, renderer, mix[ONLY_TASK].environments, config.seed)
        limits = config.rollout.model_copy(update={"max_turns": 1, "max_turn_tokens": 0})
        with setup.open_engine(policy) as engine:
            engine.update_weights(policy.weights().items())
            driver = Driver(engine, lambda number, trajectory: None)
            log.info(f"Serving {name} at {server.base_url}. Ctrl-C ends it.")
            while True:
                while call := inbox.take():
                    params = replace(
                        _sampling(config, call.request, setup.info.vocabulary),
                        stop_token_ids=renderer.chat.end_tokens,
                    )
                    agent = ServingAgent(group, ModelClient(renderer, params, limits), call)
                    driver.add(next(numbers), agent, ReplyLog())
                arrival = inbox.arrival()
                driver.run(until=arrival.done)
                wait([arrival], timeout=1)


def _sampling(config: Config, request: ChatRequest, vocabulary: int) -> SamplingParams:
    """What the request leaves open is as in the run's evaluations."""
    usual = config.eval_sampling()
    asked = request.max_completion_tokens or request.max_tokens
    max_tokens = min(asked or config.rollout.max_turn_tokens or usual.max_tokens, MOST_TOKENS)
    temperature = usual.temperature if request.temperature is None else request.temperature
    top_p = usual.top_p if request.top_p is None else request.top_p
    top_k = request.top_k if request.top_k and 0 < request.top_k < vocabulary else 0
    is_greedy = temperature < LEAST_TEMPERATURE or top_p < LEAST_TEMPERATURE
    sampled = Distribution(temperature, top_p, top_k, request.min_p or 0.0)
    distribution = Distribution(0.0) if is_greedy else sampled
    seed = secrets.randbits(63) if request.seed is None else request.seed % 2**64
    return SamplingParams(max_tokens, (seed,), distribution)


def _without_task(config: Config, name: str) -> Config:
    """Keeps only what frames a conversation. The caller brings its own prompts and tools."""
    table = config.for_task(name).task
    framing = table.model_dump(include={*ANY_TASK_KEYS, "reply_prefix"} - {"tools"})
    values = config.model_dump() | {"task": {"name": UNGRADED, **framing}, "tasks": {}}
    values["eval"] |= {"sets": {}, "signature": "auto"}
    return load_config(values)
