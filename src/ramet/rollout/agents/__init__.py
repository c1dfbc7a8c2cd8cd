"""The agents that play rollouts against a model client. Each has a file, and a line in `AGENTS`."""

from ramet.config.task import USERS_AGENT, TaskConfig
from ramet.errors import UsageError, suggestion
from ramet.rollout.agents.base import Agent
from ramet.rollout.agents.environment import EnvironmentAgent
from ramet.rollout.agents.single_turn import SingleTurnAgent
from ramet.rollout.agents.tools import ToolAgent
from ramet.rollout.agents.users import UsersAgent

AGENTS: dict[str, type[Agent]] = {
    "single_turn": SingleTurnAgent,
    "tools": ToolAgent,
    "environment": EnvironmentAgent,
}
"""By the value of task.agent."""


def agent_class(config: TaskConfig) -> type[Agent]:
    name = config.agent_name()
    kind = UsersAgent if name == USERS_AGENT else AGENTS.get(name)
    if kind is None:
        raise UsageError(
            f"There is no agent {name!r}.{suggestion(name, AGENTS)} task.agent is auto, "
            f"{', '.join(AGENTS)}, or your own as my.py:name or command:PROGRAM."
        )
    if not kind.can_play(config):
        raise UsageError(
            f"The agent {config.agent} does not go with this task.environment and task.tools. "
            "Leave out the one or the others."
        )
    return kind
