"""The agents that play rollouts against a model client. Each has a file, and a line in `AGENTS`."""

from ramet.config.task import TaskConfig
from ramet.errors import UsageError, suggestion
from ramet.rollout.agents.base import Agent
from ramet.rollout.agents.environment import EnvironmentAgent
from ramet.rollout.agents.single_turn import SingleTurnAgent
from ramet.rollout.agents.tools import ToolAgent

AGENTS: dict[str, type[Agent]] = {
    "single_turn": SingleTurnAgent,
    "tools": ToolAgent,
    "environment": EnvironmentAgent,
}
"""By the value of task.agent."""


def agent_class(config: TaskConfig) -> type[Agent]:
    if (name := config.agent_name()) not in AGENTS:
        raise UsageError(
            f"There is no agent {name!r}.{suggestion(name, AGENTS)} task.agent is auto, "
            f"{', '.join(AGENTS)}."
        )
    if not AGENTS[name].can_play(config):
        raise UsageError(
            f"The agent {name} does not go with this task.environment and task.tools. Leave "
            "task.agent out."
        )
    return AGENTS[name]
