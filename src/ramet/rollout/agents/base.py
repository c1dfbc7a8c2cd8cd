"""What an agent is: a coroutine that calls a model client, and returns a trajectory."""

import zlib
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from ramet.config.task import TaskConfig
from ramet.environments.host import Start
from ramet.environments.sessions import Environments
from ramet.rollout.client import ModelClient, Play
from ramet.rollout.renderer import Renderer
from ramet.types import GroupRequest, Prompt, Stream, Trajectory

NO_PROMPT = Prompt("", (0,))


@dataclass(slots=True)
class GroupState:
    """What the agents of one group share."""

    request: GroupRequest
    """An environment replaces its problem with one that has the opening messages."""
    renderer: Renderer
    environments: Environments
    run_seed: int
    prompt: Prompt = NO_PROMPT
    """What the model reads first. The agents set it."""
    starts: list[Start] = field(default_factory=list)


class Agent(ABC):
    """Plays one rollout. While it waits for the model or for a future, the others go on."""

    def __init__(self, group: GroupState, client: ModelClient) -> None:
        self.group, self.client = group, client
        self.renderer, self.environments = group.renderer, group.environments

    @staticmethod
    def can_play(config: TaskConfig) -> bool:
        """Whether the task has all that this agent needs, and nothing that it would ignore."""
        return not (config.environment or config.tools)

    @abstractmethod
    def play(self) -> Play[Trajectory]:
        """Sets the group's prompt, and takes turns with `yield from` on the client's methods."""

    def seed(self) -> int:
        """The same for a whole group. A held-out or a numbered row has the same every time."""
        request = self.group.request
        if request.stream == Stream.EVAL or request.problem.row.keys() == {"index"}:
            row_id = request.problem.id.removeprefix(f"{request.problem.task}/")
            return zlib.crc32(f"{self.renderer.tasks.config.seed}/{row_id}".encode())
        return zlib.crc32(f"{self.group.run_seed}/{request.stream.value}/{request.number}".encode())
